// Package grants turns requests into leases.
//
// A request is checked against its idempotency key (grants.go), waits for its tenant's quota and for slots
// (place.go), and is then held on its nodes, committed in Consul and confirmed (attempt.go).
package grants

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/paddock-rl/paddock/allocator/internal/archive"
	"github.com/paddock-rl/paddock/allocator/internal/keylock"
	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/allocator/internal/pools"
	"github.com/paddock-rl/paddock/allocator/internal/quotas"
	"github.com/paddock-rl/paddock/allocator/internal/snapshots"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/allocator/internal/volumes"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/egress/allow"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// errRepeat says that another request with the same idempotency key has been granted.
var errRepeat = errors.New("the idempotency key has been used")

// Granter grants leases. It is safe for concurrent use, and its owner must call Run.
type Granter struct {
	Ledger    *ledger.Ledger
	Scheduler *pools.Scheduler
	Pools     *pools.Directory
	Leases    *leases.Locator
	Quotas    *quotas.Quotas
	Volumes   *volumes.Volumes
	Snapshots *snapshots.Snapshots
	Catalog   *templates.Catalog
	Builder   *templates.Builder
	Archive   *archive.Trajectories
	Metrics   Metrics
	Loop      loop.Runner
	// LoadTimeout is how long a request waits for its sandboxes once it has slots.
	LoadTimeout time.Duration
	// Draining is closed when requests should wait at another allocator.
	Draining <-chan struct{}

	// keys lets one request at a time work for an idempotency key here. Between allocators, the commit decides.
	keys keylock.Locks[ledger.Key]
	// queued maps the ledger.Key of each request in a queue to a channel, which is signalled once the key is used.
	queued sync.Map
}

// Metrics has labels only for pools that have admitted a request, so no caller can add a series.
type Metrics struct{ Lease, Wait *prometheus.HistogramVec }

// NewMetrics returns metrics that are not yet registered.
func NewMetrics() Metrics {
	latency := func(name, help string) *prometheus.HistogramVec {
		return prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.001, 2, 21),
		}, []string{"pool"})
	}
	return Metrics{
		Lease: latency("paddock_lease_seconds", "Time from a request for leases, or for a resume, to its grant."),
		Wait:  latency("paddock_wait_seconds", "Time from joining a pool's queue to holding slots, or to giving up."),
	}
}

// request is what to grant. It is passed by value, so a step that completes it returns a new one.
type request struct {
	// lease has Pool filled in, unless it has Needs. Once digest is set, its Template is a bare name.
	lease  api.LeaseRequest
	digest string
	count  int
	group  bool
	// build says that the allocator itself asks, for a slot with no secrets.
	build bool
	// key always has the tenant. Its text is empty if the caller sent none.
	key               ledger.Key
	fingerprint       string
	arrived, deadline time.Time
	// start is the snapshot that the leases start from, if any.
	start *nodeapi.Snapshot
	// paused is the lease to place again, and resumeFrom the snapshot that it goes on from, if any.
	paused     *ledger.Lease
	resumeFrom *nodeapi.Snapshot
}

func newRequest(tenant, key string, lease api.LeaseRequest, count int) request {
	if lease.Snapshot == "" && lease.Needs == nil {
		lease.Pool = cmp.Or(lease.Pool, api.DefaultPoolOf(tenant))
	}
	now := time.Now()
	return request{
		lease: lease, count: count, group: true, key: ledger.Key{Tenant: tenant, Text: key},
		arrived: now, deadline: now.Add(api.Duration(lease.WaitSeconds, api.DefaultWait)),
	}
}

func (r request) startingFrom(start nodeapi.Snapshot) request {
	r.start, r.lease.Template, r.digest = &start, start.Template, start.TemplateDigest
	return r
}

// Lease grants one lease for a valid request. A repeat with the same key, unless that is empty, gets the same lease.
func (g *Granter) Lease(ctx context.Context, tenant, key string, lease api.LeaseRequest) (api.Lease, error) {
	r := newRequest(tenant, key, lease, 1)
	r.group = false
	return only(g.grant(ctx, r, nil, g.fromSnapshot))
}

// Group is Lease for several leases, all or none.
func (g *Granter) Group(ctx context.Context, tenant, key string, group api.GroupRequest) (api.Group, error) {
	return g.grant(ctx, newRequest(tenant, key, group.LeaseRequest, group.Count), nil, g.fromSnapshot)
}

// LeaseForBuild leases a template that may have no name yet, on a slot with no secrets and outside the tenant's quota.
func (g *Granter) LeaseForBuild(ctx context.Context, tenant, digest string, lease api.LeaseRequest) (api.Lease, error) {
	r := newRequest(tenant, "", lease, 1)
	r.group, r.build, r.digest = false, true, digest
	return only(g.place(ctx, r))
}

