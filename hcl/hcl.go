// Package hcl embeds the ACL policies in this directory, so that Paddock installs the same files that
// the manual shows. The files are the documented interface; this package is not.
package hcl

import _ "embed"

// Each of these holds the file that its directive names.
var (
	//go:embed consul/agent.hcl
	ConsulAgent string
	//go:embed consul/allocator.hcl
	ConsulAllocator string
	//go:embed consul/driver.hcl
	ConsulDriver string
	//go:embed nomad/allocator.hcl
	NomadAllocator string
	//go:embed nomad/tenant.hcl
	NomadTenant string
	//go:embed vault/policy.hcl
	VaultPolicy string
	//go:embed vault/role.json
	VaultRole string
)
