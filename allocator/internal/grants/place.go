package grants

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/paddock-rl/paddock/allocator/internal/pools"
	"github.com/paddock-rl/paddock/allocator/internal/quotas"
	"github.com/paddock-rl/paddock/allocator/internal/volumes"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// maxAttempts is how often a request is placed when nodes or Consul fail it.
const maxAttempts = 3

// errBetterPool says that another pool has room for a request that waits.
var errBetterPool = errors.New("another pool has room")

// retryable is a failure that leaves nothing behind, and that another attempt may avoid.
type retryable struct{ error }

func (e retryable) Unwrap() error { return e.error }

// place grants r in its pool. If it has needs instead, it waits in the best pool that meets them, and changes
// to another that has room first.
func (g *Granter) place(ctx context.Context, r request) (api.Group, error) {
	if r.lease.Needs == nil {
		return g.placeInPool(ctx, r, nil)
	}
	needs := pools.Needs{PoolNeeds: *r.lease.Needs, Tenant: r.key.Tenant, Count: r.count, Start: r.start}
	for {
		pool, err := g.Pools.Choose(ctx, needs)
		if err != nil {
			return api.Group{}, err
		}
		better := make(chan struct{})
		look, stop := context.WithCancel(ctx)
		var looking sync.WaitGroup
		looking.Go(func() {
			if g.Pools.AwaitBetter(look, needs, pool) {
				close(better)
			}
		})
		r.lease.Pool, r.lease.Needs = pool, nil
		group, err := g.placeInPool(ctx, r, better)
		stop()
		looking.Wait()
		if !errors.Is(err, errBetterPool) {
			return group, err
		}
	}
}

// placeInPool makes up to maxAttempts at a grant. It leaves the pool's queue if better is closed.
func (g *Granter) placeInPool(ctx context.Context, r request, better <-chan struct{}) (api.Group, error) {
	// All tenants' builds share the operator's pool.
	if !r.build {
		if err := g.Pools.CheckOwner(ctx, r.key.Tenant, r.lease.Pool); err != nil {
			return api.Group{}, err
		}
	}
	pool, err := g.Pools.CheckSize(ctx, r.lease.Pool, r.count)
	if err != nil {
		return api.Group{}, err
	}
	if r, err = g.resolve(ctx, r, pool.Template); err != nil {
		return api.Group{}, err
	}
	claim := &quotas.Claim{
		Tenant: r.key.Tenant, Count: r.count, Deadline: r.deadline,
		Exempt: r.build, Counted: r.paused != nil && r.paused.Phase().UsesQuota(),
	}
	defer claim.Cancel()
	var earlier error
	for tries := 1; ; tries++ {
		mounts, err := g.findMounts(ctx, r)
		if err != nil {
			return api.Group{}, err
		}
		if err := g.awaitQuota(ctx, r, claim); err != nil {
			return api.Group{}, err
		}
		held, err := g.takeSlots(ctx, r, r.slots(mounts), better)
		if err == nil {
			var group api.Group
			if group, err = held.finish(ctx, claim); err == nil {
				observe(g.Metrics.Lease, r.lease.Pool, r.arrived)
				return group, nil
			}
		}
		// A node that has failed is passed over for a while, which looks like a full pool.
		if earlier != nil && api.CodeOf(err) == api.CodeNoCapacity {
			err = api.Errorf(api.CodeNoCapacity, "an attempt failed in pool %q, and no other slot came free in time: %v", r.lease.Pool, earlier)
		}
		if _, again := errors.AsType[retryable](err); !again || tries == maxAttempts || ctx.Err() != nil {
			return api.Group{}, err
		}
		if err := g.checkWaiting(ctx, r); err != nil {
			return api.Group{}, err
		}
		earlier = err
		g.Loop.Log.Warn("placing a request again", "pool", r.lease.Pool, "error", err)
	}
}

func observe(seconds *prometheus.HistogramVec, pool string, since time.Time) {
	seconds.WithLabelValues(pool).Observe(time.Since(since).Seconds())
}

// slots returns what r needs of its pool.
func (r request) slots(mounts volumes.Mounts) pools.Request {
	return pools.Request{
		Pool: r.lease.Pool, Count: r.count, Digest: r.digest, Arrived: r.arrived, Deadline: r.deadline,
		Restore: cmp.Or(r.resumeFrom, r.start), Volumes: r.lease.Volumes, VolumeStore: mounts.Store,
	}
}

// resolve finds the digest of r's image or template, or of fallback if r names neither.
func (g *Granter) resolve(ctx context.Context, r request, fallback string) (_ request, err error) {
	switch ref := cmp.Or(r.lease.Template, fallback); {
	case r.digest != "":
	case r.lease.Image != "":
		r.lease.Template, r.digest, err = g.Builder.ResolveImage(ctx, r.key.Tenant, r.lease.Image, r.deadline)
		r.lease.Image = ""
	case ref != "":
		r.lease.Template, r.digest, err = g.Catalog.Resolve(ctx, r.key.Tenant, ref)
	}
	return r, err
}

