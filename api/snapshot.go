package api

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/internal/routes"
)

// Snapshot is a sandbox's memory, processes and files at one moment. It never changes.
type Snapshot struct {
	ID   string `json:"id"`
	Name string `json:"name,omitempty"`
	// Lease is the lease that it was taken of.
	Lease string `json:"lease"`
	// Parent is the snapshot that its sandbox last came from or was saved as. It may have been deleted.
	Parent         string    `json:"parent,omitempty"`
	Pool           string    `json:"pool"`
	Template       string    `json:"template"`
	TemplateDigest string    `json:"template_digest"`
	CreatedAt      time.Time `json:"created_at"`
	// ExpiresAt is nil for a snapshot that is kept until it is deleted.
	ExpiresAt *time.Time `json:"expires_at"`
	// Durable says that the store has it. Until then it is on one node, and is lost with that node.
	Durable bool `json:"durable"`
	// Bytes is its size before compression and deduplication. It is 0 until it is durable.
	Bytes int64 `json:"bytes"`
	// Egress is the most that a sandbox started from it can reach.
	Egress Egress `json:"egress"`
	// Volumes were mounted when it was taken. Their contents are no part of it.
	Volumes []VolumeMount `json:"volumes,omitempty"`
	Needs   Needs         `json:"needs"`
}

// Needs is what a slot must have to restore a snapshot.
type Needs struct {
	Shape Shape `json:"shape"`
	// Build stands for the runtime's binary, the agent's version and the CPU's features.
	Build string `json:"build"`
}

// Shape is the runtime and the limits of a pool's sandboxes.
type Shape struct {
	Runtime   string `json:"runtime"`
	VCPUs     int    `json:"vcpus"`
	MemoryMB  int    `json:"memory_mb"`
	DiskMB    int    `json:"disk_mb"`
	Processes int    `json:"max_processes"`
}

// SnapshotRequest takes a snapshot of a lease, which goes on.
type SnapshotRequest struct {
	Name string `json:"name,omitempty"`
	// TTLSeconds is how long it is kept: by default for ever with a name, and UnnamedSnapshotTTL without.
	TTLSeconds *float64 `json:"ttl_seconds,omitempty"`
	// Async asks for the reply before the snapshot is durable.
	Async bool `json:"async,omitempty"`
}

// SnapshotList is one page of snapshots. Next, if set, is the cursor of the page after it.
type SnapshotList struct {
	Snapshots []Snapshot `json:"snapshots"`
	Next      string     `json:"next"`
}

// ForkRequest copies a lease's sandbox into Count new leases, all or none.
type ForkRequest struct {
	Count       int      `json:"count"`
	WaitSeconds *float64 `json:"wait_seconds,omitempty"`
	// TTLSeconds and Labels replace the parent's.
	TTLSeconds *float64          `json:"ttl_seconds,omitempty"`
	Labels     map[string]string `json:"labels,omitempty"`
	// DropConnections says that the caller expects the copies to lose the parent's connections, so that
	// they are not marked for it.
	DropConnections bool `json:"drop_connections,omitempty"`
}

// PauseRequest writes a lease's sandbox to the store and gives up its slot.
type PauseRequest struct {
	// TTLSeconds ends the lease if it stays paused that long. By default there is no limit.
	TTLSeconds *float64 `json:"ttl_seconds,omitempty"`
}

// ResumeRequest gives a paused lease a slot again, and acknowledges a rollback.
type ResumeRequest struct {
	// Pool may name another pool of the same shape.
	Pool        string   `json:"pool,omitempty"`
	WaitSeconds *float64 `json:"wait_seconds,omitempty"`
}

// Rollback says that a lease lost its node, and will go on from a checkpoint.
type Rollback struct {
	// Step is the last step that the checkpoint has. All that was done after it is lost.
	Step int `json:"step"`
}

// Limits and defaults of snapshots.
const (
	MaxFork            = 100
	UnnamedSnapshotTTL = 24 * time.Hour
	// MaxKeep bounds the ttl_seconds of a snapshot or a pause.
	MaxKeep = 10 * 365 * 24 * time.Hour
)

