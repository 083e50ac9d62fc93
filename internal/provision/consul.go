package provision

import (
	"context"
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
