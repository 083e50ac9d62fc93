package provision

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	vault "github.com/hashicorp/vault/api"

	"github.com/paddock-rl/paddock/hcl"
	"github.com/paddock-rl/paddock/internal/agentconfig"
	"github.com/paddock-rl/paddock/internal/pki"
)

// vaultTokenPeriod is how long a machine may be off before it needs a new join file.
const vaultTokenPeriod = "720h"

// TrustNomad gives Vault a KV engine at secret/, and lets Nomad's tasks log in with their workload
// identity to read their job's part of it. The CA of nomadURL, in PEM, may be empty. It is safe to repeat.
func TrustNomad(ctx context.Context, v Endpoint, nomadURL, ca string) error {
	const auth = "/v1/auth/" + agentconfig.VaultAuthPath
	if _, err := mount(ctx, v, "/v1/sys/mounts", "secret", object{"type": "kv", "options": object{"version": "2"}}); err != nil {
		return err
	}
	accessor, err := mount(ctx, v, "/v1/sys/auth", agentconfig.VaultAuthPath, object{"type": "jwt"})
	if err != nil {
		return err
	}
	config := object{"jwks_url": nomadURL + jwksPath, "jwks_ca_pem": ca, "jwt_supported_algs": []string{"RS256"}, "default_role": agentconfig.VaultRoleName}
	if err := v.put(ctx, auth+"/config", config, nil); err != nil {
		return err
	}
	if err := v.put(ctx, auth+"/role/"+agentconfig.VaultRoleName, json.RawMessage(hcl.VaultRole), nil); err != nil {
		return err
	}
	return v.put(ctx, "/v1/sys/policies/acl/"+agentconfig.VaultRoleName, object{"policy": agentconfig.VaultPolicy(accessor)}, nil)
}

// mount adds an engine or a way to log in to its table, unless it is there, and returns its accessor.
func mount(ctx context.Context, v Endpoint, table, name string, settings object) (string, error) {
	var mounts struct {
		Data map[string]struct{ Accessor string }
	}
	err := v.get(ctx, table, &mounts)
	if _, there := mounts.Data[name+"/"]; err == nil && !there {
		if err = v.put(ctx, table+"/"+name, settings, nil); err == nil {
			err = v.get(ctx, table, &mounts)
		}
	}
	return mounts.Data[name+"/"].Accessor, err
}

func (b *bootstrap) vaultAt(address string) Endpoint {
	return Endpoint{URL: https(address, vaultPort), Token: b.VaultToken, HTTP: b.http}
}

func (b *bootstrap) vault() Endpoint { return b.vaultAt(b.servers()[0]) }

type sealStatus struct{ Initialized, Sealed bool }

// openVault initializes and unseals the first server's Vault, as far as it needs that.
func (b *bootstrap) openVault(ctx context.Context) error {
	var status sealStatus
	if err := b.vault().get(ctx, "/v1/sys/seal-status", &status); err != nil {
		return err
	}
	data := b.root.path(StateDir, "vault")
	switch known := b.VaultUnsealKey != ""; {
	case status.Initialized && !known:
		return final{fmt.Errorf("it is initialized, but %s has no key to it: restore that file, or if Vault holds nothing yet, stop it, empty %s and start it", b.root.path(clusterFile), data)}
	case !status.Initialized && known && len(b.servers()) == 1:
		return final{fmt.Errorf("it has lost its data: restore %s, or to begin anew remove vault_unseal_key from %s", data, b.root.path(clusterFile))}
	case !known:
		// Only this reply has the key, so neither a signal nor a time limit may cut the call.
		patient := b.vault()
		patient.HTTP = &http.Client{Transport: b.http.Transport}
		var reply struct {
			Keys      []string `json:"keys"`
			RootToken string   `json:"root_token"`
		}
		if err := patient.put(context.WithoutCancel(ctx), "/v1/sys/init", object{"secret_shares": 1, "secret_threshold": 1}, &reply); err != nil {
			return err
		}
		if len(reply.Keys) != 1 {
			return final{errors.New("it gave no key to unseal it with")}
		}
		b.VaultUnsealKey, b.VaultToken = reply.Keys[0], reply.RootToken
	}
	if err := b.save(); err != nil {
		return err
	}
	return b.unseal(ctx, b.servers()[0])
}

func (b *bootstrap) unseal(ctx context.Context, address string) error {
	return b.vaultAt(address).put(ctx, "/v1/sys/unseal", object{"key": b.VaultUnsealKey}, nil)
}

func (b *bootstrap) prepareVault(ctx context.Context) error {
	v := b.vault()
	if err := TrustNomad(ctx, v, https(b.host(), nomadHTTPPort), b.CA.Cert); err != nil {
		return err
	}
	client, err := vault.NewClient(&vault.Config{Address: v.URL, HttpClient: b.http})
	if err != nil {
		return final{err}
	}
	client.SetToken(v.Token)
	client.ClearNamespace()
	if err := pki.Prepare(ctx, client); err != nil {
		return err
	}
	for _, role := range []pki.Role{pki.Node, pki.Allocator} {
		if err := v.put(ctx, "/v1/sys/policies/acl/"+certsPolicy(role), object{"policy": pki.Policy(role)}, nil); err != nil {
			return err
		}
	}
	for _, name := range b.names() {
		if err := b.vaultToken(ctx, name); err != nil {
			return err
		}
	}
	return nil
}

func certsPolicy(role pki.Role) string { return "paddock-certs-" + string(role) }

// vaultToken gives a machine a token, unless it has one that works. One that is made and never saved expires.
func (b *bootstrap) vaultToken(ctx context.Context, name string) error {
	m := b.Machines[name]
	if m.Tokens.Vault != "" {
		if err := b.vault().as(m.Tokens.Vault).put(ctx, "/v1/auth/token/renew-self", object{}, nil); !refused(err, http.StatusForbidden) {
			return err
		}
		b.log("The Vault token of %s had ended; provision that machine again with a new join file", name)
	}
	var reply vault.Secret
	err := b.vault().put(ctx, "/v1/auth/token/create-orphan", object{
		"display_name": name, "policies": []string{certsPolicy(m.certRole())}, "no_default_policy": true, "period": vaultTokenPeriod,
	}, &reply)
	if err == nil {
		m.Tokens.Vault, err = reply.TokenID()
	}
	if err != nil {
		return err
	}
	return b.save()
}

func (b *bootstrap) revokeInVault(ctx context.Context, m *machine) error {
	if m.Tokens.Vault == "" {
		return nil
	}
	return b.vault().put(ctx, "/v1/auth/token/revoke", object{"token": m.Tokens.Vault}, nil)
}
