package provision

import (
	"context"
	"errors"
	"net/http"

	"github.com/paddock-rl/paddock/hcl"
	"github.com/paddock-rl/paddock/internal/agentconfig"
)

const (
	jwksPath        = "/.well-known/jwks.json"
	allocatorPolicy = "paddock-allocator"
)

func (b *bootstrap) nomad() Endpoint {
	return Endpoint{URL: https(b.servers()[0], nomadHTTPPort), Token: b.NomadToken, HTTP: b.http}
}

// CheckSigningKey fails until a Nomad server has a key for workload identities. Vault needs one, and a
// client that connects before there is one is refused and waits for up to 30 s.
func CheckSigningKey(ctx context.Context, nomad Endpoint) error {
	var set struct{ Keys []object }
	err := nomad.as("").get(ctx, jwksPath, &set)
	if err == nil && len(set.Keys) == 0 {
		return errors.New("it has no signing key")
	}
	return err
}

func (b *bootstrap) prepareNomad(ctx context.Context) error {
	n := b.nomad()
	if err := CheckSigningKey(ctx, n); err != nil {
		return err
	}
	err := n.get(ctx, "/v1/acl/token/self", nil)
	if refused(err, http.StatusForbidden) || refused(err, http.StatusNotFound) {
		err = n.as("").put(ctx, "/v1/acl/bootstrap", object{"BootstrapSecret": b.NomadToken}, nil)
	}
	if err != nil {
		return err
	}
	for _, name := range b.names() {
		if m := b.Machines[name]; m.isServer() {
			if m.Tokens.Nomad, err = b.nomadToken(ctx, allocatorPolicy+"-"+name, allocatorPolicy, hcl.NomadAllocator); err != nil {
				return err
			}
		}
	}
	for _, tenant := range b.Tenants {
		if err := b.addNamespace(ctx, tenant); err != nil {
			return err
		}
		name := "paddock-tenant-" + tenant
		if b.tenantTokens[tenant], err = b.nomadToken(ctx, name, name, agentconfig.NomadTenantPolicy(tenant)); err != nil {
			return err
		}
	}
	return b.save()
}

// addNamespace leaves alone the settings of one that exists.
func (b *bootstrap) addNamespace(ctx context.Context, name string) error {
	err := b.nomad().get(ctx, "/v1/namespace/"+name, nil)
	if refused(err, http.StatusNotFound) {
		return b.nomad().put(ctx, "/v1/namespace/"+name, object{"Name": name, "Description": "The Paddock tenant " + name}, nil)
	}
	return err
}

// nomadToken writes a policy, and returns the secret of the token with that name, which it makes if need be.
func (b *bootstrap) nomadToken(ctx context.Context, name, policy, rules string) (string, error) {
	n := b.nomad()
	if err := n.put(ctx, "/v1/acl/policy/"+policy, object{"Name": policy, "Rules": rules}, nil); err != nil {
		return "", err
	}
	accessor, err := b.nomadAccessor(ctx, name)
	var token struct{ SecretID string }
	if accessor != "" {
		err = n.get(ctx, "/v1/acl/token/"+accessor, &token)
	} else if err == nil {
		err = n.put(ctx, "/v1/acl/token", object{"Name": name, "Type": "client", "Policies": []string{policy}}, &token)
	}
	return token.SecretID, err
}

// nomadAccessor is empty if no token has the name.
func (b *bootstrap) nomadAccessor(ctx context.Context, name string) (string, error) {
	var all []struct{ Name, AccessorID string }
	err := b.nomad().get(ctx, "/v1/acl/tokens", &all)
	for _, token := range all {
		if token.Name == name {
			return token.AccessorID, nil
		}
	}
	return "", err
}

func (b *bootstrap) revokeInNomad(ctx context.Context, name string) error {
	accessor, err := b.nomadAccessor(ctx, allocatorPolicy+"-"+name)
	if accessor == "" {
		return err
	}
	return b.nomad().delete(ctx, "/v1/acl/token/"+accessor)
}
