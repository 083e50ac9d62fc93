package agentconfig

import (
	"strings"

	"github.com/paddock-rl/paddock/hcl"
)

// ConsulAgentPolicy is what a machine's agents may do in Consul.
func ConsulAgentPolicy(machine string) string { return fill(hcl.ConsulAgent, "MACHINE", machine) }

// ConsulAllocatorPolicy is what the allocator on a machine may do in Consul.
func ConsulAllocatorPolicy(machine string) string {
	return fill(hcl.ConsulAllocator, "MACHINE", machine)
}

// NomadTenantPolicy is what the authors of a tenant's jobs may do in Nomad, which takes a "*" in
// the name for a wildcard.
func NomadTenantPolicy(tenant string) string { return fill(hcl.NomadTenant, "TENANT", tenant) }

// VaultPolicy is the policy of the role VaultRoleName, given the accessor of the mount at VaultAuthPath.
func VaultPolicy(accessor string) string {
	return strings.ReplaceAll(hcl.VaultPolicy, "JWT_ACCESSOR", accessor)
}

func fill(policy, label, name string) string {
	return strings.ReplaceAll(policy, `"`+label+`"`, string(quote(name).Bytes()))
}
