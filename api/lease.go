// Package api holds the wire types of Paddock's HTTP API, its OpenAPI document and the Go client.
package api

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/routes"
)

// DefaultTenant owns every record that no other tenant does.
const DefaultTenant = "default"

// State says whether a lease can take commands.
type State string

// The states of a lease. A failed lease is still held, and a reset revives it.
// A paused one has no slot.
const (
	StateRunning State = "running"
	StateFailed  State = "failed"
	StatePaused  State = "paused"
	StateEnded   State = "ended"
)

// Reason says why a lease failed or ended.
type Reason string

// Why a lease failed.
const (
	ReasonOOM            Reason = "oom"
	ReasonGuestDied      Reason = "guest_died"
	ReasonRuntimeCrashed Reason = "runtime_crashed"
)

// Why a lease ended.
const (
	ReasonReleased Reason = "released"
	ReasonExpired  Reason = "expired"
	ReasonNodeLost Reason = "node_lost"
	ReasonDrained  Reason = "drained"
)

// Fault names the side to blame. A guest's fault scores 0; the platform's is never a reward.
type Fault string

// The two sides.
const (
	FaultGuest    Fault = "guest"
	FaultPlatform Fault = "platform"
)

// Fault returns the side to blame for r, or "" if r is nobody's fault.
func (r Reason) Fault() Fault {
	switch r {
	case ReasonOOM, ReasonGuestDied:
		return FaultGuest
	case ReasonRuntimeCrashed, ReasonNodeLost, ReasonDrained:
		return FaultPlatform
	default:
		return ""
	}
}

// Lease is one caller's exclusive use of a slot.
type Lease struct {
	ID             string            `json:"id"`
	Pool           string            `json:"pool"`
	Template       string            `json:"template"`
	TemplateDigest string            `json:"template_digest"`
	Node           string            `json:"node"`
	Labels         map[string]string `json:"labels"`
	CreatedAt      time.Time         `json:"created_at"`
	// ExpiresAt is left out while a lease is paused with no limit.
	ExpiresAt time.Time `json:"expires_at,omitzero"`
	State     State     `json:"state"`
	Reason    Reason    `json:"reason,omitempty"`
	Fault     Fault     `json:"fault,omitempty"`
	// Egress is what the sandbox may reach now.
	Egress Egress `json:"egress,omitzero"`
	// Detail explains Reason to a person.
	Detail string `json:"detail,omitempty"`
	// Snapshot is the snapshot that the lease started from, if a caller named one.
	Snapshot string        `json:"snapshot,omitempty"`
	Volumes  []VolumeMount `json:"volumes,omitempty"`
	// Standby says that the sandbox sleeps with its background processes.
	Standby bool `json:"standby,omitempty"`
	// Step counts the commands that have finished and the resets.
	Step int `json:"step"`
	// RolledBack is set from the loss of the lease's node until a resume.
	RolledBack *Rollback `json:"rolled_back,omitempty"`
	// Disturbed lists what went wrong on the platform's side since the lease began or was last reset.
	Disturbed []string `json:"disturbed"`
}

// Moving says whether the lease is paused only because Nomad stopped its slot. Its next call resumes it.
func (l Lease) Moving() bool { return l.State == StatePaused && l.Reason == ReasonDrained }

// LeaseRequest asks for a lease. Every field is optional.
type LeaseRequest struct {
	Pool string `json:"pool,omitempty"`
	// Needs takes the place of Pool: the allocator picks one that meets them.
	Needs *PoolNeeds `json:"needs,omitempty"`
	// Template is a name or name@digest. The default is the pool's.
	Template string `json:"template,omitempty"`
	// Image is a reference to a registry, in place of Template. Its first use builds it.
	Image       string            `json:"image,omitempty"`
	TTLSeconds  *float64          `json:"ttl_seconds,omitempty"`
	WaitSeconds *float64          `json:"wait_seconds,omitempty"`
	Env         map[string]string `json:"env,omitempty"`
	Labels      map[string]string `json:"labels,omitempty"`
	// Egress narrows the pool's list, which is the default.
	Egress *Egress `json:"egress,omitempty"`
	// Snapshot, an id or a name, starts the lease from a snapshot. Its pool, env and volumes are the defaults.
	Snapshot string        `json:"snapshot,omitempty"`
	Volumes  []VolumeMount `json:"volumes,omitempty"`
	// StandbyAfterSeconds puts the sandbox to sleep, background processes and all, after so long without a call.
	StandbyAfterSeconds *float64 `json:"standby_after_seconds,omitempty"`
	OnExpiry            OnExpiry `json:"on_expiry,omitempty"`
	// Checkpoint saves the sandbox after each command, so that the lease can outlive its node.
	Checkpoint bool `json:"checkpoint,omitempty"`
	// FixedTTL makes the TTL a deadline: it runs during calls, and only a renewal starts it again.
	FixedTTL bool `json:"fixed_ttl,omitempty"`
}