func only(group api.Group, err error) (api.Lease, error) {
	if err != nil {
		return api.Lease{}, err
	}
	return group.Leases[0], nil
}

// grant places r, unless it repeats a request with the same key. A repeat must also match in extra.
// complete is called at most once with success, and only for a request that is no repeat.
func (g *Granter) grant(ctx context.Context, r request, extra any, complete func(context.Context, request) (request, error)) (api.Group, error) {
	if egress := r.lease.Egress; egress != nil {
		// The node would refuse this too, but only after the wait for a slot.
		if _, err := allow.Parse(egress.Allow); err != nil {
			return api.Group{}, api.Errorf(api.CodeInvalid, "egress: %v", err)
		}
	}
	completed := false
	place := func() (api.Group, error) {
		if !completed {
			whole, err := complete(ctx, r)
			if err != nil {
				return api.Group{}, err
			}
			r, completed = whole, true
		}
		return g.place(ctx, r)
	}
	if r.key.Text == "" {
		return place()
	}
	// Fingerprints are stored in Consul, so what goes into one must not change.
	body, err := json.Marshal([]any{r.lease, r.count, r.group, extra})
	if err != nil {
		return api.Group{}, err
	}
	r.fingerprint = fmt.Sprintf("%x", sha256.Sum256(body))
	unlock, err := g.keys.Lock(ctx, r.key, r.fingerprint)
	if errors.Is(err, keylock.ErrOtherPurpose) {
		return api.Group{}, errOtherBody()
	} else if err != nil {
		return api.Group{}, err
	}
	defer unlock()
	for {
		if group, err := g.replay(ctx, r); !errors.Is(err, ledger.ErrNotFound) {
			return group, err
		}
		group, err := place()
		// A conflict may mean that the same request, at another allocator, has taken its volume.
		repeated := errors.Is(err, errRepeat) || api.CodeOf(err) == api.CodeConflict && keyUsed(ctx, g.Ledger, r.key)
		if !repeated {
			return group, err
		}
	}
}

func errOtherBody() error {
	return api.Errorf(api.CodeConflict, "this Idempotency-Key was used for a different request; use a new key")
}

// replay answers a repeat with the present state of the leases that its key led to.
// It returns ledger.ErrNotFound if the key is new.
func (g *Granter) replay(ctx context.Context, r request) (api.Group, error) {
	grant, err := g.Ledger.Grants.ByKey(ctx, r.key)
	if err != nil {
		return api.Group{}, err
	}
	if grant.Fingerprint != r.fingerprint {
		return api.Group{}, errOtherBody()
	}
	return api.Group{ID: grant.ID, Leases: g.Leases.Current(ctx, grant.Leases)}, nil
}

// keyUsed reports whether a grant is known to have been committed under key.
func keyUsed(ctx context.Context, records *ledger.Ledger, key ledger.Key) bool {
	if key.Text == "" {
		return false
	}
	used, err := records.Grants.KeysUsed(ctx, []ledger.Key{key})
	return err == nil && used[0]
}

// Run wakes the requests in the queues whose keys another allocator has granted, until ctx is done.
// One batch of reads for all of them costs Consul less than a blocking query for each.
func (g *Granter) Run(ctx context.Context) {
	g.Loop.Every(ctx, g.Loop.RetryEvery, "look up the keys of waiting requests", func() error {
		var keys []ledger.Key
		var signals []chan struct{}
		for key, repeated := range g.queued.Range {
			keys = append(keys, key.(ledger.Key))
			signals = append(signals, repeated.(chan struct{}))
		}
		used, err := g.Ledger.Grants.KeysUsed(ctx, keys)
		for i, isUsed := range used {
			if isUsed {
				loop.Signal(signals[i])
			}
		}
		return err
	})
}

// fromSnapshot completes a request that names a snapshot, whose pool, env and volumes are its defaults.
func (g *Granter) fromSnapshot(ctx context.Context, r request) (request, error) {
	if r.lease.Snapshot == "" {
		return r, nil
	}
	start, err := g.Snapshots.Get(ctx, r.key.Tenant, r.lease.Snapshot)
	if err != nil {
		return r, err
	}
	env := map[string]string{}
	maps.Copy(env, start.Env)
	maps.Copy(env, r.lease.Env)
	r.lease.Snapshot, r.lease.Pool, r.lease.Env = start.ID, cmp.Or(r.lease.Pool, start.Pool), env
	if r.lease.Volumes == nil {
		r.lease.Volumes = start.Volumes
		for _, mount := range start.Volumes { // A writer would make a deleted one anew, empty.
			if _, err := g.Volumes.Get(ctx, r.key.Tenant, mount.Name); err != nil {
				return r, err
			}
		}
	}
	return r.startingFrom(start), nil
}

