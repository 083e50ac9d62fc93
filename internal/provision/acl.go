package provision

import (
	"context"
	"errors"
	"net/http"
	"strings"

	"github.com/paddock-rl/paddock/hcl"
	"github.com/paddock-rl/paddock/internal/agentconfig"
)

func (b *bootstrap) consul() Endpoint {
	return Endpoint{URL: "http://" + localConsul, Token: b.ConsulToken, HTTP: b.http}
}

// consulGrant is a token and its one policy.
type consulGrant struct{ secret, policy, rules string }

func (m *machine) consulGrants(name string) []consulGrant {
	own := consulGrant{m.Tokens.Consul, "paddock-driver", hcl.ConsulDriver}
	if m.isServer() {
		own = consulGrant{m.Tokens.Consul, "paddock-allocator-" + name, agentconfig.ConsulAllocatorPolicy(name)}
	}
	return []consulGrant{{m.Tokens.ConsulAgent, "paddock-agent-" + name, agentconfig.ConsulAgentPolicy(name)}, own}
}

// prepareConsul needs no bootstrap of the ACLs: the first server's configuration has the management token.
func (b *bootstrap) prepareConsul(ctx context.Context) error {
	ids, err := b.consulPolicies(ctx)
	if err != nil {
		return err
	}
	for _, name := range b.names() {
		for _, grant := range b.Machines[name].consulGrants(name) {
			var policy struct{ ID string }
			path := strings.TrimSuffix("/v1/acl/policy/"+ids[grant.policy], "/")
			if err := b.consul().put(ctx, path, object{"Name": grant.policy, "Rules": grant.rules}, &policy); err != nil {
				return err
			}
			ids[grant.policy] = policy.ID
			accessor, err := b.consulAccessor(ctx, grant.secret)
			if err == nil && accessor == "" {
				token := object{"SecretID": grant.secret, "Description": grant.policy + " on " + name, "Policies": []any{policy}}
				err = b.consul().put(ctx, "/v1/acl/token", token, nil)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// consulPolicies maps names to ids.
func (b *bootstrap) consulPolicies(ctx context.Context) (map[string]string, error) {
	var policies []struct{ ID, Name string }
	err := b.consul().get(ctx, "/v1/acl/policies", &policies)
	ids := map[string]string{}
	for _, policy := range policies {
		ids[policy.Name] = policy.ID
	}
	return ids, err
}

// consulAccessor is empty for a token that does not exist.
func (b *bootstrap) consulAccessor(ctx context.Context, secret string) (string, error) {
	var token struct{ AccessorID string }
	err := b.consul().as(secret).get(ctx, "/v1/acl/token/self", &token)
	if refused(err, http.StatusForbidden) {
		return "", nil
	}
	return token.AccessorID, err
}

// revokeInConsul leaves the policies, which grant nothing without a token.
func (b *bootstrap) revokeInConsul(ctx context.Context, m *machine) error {
	for _, secret := range []string{m.Tokens.ConsulAgent, m.Tokens.Consul} {
		accessor, err := b.consulAccessor(ctx, secret)
		if accessor != "" {
			err = b.consul().delete(ctx, "/v1/acl/token/"+accessor)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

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
