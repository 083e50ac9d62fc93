package api

import (
	"context"

	"github.com/paddock-rl/paddock/internal/routes"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// Usage is what a lease's present sandbox has used of its shape.
type Usage struct {
	VCPUs int `json:"vcpus"`
	// CPUMS is the CPU time so far, as the host counts it.
	CPUMS int64 `json:"cpu_ms"`
	// MemoryBytes and DiskBytes are as the guest counts them.
	MemoryBytes      int64 `json:"memory_bytes"`
	MemoryLimitBytes int64 `json:"memory_limit_bytes"`
	DiskBytes        int64 `json:"disk_bytes"`
	DiskLimitBytes   int64 `json:"disk_limit_bytes"`
}

// Account is a user of a sandbox.
type Account = wiretypes.Account

// Account looks up a user of the sandbox, or the template's if user is empty.
func (c *Client) Account(ctx context.Context, lease, user string) (Account, error) {
	return fetch[Account](ctx, c, to(routes.GetAccount, lease).withQuery(optional("user", user)))
}

// Usage reads what the sandbox has used of its shape.
func (c *Client) Usage(ctx context.Context, lease string) (Usage, error) {
	return fetch[Usage](ctx, c, to(routes.GetUsage, lease))
}