// OnExpiry says what becomes of a lease whose TTL runs out.
type OnExpiry string

// By default the lease ends.
const (
	OnExpiryEnd   OnExpiry = "end"
	OnExpiryPause OnExpiry = "pause"
)

// GroupRequest asks for Count leases, all or none.
type GroupRequest struct {
	LeaseRequest
	Count int `json:"count"`
}

// Group is a set of leases that were granted together.
type Group struct {
	ID     string  `json:"id"`
	Leases []Lease `json:"leases"`
}

// LeaseList is one page of leases. Next, if set, is the cursor of the page after it.
type LeaseList struct {
	Leases []Lease `json:"leases"`
	Next   string  `json:"next"`
}

// RenewRequest starts a lease's TTL again, and changes it if TTLSeconds is set.
type RenewRequest struct {
	TTLSeconds *float64 `json:"ttl_seconds,omitempty"`
}

// ResetRequest swaps a lease's sandbox for a new one.
type ResetRequest struct {
	// Snapshot is an id or a name. The default is what the lease started from.
	Snapshot string `json:"snapshot,omitempty"`
}

// CreateLease returns a lease that is ready for a command. It fails with no_capacity if no slot came free in time.
func (c *Client) CreateLease(ctx context.Context, req LeaseRequest) (Lease, error) {
	return fetch[Lease](ctx, c, to(routes.CreateLease).withJSON(req))
}

// CreateGroup returns req.Count leases, or none.
func (c *Client) CreateGroup(ctx context.Context, req GroupRequest) (Group, error) {
	return fetch[Group](ctx, c, to(routes.CreateGroup).withJSON(req))
}

// Lease reads a lease, without starting its TTL again.
func (c *Client) Lease(ctx context.Context, id string) (Lease, error) {
	return fetch[Lease](ctx, c, to(routes.GetLease, id))
}

// Leases returns the leases that have not ended and have all of labels, from every page of the list.
func (c *Client) Leases(ctx context.Context, labels map[string]string) ([]Lease, error) {
	return fetchPages(ctx, c, to(routes.ListLeases).withQuery(labelQuery(labels)), func(page LeaseList) ([]Lease, string) {
		return page.Leases, page.Next
	})
}

// Renew starts a lease's TTL again.
func (c *Client) Renew(ctx context.Context, id string, req RenewRequest) (Lease, error) {
	return fetch[Lease](ctx, c, to(routes.RenewLease, id).withJSON(req))
}

// Reset swaps a lease's sandbox for a new one.
func (c *Client) Reset(ctx context.Context, id string, req ResetRequest) (Lease, error) {
	return fetch[Lease](ctx, c, to(routes.ResetLease, id).withJSON(req))
}

// Release ends a lease. One that has ended already is no error.
func (c *Client) Release(ctx context.Context, id string) error {
	return c.do(ctx, to(routes.ReleaseLease, id))
}

// ReleaseByLabel ends the leases that have all of labels, of which there must be at least one.
func (c *Client) ReleaseByLabel(ctx context.Context, labels map[string]string) error {
	if len(labels) == 0 {
		return Errorf(CodeInvalid, "releasing by label takes at least one label")
	}
	return c.do(ctx, to(routes.ReleaseLeases).withQuery(labelQuery(labels)))
}

func labelQuery(labels map[string]string) url.Values {
	query := url.Values{}
	for key, value := range labels {
		query.Add("label", key+"="+value)
	}
	return query
}

// NewID returns an id for a lease, a group or a snapshot. Ids sort by time, so lists are in the order of creation.
func NewID() string {
	return fmt.Sprintf("%08s%s", strconv.FormatInt(time.Now().UnixMilli(), 36), strings.ToLower(rand.Text()[:12]))
}

// IDTime returns when NewID made id, rounded down. It is the zero time for any other text.
func IDTime(id string) time.Time {
	if len(id) != 20 || strings.Trim(id, "0123456789abcdefghijklmnopqrstuvwxyz") != "" {
		return time.Time{}
	}
	ms, err := strconv.ParseInt(id[:8], 36, 64)
	if err != nil {
		return time.Time{}
	}
	return time.UnixMilli(ms)
}
