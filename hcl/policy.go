package hcl

import (
	_ "embed"
	"strings"
)

// ConsulDriverPolicy is what a node's driver may do in Consul.
//
//go:embed consul/driver.hcl
var ConsulDriverPolicy string

// NomadAllocatorPolicy is what an allocator may do in Nomad.
//
//go:embed nomad/allocator.hcl
var NomadAllocatorPolicy string

var (
	//go:embed consul/agent.hcl
	consulAgentPolicy string
	//go:embed consul/allocator.hcl
	consulAllocatorPolicy string
	//go:embed nomad/tenant.hcl
	nomadTenantPolicy string
)

// ConsulAgentPolicy is what a machine's agents may do in Consul.
func ConsulAgentPolicy(machine string) string { return fill(consulAgentPolicy, "MACHINE", machine) }

// ConsulAllocatorPolicy is what the allocator on a machine may do in Consul.
func ConsulAllocatorPolicy(machine string) string {
	return fill(consulAllocatorPolicy, "MACHINE", machine)
}

// NomadTenantPolicy is what the authors of a tenant's jobs may do in Nomad, which takes a "*" in
// the name for a wildcard.
func NomadTenantPolicy(tenant string) string { return fill(nomadTenantPolicy, "TENANT", tenant) }

func fill(policy, label, name string) string {
	return strings.ReplaceAll(policy, `"`+label+`"`, string(quote(name).Bytes()))
}