// Fork grants leases that start from one snapshot of a lease, on its node as far as that has room.
// readParent returns the record of that lease, and is not called for a repeat.
func (g *Granter) Fork(ctx context.Context, tenant, key, id string, fork api.ForkRequest, readParent func() (ledger.Lease, error)) (api.Group, error) {
	var start *nodeapi.Snapshot
	r := newRequest(tenant, key, api.LeaseRequest{WaitSeconds: fork.WaitSeconds}, fork.Count)
	group, err := g.grant(ctx, r, []any{id, fork}, func(ctx context.Context, r request) (request, error) {
		parent, err := readParent()
		if err == nil {
			r, err = g.fromParent(ctx, r, parent, fork)
		}
		start = r.start
		return r, err
	})
	if start == nil {
		return group, err
	}
	// The wait for slots is over. If this fails, the snapshot only stays longer.
	_ = g.Ledger.Snapshots.Release(context.WithoutCancel(ctx), start.ID)
	if err == nil {
		g.Archive.NoteChildren(tenant, id, start.ID, group)
	}
	return group, err
}

// fromParent completes the request of a fork. The snapshot is of the moment of the call, however
// long the children then wait for slots.
func (g *Granter) fromParent(ctx context.Context, r request, parent ledger.Lease, fork api.ForkRequest) (request, error) {
	target, _, err := g.Leases.Read(ctx, parent)
	if err != nil {
		return r, err
	}
	child := parent.Request
	if api.Writes(child.Volumes) {
		return r, api.Errorf(api.CodeConflict, "lease %s has a writable volume, which no second lease can have, so it cannot be forked", target.ID)
	}
	child.Snapshot, child.Egress, child.WaitSeconds = "", nil, fork.WaitSeconds
	child.TTLSeconds = cmp.Or(fork.TTLSeconds, child.TTLSeconds)
	if fork.Labels != nil {
		child.Labels = fork.Labels
	}
	if pool, err := g.Pools.CheckSize(ctx, child.Pool, r.count+1); api.CodeOf(err) == api.CodeUnsatisfiable {
		return r, api.Errorf(api.CodeUnsatisfiable, "count is %d, but pool %q has %d slots and the parent holds one", r.count, child.Pool, pool.Capacity())
	}
	call, cancel := target.Node.Bind(ctx)
	defer cancel()
	start, err := target.Node.Client.Fork(call, nodeapi.ForkRequest{
		Lease: target.Route, Remote: g.Scheduler.FreeOn(target.Node, child.Pool) < r.count,
		Keep: api.Duration(fork.WaitSeconds, api.DefaultWait) + g.LoadTimeout, DropConnections: fork.DropConnections,
	})
	if err != nil {
		return r, err
	}
	r.lease = child
	return r.startingFrom(start), nil
}

// PlaceAgain gives a slot to a lease that has none, in the pool of record.Request. It waits until wait after arrived.
func (g *Granter) PlaceAgain(ctx context.Context, record ledger.Lease, arrived time.Time, wait time.Duration) (api.Lease, error) {
	r, err := g.resumption(ctx, record)
	if err != nil {
		return api.Lease{}, err
	}
	r.arrived, r.deadline = arrived, arrived.Add(wait)
	return only(g.place(ctx, r))
}

// CheckFit refuses a lease without a slot if no slot of its pool could ever take it.
func (g *Granter) CheckFit(ctx context.Context, record ledger.Lease) error {
	r, err := g.resumption(ctx, record)
	if err == nil {
		_, err = g.findMounts(ctx, r)
	}
	return err
}

// resumption returns the request that places a lease again.
func (g *Granter) resumption(ctx context.Context, record ledger.Lease) (r request, err error) {
	r = request{
		lease: record.Request, digest: record.Lease.TemplateDigest, count: 1, group: true,
		key: ledger.Key{Tenant: record.Tenant}, paused: &record,
	}
	if r.start, err = g.Snapshots.OfLease(ctx, record.Start); err != nil || record.Saved == nil {
		return r, err
	}
	saved := *record.Saved
	saved.Left = 0
	if record.Phase().InTransit() { // Its TTL has been running.
		saved.Left = max(time.Until(record.Lease.ExpiresAt), time.Millisecond)
	}
	record.Saved = &saved
	r.resumeFrom, err = g.Snapshots.OfLease(ctx, saved.Snapshot)
	return r, err
}
