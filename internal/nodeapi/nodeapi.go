// Package nodeapi is the protocol between allocators and nodes: JSON over HTTP/1.1 with mutual TLS.
//
// A node serves the routes below, and also the routes that package routes marks as forwarded,
// which an allocator passes on with EpochHeader and TenantHeader set. Errors are those of package api.
//
//	GET    /node/v1/health                200
//	GET    /node/v1/watch                 a stream of Event, one a line
//	POST   /node/v1/holds                 HoldRequest → Hold, or no_capacity. Never waits
//	POST   /node/v1/holds/{grant}/ready   → Hold. Waits up to ReadyPoll and starts HoldTTL again
//	POST   /node/v1/holds/{grant}/confirm → Leases. Safe to repeat
//	DELETE /node/v1/holds/{grant}         204. Only for a grant that can no longer be committed
//	POST   /node/v1/leases/read           ReadRequest → Leases, less those that the node does not know
//	POST   /node/v1/prefetch              PrefetchRequest → 202 at once
//	GET    /node/v1/blobs                 → Blobs
//	POST   /node/v1/closures              Closure → Closed
//	POST   /node/v1/trajectories/read     Route → Unsent, whatever the epoch
//	POST   /node/v1/fork                  ForkRequest → Snapshot
//	POST   /node/v1/volumes/remove        RemoveVolumeRequest → 204
//
// To grant leases an allocator takes holds, waits until they are ready, commits the grant in Consul
// and confirms. A node that hears nothing of a hold for HoldTTL settles it through Consul.
package nodeapi

import (
	"time"

	"github.com/paddock-rl/paddock/api"
)

// Headers of a forwarded call. A node answers not_found, with UnknownHeader set, if it has no
// confirmed lease of that id, tenant and epoch; the allocator then asks Consul what became of it.
// It also sets that header if the lease moved away during a call that is safe to repeat.
const (
	EpochHeader   = "Paddock-Epoch"
	TenantHeader  = "Paddock-Tenant"
	UnknownHeader = "Paddock-Unknown-Lease"
)

// The protocol's periods.
const (
	// HoldTTL is how long a node keeps a hold that it hears nothing of.
	HoldTTL = 10 * time.Second
	// ReadyPoll is the longest that a call to ready waits.
	ReadyPoll = 2 * time.Second
	// Heartbeat is the longest silence on a watch.
	Heartbeat = 2 * time.Second
)

// Event is one line of a watch. The first lists every lease; later ones list the changes.
type Event struct {
	Status
	// Granted lists leases that the node has confirmed; Gone, those that have ended since.
	Granted []Route  `json:"granted,omitempty"`
	Gone    []string `json:"gone,omitempty"`
}

// Status is all that a node has to offer at one moment.
type Status struct {
	// Seq rises with every change, also across restarts. Of two statuses, the higher is the newer.
	Seq int64 `json:"seq"`
	// Name is Nomad's name for the node. It is empty until the node has a slot.
	Name  string `json:"name"`
	Pools []Pool `json:"pools"`
	// Leaving counts, by pool, the leases on slots that Nomad is stopping. Pools has no such slot.
	Leaving map[string]int `json:"leaving,omitempty"`
	// Saturated says that the node's sandboxes wait much for the CPU.
	Saturated bool `json:"saturated,omitempty"`
	// Builds lists the runtime builds whose snapshots the node can restore.
	Builds []string `json:"builds"`
	// VolumeStore identifies the node's volume_dir, if it has one. Nodes that share a directory share it.
	VolumeStore string `json:"volume_store,omitempty"`
	// Cached lists the digests of the templates on the node's disk. Nil means that it has not changed.
	Cached []string `json:"cached,omitzero"`
}

// Pool counts one pool's slots on one node.
type Pool struct {
	Name     string    `json:"name"`
	Runtime  string    `json:"runtime"`
	Template string    `json:"template"`
	Shape    api.Shape `json:"shape"`
	Slots    int       `json:"slots"`
	Free     int       `json:"free"`
	Leased   int       `json:"leased"`
	// Withheld counts the empty slots that a Closure keeps from being free.
	Withheld int `json:"withheld,omitempty"`
	// Idle counts the free slots for which a sandbox of Template stands ready.
	Idle int `json:"idle"`
	// Warm counts the sandboxes of this pool's shape that stand ready, by template digest.
	Warm map[string]int `json:"warm,omitempty"`
	// LowestFree is the least NOMAD_ALLOC_INDEX among the free slots.
	LowestFree int `json:"lowest_free"`
	// Secrets says that the pool's sandboxes can use secrets.
	Secrets   bool   `json:"secrets,omitempty"`
	Tenant    string `json:"tenant,omitempty"`
	NodeClass string `json:"node_class,omitempty"`
	// GPUs is how many each slot has.
	GPUs int `json:"gpus,omitempty"`
	// ShortOfDisk says that the node has less free disk than one of these sandboxes may use.
	ShortOfDisk bool `json:"short_of_disk,omitempty"`
}

// Route is what an allocator needs to forward a lease's calls without asking Consul.
type Route struct {
	ID     string `json:"id"`
	Tenant string `json:"tenant"`
	Epoch  uint64 `json:"epoch"`
}

// HoldRequest asks for one slot for each of Leases, all or none.
type HoldRequest struct {
	// Grant is the id under which Consul will hold the outcome: the group's, or else the lease's.
	// Every attempt at placing a request has new ids.
	Grant  string  `json:"grant"`
	Group  bool    `json:"group"`
	Leases []Route `json:"leases"`
	// Request has passed validation, and has Pool and Template (the bare name) filled in.
	Request        api.LeaseRequest `json:"request"`
	TemplateDigest string           `json:"template_digest"`
	CreatedAt      time.Time        `json:"created_at"`
	Volumes        []Volume         `json:"volumes,omitempty"`
	// Start is the snapshot that the lease started from, if any, and so what a reset returns to.
	Start *Snapshot `json:"start,omitempty"`
	// Saved is set for a lease that is resumed. Resume is the snapshot that it names.
	Saved    *Saved    `json:"saved,omitempty"`
	Resume   *Snapshot `json:"resume,omitempty"`
	Narrowed *Narrowed `json:"narrowed,omitempty"`
	// Build says that the allocator itself asks, and so may have a slot of another tenant's pool.
	Build bool `json:"build,omitempty"`
}

// Hold is the state of a hold. A hold whose sandboxes cannot be made is dropped, and ready says why.
type Hold struct {
	// Ready says that every sandbox is up, so that a confirm cannot fail for want of one.
	Ready bool `json:"ready"`
	// Status already counts the hold.
	Status Status `json:"status"`
}

// ReadRequest names leases to read.
type ReadRequest struct {
	Leases []Route `json:"leases"`
}

// Leases is a list of leases as their node sees them.
type Leases struct {
	Leases []api.Lease `json:"leases"`
}

// PrefetchRequest names, by digest, templates that will soon be asked for.
type PrefetchRequest struct {
	Templates []string `json:"templates"`
}

// Blobs lists the blobs of the store that a node depends on.
type Blobs struct {
	InUse []string `json:"in_use"`
}

// Unsent is the part of a lease's trajectory that a node holds.
type Unsent struct {
	// Placements has the records of each placement, as JSON Lines, by epoch.
	Placements map[uint64]string `json:"stays"`
}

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
// pool. Only that owner can lift it, since its owner may have asked Nomad to stop those slots already.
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