// Validate returns an *Error that names the first bad field.
func (r SnapshotRequest) Validate() error {
	return cmp.Or(checkID("name", r.Name), checkSeconds("ttl_seconds", r.TTLSeconds, minPeriod, MaxKeep))
}

// Validate returns an *Error that names the first bad field.
func (r ForkRequest) Validate() error {
	return cmp.Or(checkCount(r.Count, MaxFork), LeaseRequest{TTLSeconds: r.TTLSeconds, WaitSeconds: r.WaitSeconds, Labels: r.Labels}.Validate())
}

// Validate returns an *Error that names the first bad field.
func (r PauseRequest) Validate() error {
	return checkSeconds("ttl_seconds", r.TTLSeconds, minPeriod, MaxKeep)
}

// Validate returns an *Error that names the first bad field.
func (r ResumeRequest) Validate() error {
	return LeaseRequest{Pool: r.Pool, WaitSeconds: r.WaitSeconds}.Validate()
}

// Validate returns an *Error that names the first bad field.
func (r ResetRequest) Validate() error { return checkID("snapshot", r.Snapshot) }

// NoSuchSnapshot is the error for an id or a name that the caller has no snapshot under.
func NoSuchSnapshot(ref string) error {
	return Errorf(CodeNotFound, "there is no snapshot %.128q; it may have expired or been deleted", ref)
}

func (s Shape) String() string {
	return fmt.Sprintf("%s with %d vcpus, %d MB of memory, %d MB of disk and %d processes", s.Runtime, s.VCPUs, s.MemoryMB, s.DiskMB, s.Processes)
}

// Fits returns an *Error if s cannot be restored into a sandbox of that shape with those mounts.
func (s Snapshot) Fits(shape Shape, volumes []VolumeMount) error {
	if s.Needs.Shape != shape {
		return Errorf(CodeUnsatisfiable, "the snapshot needs a pool that runs %v, like %q; this one runs %v", s.Needs.Shape, s.Pool, shape)
	}
	if !SamePlaces(s.Volumes, volumes) {
		return Errorf(CodeUnsatisfiable, "the snapshot needs volumes at the paths that it had them, each as writable as it was: %v", s.Volumes)
	}
	return nil
}

// CreateSnapshot takes a snapshot of a lease. Unless req.Async is set, it is durable on return.
func (c *Client) CreateSnapshot(ctx context.Context, lease string, req SnapshotRequest) (Snapshot, error) {
	return fetch[Snapshot](ctx, c, to(routes.CreateSnapshot, lease).withJSON(req))
}

// Snapshot reads a snapshot by its id or name.
func (c *Client) Snapshot(ctx context.Context, ref string) (Snapshot, error) {
	return fetch[Snapshot](ctx, c, to(routes.GetSnapshot, ref))
}

// Snapshots returns the snapshots of a lease, or all of them if lease is empty, from every page of the list.
func (c *Client) Snapshots(ctx context.Context, lease string) ([]Snapshot, error) {
	return fetchPages(ctx, c, to(routes.ListSnapshots).withQuery(optional("lease", lease)), func(page SnapshotList) ([]Snapshot, string) {
		return page.Snapshots, page.Next
	})
}

// DeleteSnapshot deletes a snapshot by its id or name. Leases that started from it are not affected.
func (c *Client) DeleteSnapshot(ctx context.Context, ref string) error {
	return c.do(ctx, to(routes.DeleteSnapshot, ref))
}

// Fork copies a lease's sandbox into req.Count new leases, or none.
func (c *Client) Fork(ctx context.Context, lease string, req ForkRequest) (Group, error) {
	return fetch[Group](ctx, c, to(routes.ForkLease, lease).withJSON(req))
}

// Pause writes a lease's sandbox to the store, and gives up its slot.
func (c *Client) Pause(ctx context.Context, lease string, req PauseRequest) (Lease, error) {
	return fetch[Lease](ctx, c, to(routes.PauseLease, lease).withJSON(req))
}

// Resume gives a paused lease a slot again. It also acknowledges a rollback.
func (c *Client) Resume(ctx context.Context, lease string, req ResumeRequest) (Lease, error) {
	return fetch[Lease](ctx, c, to(routes.ResumeLease, lease).withJSON(req))
}
