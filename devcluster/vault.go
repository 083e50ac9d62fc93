package devcluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/paddock-rl/paddock/hcl"
)

type object = map[string]any

// prepareVault keeps Vault's data in files, so that secrets and tokens survive a restart of the
// process. The key is only in our memory, and so they do not survive the cluster.
func (c *Cluster) prepareVault() error {
	port, err := c.ports.take(1)
	if err != nil {
		return err
	}
	c.VaultAddr = "http://" + hostPort(c.Host, port)
	config, err := c.writeConfig("vault", hcl.Vault{DataDir: c.dir.join(runDir, "vault"), Address: c.Host, Port: port}.Encode())

	var key string
	c.Vault = c.newProcess("vault", func(ctx context.Context) error {
		if key == "" {
			var reply struct {
				Keys      []string `json:"keys"`
				RootToken string   `json:"root_token"`
			}
			if err := call(ctx, http.MethodPut, c.VaultAddr+"/v1/sys/init", "", object{"secret_shares": 1, "secret_threshold": 1}, &reply); err != nil {
				return err
			}
			if len(reply.Keys) != 1 {
				return final{errors.New("it gave no key to unseal it with")}
			}
			key, c.VaultToken = reply.Keys[0], reply.RootToken
		}
		if err := call(ctx, http.MethodPut, c.VaultAddr+"/v1/sys/unseal", "", object{"key": key}, nil); err != nil {
			return err
		}
		return call(ctx, http.MethodGet, c.VaultAddr+"/v1/sys/health", "", nil, nil)
	}, c.programs["vault"], "server", "-config", config)
	return err
}

// trustNomad lets tasks log in to Vault with their workload identity, and read their job's secrets.
func (c *Cluster) trustNomad(ctx context.Context) error {
	if err := c.configureVault(ctx); err != nil {
		return fmt.Errorf("set up Vault: %w", err)
	}
	return nil
}

func (c *Cluster) configureVault(ctx context.Context) error {
	const auth = "auth/" + hcl.VaultAuthPath
	for _, write := range []struct {
		path string
		body any
	}{
		{"sys/mounts/secret", object{"type": "kv", "options": object{"version": "2"}}},
		{"sys/" + auth, object{"type": "jwt"}},
		{auth + "/config", object{
			"jwks_url":           c.NomadAddr + jwksPath,
			"jwt_supported_algs": []string{"RS256"},
			"default_role":       hcl.VaultRoleName,
		}},
		{auth + "/role/" + hcl.VaultRoleName, json.RawMessage(hcl.VaultRole)},
	} {
		if err := call(ctx, http.MethodPost, c.VaultAddr+"/v1/"+write.path, c.VaultToken, write.body, nil); err != nil {
			return err
		}
	}
	var mount struct {
		Data struct{ Accessor string }
	}
	if err := call(ctx, http.MethodGet, c.VaultAddr+"/v1/sys/"+auth, c.VaultToken, nil, &mount); err != nil {
		return err
	}
	policy := object{"policy": hcl.VaultPolicy(mount.Data.Accessor)}
	return call(ctx, http.MethodPut, c.VaultAddr+"/v1/sys/policies/acl/"+hcl.VaultRoleName, c.VaultToken, policy, nil)
}