// findMounts reads r's volumes, and checks that enough slots of its pool can take those and its snapshot.
func (g *Granter) findMounts(ctx context.Context, r request) (volumes.Mounts, error) {
	mounts, err := g.Volumes.Find(ctx, r.key.Tenant, r.lease.Volumes, r.count, r.paused != nil)
	if err != nil {
		return mounts, err
	}
	return mounts, g.Pools.CheckFit(ctx, r.slots(mounts))
}

// checkWaiting returns leases.ErrResumed if r is for a lease that no longer waits for it.
func (g *Granter) checkWaiting(ctx context.Context, r request) error {
	if r.paused == nil {
		return nil
	}
	return g.Leases.CheckWaiting(ctx, *r.paused)
}

func (g *Granter) awaitQuota(ctx context.Context, r request, claim *quotas.Claim) error {
	if claim.Passed() {
		return nil
	}
	// Such a lease takes snapshots by itself, with no call that could be refused, so its storage is checked now.
	if r.paused == nil && (r.lease.Checkpoint || r.lease.OnExpiry == api.OnExpiryPause) {
		if err := g.Catalog.CheckStorage(ctx, r.key.Tenant); err != nil {
			return err
		}
	}
	err := g.Quotas.Await(ctx, claim)
	// It may be the same request, at another allocator, that has filled the quota.
	if api.CodeOf(err) == api.CodeQuota && keyUsed(ctx, g.Ledger, r.key) {
		return errRepeat
	}
	return err
}

// takeSlots waits in the queue, and leaves it with holds on all the slots that r needs.
// Loading their template therefore holds up nobody else.
func (g *Granter) takeSlots(ctx context.Context, r request, need pools.Request, better <-chan struct{}) (*attempt, error) {
	repeated := make(chan struct{}, 1)
	if r.key.Text != "" {
		g.queued.Store(r.key, repeated)
		defer g.queued.Delete(r.key)
	}
	w := g.Scheduler.Join(need)
	defer g.Scheduler.Leave(w)
	defer observe(g.Metrics.Wait, need.Pool, time.Now())
	for {
		var shares []pools.Share
		select {
		case shares = <-w.Turn:
		case <-repeated:
			return nil, errRepeat
		case <-better:
			return nil, errBetterPool
		case <-g.Draining:
			return nil, api.Errorf(api.CodeUnavailable, "this allocator is shutting down; try again")
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(time.Until(r.deadline)):
			// A refusal must come from the pool, and not from a view that lags.
			g.Pools.CatchUp(ctx)
			shares = g.Scheduler.LastChance(ctx, w)
		}
		if shares == nil {
			return nil, g.refuse(ctx, r.key, need)
		}
		mounts, err := g.recheck(ctx, r, need)
		if err != nil {
			return nil, err
		}
		if r.digest == "" {
			// The pool had no slot, and so no default template, when the request came.
			if r, err = g.resolve(ctx, r, g.Scheduler.Summary(need.Pool).Template); err != nil {
				return nil, err
			}
		}
		if r.digest != "" {
			t := g.newAttempt(r, mounts, shares)
			if err := t.hold(ctx); api.CodeOf(err) != api.CodeNoCapacity {
				return t, err
			}
		} else if err := clock.Sleep(ctx, g.Loop.RetryEvery); err != nil {
			return nil, err
		}
		g.Scheduler.Requeue(w)
	}
}

// recheck follows a wait, during which r's lease or volumes may have gone to another, or its pool's job changed.
func (g *Granter) recheck(ctx context.Context, r request, planned pools.Request) (volumes.Mounts, error) {
	if err := g.checkWaiting(ctx, r); err != nil {
		return volumes.Mounts{}, err
	}
	mounts, err := g.Volumes.Find(ctx, r.key.Tenant, r.lease.Volumes, r.count, r.paused != nil)
	switch {
	case err != nil:
	case mounts.Store != planned.VolumeStore:
		err = retryable{errors.New("a volume was first written to during the wait")}
	case r.build:
		err = g.Scheduler.CheckNoSecrets(planned.Pool)
	}
	return mounts, err
}

// refuse returns the error of a request that found no slot, or errRepeat if one with its key did. That one may
// be between its hold and its commit, so slots that are held get a moment to show whose they are.
func (g *Granter) refuse(ctx context.Context, key ledger.Key, need pools.Request) error {
	const looks = 20
	for look := 1; key.Text != ""; look++ {
		hasHolds := g.Scheduler.HasHolds(need.Pool)
		used, err := g.Ledger.Grants.KeysUsed(ctx, []ledger.Key{key})
		if err != nil {
			return err
		}
		if used[0] {
			return errRepeat
		}
		if !hasHolds || look == looks {
			break
		}
		if err := clock.Sleep(ctx, time.Second/looks); err != nil {
			return err
		}
	}
	return g.Scheduler.Refuse(need)
}
