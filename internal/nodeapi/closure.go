package nodeapi

import (
	"context"
	"net/http"
	"time"
)

// ClosureTTL is the longest that a node keeps a closure that is not repeated.
const ClosureTTL = 30 * time.Second

// What a pool's job gets for the settings that it leaves out. Allocators need them for a pool with no slot.
const (
	DefaultRuntime   = "gvisor"
	DefaultTemplate  = "base"
	DefaultVCPUs     = 2
	DefaultDiskMB    = 4096
	DefaultProcesses = 256
)

// Closure keeps new leases off slots that Nomad may soon stop. It replaces its owner's last one for the
// pool. Nobody else can lift it, since its owner may have asked Nomad to stop those slots already.
type Closure struct {
	Owner string `json:"owner"`
	Pool  string `json:"pool"`
	// Seq rises with each closure of an owner, so that one that is overtaken does nothing.
	Seq int64 `json:"seq"`
	// Allocs are the ids of Nomad's allocations. With none, the slots are open again.
	Allocs []string `json:"allocs"`
	// TTL is how long it lasts, up to ClosureTTL. A restart of the driver starts that again.
	TTL time.Duration `json:"ttl"`
}

// Closed is the reply to a Closure.
type Closed struct {
	// Empty lists the allocations whose slots have neither a lease nor a hold, and so stay that way.
	Empty []string `json:"empty"`
}

// CloseSlots returns the allocations of the closure that are empty.
func (c *Client) CloseSlots(ctx context.Context, closure Closure) ([]string, error) {
	var reply Closed
	err := c.call(ctx, http.MethodPost, "/node/v1/closures", closure, &reply)
	return reply.Empty, err
}
