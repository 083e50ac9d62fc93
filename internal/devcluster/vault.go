package devcluster

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/paddock-rl/paddock/internal/agentconfig"
	"github.com/paddock-rl/paddock/internal/provision"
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
	config, err := c.writeConfig("vault", agentconfig.Vault{DataDir: c.dir.join(runDir, "vault"), Address: c.Host, Port: port}.Encode())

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
	vault := provision.Endpoint{URL: c.VaultAddr, Token: c.VaultToken, HTTP: httpClient}
	if err := provision.TrustNomad(ctx, vault, c.NomadAddr, ""); err != nil {
		return fmt.Errorf("set up Vault: %w", err)
	}
	return nil
}
