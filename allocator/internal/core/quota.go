package core

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// gate is where one tenant's requests wait for its quota on leases, in the order of their arrival, before
// they wait for slots. It only spares the nodes holds that could not be committed: between allocators, the
// booking decides. A tenant with no such quota has no gate.
type gate struct {
	// turn is held by the request at the head of the line, and full is set while that finds no room.
	turn chan struct{}
	full atomic.Bool
	// rested is when the head may count again, so that a large quota does not keep Consul busy. It needs turn.
	rested time.Time

	// mu also keeps this allocator's bookings from contending for the tally.
	mu sync.Mutex
	// passed is the leases of the requests that are past the gate and have no booking yet.
	passed int64
}

func (a *Allocator) gateOf(tenant string) *gate {
	g, _ := a.gates.LoadOrStore(tenant, &gate{turn: make(chan struct{}, 1)})
	return g.(*gate)
}

// leaseLimit returns the limit that o is booked under, or nil if it needs no booking.
func (a *Allocator) leaseLimit(ctx context.Context, o *order) (*int64, error) {
	if o.build { // --builds bounds these
		return nil, nil
	}
	quota, err := a.tenants.Quota(ctx, o.key.Tenant)
	if quota.Leases != nil && o.paused != nil && keepsSeat(o.paused.Lease) {
		return new(int64(math.MaxInt64)), err
	}
	return quota.Leases, err
}

func noSeats(o *order, limit int64) error {
	if int64(o.count) > limit {
		refusal := api.Errorf(api.CodeQuota, "tenant %q may hold %d leases at once, and this request alone is for %d; ask for fewer, or have the operator raise the quota",
			o.key.Tenant, limit, o.count)
		refusal.Retryable = false // No release makes room for it.
		return refusal
	}
	return api.Errorf(api.CodeQuota, "tenant %q may hold %d leases at once, which leaves no room for %d more; release or pause some, raise wait_seconds, or have the operator raise the quota",
		o.key.Tenant, limit, o.count)
}

// awaitQuota waits, until o's deadline, for its tenant's quota to have room. The caller must call o.leaveGate.
func (a *Allocator) awaitQuota(ctx context.Context, o *order) error {
	if o.gate != nil {
		return nil
	}
	// Nobody could be refused when the snapshots of such a lease are taken.
	if o.paused == nil && (o.request.Checkpoint || o.request.OnExpiry == api.OnExpiryPause) {
		if err := a.templates.CheckStorage(ctx, o.key.Tenant); err != nil {
			return err
		}
	}
	limit, err := a.leaseLimit(ctx, o)
	if err != nil || limit == nil || *limit == math.MaxInt64 {
		return err
	}
	if err = noSeats(o, *limit); int64(o.count) <= *limit {
		err = a.queueAt(ctx, a.gateOf(o.key.Tenant), o, err)
	}
	if api.CodeOf(err) == api.CodeQuota && o.key.Text != "" {
		// It may be its own twin, at another allocator, that has the seats.
		if used, _ := a.ledger.Grants.KeysUsed(ctx, []ledger.Key{o.key}); len(used) == 1 && used[0] {
			return errRepeat
		}
	}
	return err
}

func (a *Allocator) queueAt(ctx context.Context, g *gate, o *order, refusal error) error {
	const lookEvery = 10 * time.Millisecond
	for {
		select {
		case g.turn <- struct{}{}:
			defer func() { g.full.Store(false); <-g.turn }()
			return a.headOf(ctx, g, o)
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(max(time.Until(o.deadline), lookEvery)):
			// A line that moves is no reason to refuse even a request that does not wait.
			if g.full.Load() {
				return refusal
			}
		}
	}
}

func (a *Allocator) headOf(ctx context.Context, g *gate, o *order) error {
	for first := true; ; first = false {
		// The operator may change the quota during the wait.
		limit, err := a.leaseLimit(ctx, o)
		if err != nil || limit == nil {
			return err
		}
		began := time.Now()
		// At first the tally alone may show room.
		if !first {
			if err := a.recountAt(ctx, g, o.key.Tenant); err != nil {
				return err
			}
		}
		if err := a.pass(ctx, g, o, *limit); err != nil || o.gate != nil {
			return err
		}
		if first {
			continue
		}
		if g.full.Store(true); began.After(o.deadline) {
			return noSeats(o, *limit)
		}
		select {
		case <-time.After(min(a.config.RetryEvery, time.Until(o.deadline))):
		case <-a.draining:
			return api.Errorf(api.CodeUnavailable, "this allocator is shutting down; try again")
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// recountAt needs g.turn.
func (a *Allocator) recountAt(ctx context.Context, g *gate, tenant string) error {
	const longestRest = 2 * time.Second
	if err := clock.Sleep(ctx, time.Until(g.rested)); err != nil {
		return err
	}
	began := time.Now()
	err := a.recount(ctx, tenant)
	g.rested = time.Now().Add(min(3*time.Since(began), longestRest))
	return err
}

// pass sets o.gate if there is room.
func (a *Allocator) pass(ctx context.Context, g *gate, o *order, limit int64) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	taken, err := a.ledger.Quotas.Used(ctx, o.key.Tenant)
	if err == nil && taken+g.passed+int64(o.count) <= limit {
		o.gate, g.passed = g, g.passed+int64(o.count)
	}
	return err
}

func (o *order) leaveGate() {
	if g := o.gate; g != nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		o.leaveGateLocked()
	}
}

func (o *order) leaveGateLocked() {
	if o.gate != nil {
		o.gate.passed -= int64(o.count)
		o.gate = nil
	}
}

// commitInQuota is commit, after a booking if the tenant has a quota.
func (t *attempt) commitInQuota(ctx context.Context) error {
	limit, err := t.leaseLimit(ctx, t.order)
	if err == nil && limit != nil {
		err = t.book(ctx, *limit)
	}
	if err != nil {
		t.drop(ctx, t.parts)
		return mishap{err}
	}
	if err = t.commit(ctx); err != nil && limit != nil {
		_ = t.recount(ctx, t.grant.Tenant, t.grant.ID) // Failing that, a later count frees the seats.
	}
	return err
}

func (t *attempt) book(ctx context.Context, limit int64) error {
	booking := ledger.Booking{Tenant: t.grant.Tenant, Grant: t.grant.ID, Group: t.grant.Group, Epoch: t.grant.Leases[0].Epoch, At: time.Now().UTC()}
	for _, record := range t.grant.Leases {
		booking.Leases = append(booking.Leases, record.Lease.ID)
	}
	g := t.gateOf(booking.Tenant)
	g.mu.Lock()
	defer g.mu.Unlock()
	t.order.leaveGateLocked()
	err := t.ledger.Quotas.Book(ctx, booking, limit)
	if errors.Is(err, ledger.ErrOverQuota) {
		return noSeats(t.order, limit)
	}
	return err
}
