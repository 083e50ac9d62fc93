// Package quotas holds tenants to their quota on leases.
//
// A grant books its leases in Consul before it commits, and between allocators that booking decides. Before
// that, a request waits at its tenant's gate, which only spares the nodes holds that could not be committed.
// Nothing frees a booking when a lease ends: a recount does, when a request finds no room and in the leader's audit.
package quotas

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/lifecycle"
)

const (
	// commitWithin is how long a booking waits for its commit. After that, its allocator is taken for dead.
	commitWithin = 15 * time.Second
	unlimited    = int64(math.MaxInt64)
)

// Quotas is one allocator's part in enforcing the quotas. It is safe for concurrent use.
type Quotas struct {
	Ledger  *ledger.Ledger
	Tenants *tenants.Directory
	Leases  *leases.Locator
	Loop    loop.Runner
	// Draining is closed when requests should wait at another allocator.
	Draining <-chan struct{}

	// gates has a *gate for each tenant that has had a quota on leases.
	gates sync.Map
}

// gate is where one tenant's requests wait for its quota, in the order of their arrival.
type gate struct {
	// head is held by the request at the head of the line, and full is set while that finds no room.
	head chan struct{}
	full atomic.Bool
	// nextRecount spaces the recounts, so that a large quota does not keep Consul busy. It needs head.
	nextRecount time.Time

	// mu also keeps this allocator's bookings from contending in Consul.
	mu sync.Mutex
	// passed counts the leases of the requests that are past the gate and have no booking yet.
	passed int64
}

func (q *Quotas) gateOf(tenant string) *gate {
	g, _ := q.gates.LoadOrStore(tenant, &gate{head: make(chan struct{}, 1)})
	return g.(*gate)
}

// Claim is one request's use of its tenant's quota. One goroutine takes it through Await and Book, and must call Cancel.
type Claim struct {
	Tenant   string
	Count    int
	Deadline time.Time
	// Exempt is for builds, which --builds bounds.
	Exempt bool
	// Counted is for a lease that kept its use of the quota while it had no slot. It is booked whatever the limit.
	Counted bool

	gate *gate
}

// Passed reports whether the claim is past its tenant's gate and has no booking yet.
func (c *Claim) Passed() bool { return c.gate != nil }

// Cancel gives back the room that Await found, unless Book has used it.
func (c *Claim) Cancel() {
	if g := c.gate; g != nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		c.cancelLocked()
	}
}

func (c *Claim) cancelLocked() {
	if c.gate != nil {
		c.gate.passed -= int64(c.Count)
		c.gate = nil
	}
}

func (c *Claim) refusal(limit int64) error {
	if int64(c.Count) > limit {
		refusal := api.Errorf(api.CodeQuota, "tenant %q may hold %d leases at once, and this request alone is for %d; ask for fewer, or have the operator raise the quota",
			c.Tenant, limit, c.Count)
		refusal.Retryable = false // No release makes room for it.
		return refusal
	}
	return api.Errorf(api.CodeQuota, "tenant %q may hold %d leases at once, which leaves no room for %d more; release or pause some, raise wait_seconds, or have the operator raise the quota",
		c.Tenant, limit, c.Count)
}

// limit returns the limit that c is booked under, or nil if it needs no booking.
func (q *Quotas) limit(ctx context.Context, c *Claim) (*int64, error) {
	if c.Exempt {
		return nil, nil
	}
	quota, err := q.Tenants.Quota(ctx, c.Tenant)
	if quota.Leases != nil && c.Counted {
		return new(unlimited), err
	}
	return quota.Leases, err
}

// Await waits, until c's deadline, for its tenant's quota to have room.
func (q *Quotas) Await(ctx context.Context, c *Claim) error {
	const lookEvery = 10 * time.Millisecond
	limit, err := q.limit(ctx, c)
	if err != nil || limit == nil || *limit == unlimited {
		return err
	}
	if int64(c.Count) > *limit {
		return c.refusal(*limit)
	}
	for g := q.gateOf(c.Tenant); ; {
		select {
		case g.head <- struct{}{}:
			return q.awaitAtHead(ctx, g, c)
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(max(time.Until(c.Deadline), lookEvery)):
			// A line that moves is no reason to refuse even a request that does not wait.
			if g.full.Load() {
				return c.refusal(*limit)
			}
		}
	}
}

// awaitAtHead needs g.head, and gives it back.
func (q *Quotas) awaitAtHead(ctx context.Context, g *gate, c *Claim) error {
	defer func() {
		g.full.Store(false)
		<-g.head
	}()
	for first := true; ; first = false {
		// The operator may change the quota during the wait.
		limit, err := q.limit(ctx, c)
		if err != nil || limit == nil {
			return err
		}
		began := time.Now()
		// At first the bookings as they stand may show room.
		if !first {
			if err := q.pacedRecount(ctx, g, c.Tenant); err != nil {
				return err
			}
		}
		if err := q.pass(ctx, g, c, *limit); err != nil || c.Passed() {
			return err
		}
		if first {
			continue
		}
		g.full.Store(true)
		if began.After(c.Deadline) {
			return c.refusal(*limit)
		}
		select {
		case <-time.After(min(q.Loop.RetryEvery, time.Until(c.Deadline))):
		case <-q.Draining:
			return api.Errorf(api.CodeUnavailable, "this allocator is shutting down; try again")
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// pacedRecount needs g.head.
func (q *Quotas) pacedRecount(ctx context.Context, g *gate, tenant string) error {
	const longestPause = 2 * time.Second
	if err := clock.Sleep(ctx, time.Until(g.nextRecount)); err != nil {
		return err
	}
	began := time.Now()
	err := q.Recount(ctx, tenant)
	g.nextRecount = time.Now().Add(min(3*time.Since(began), longestPause))
	return err
}

// pass lets c through the gate if there is room.
func (q *Quotas) pass(ctx context.Context, g *gate, c *Claim, limit int64) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	used, err := q.Ledger.Quotas.Used(ctx, c.Tenant)
	if err == nil && used+g.passed+int64(c.Count) <= limit {
		c.gate = g
		g.passed += int64(c.Count)
	}
	return err
}

// Book books the leases of a grant that is about to be committed. It returns false if they need no booking.
func (q *Quotas) Book(ctx context.Context, c *Claim, grant ledger.Grant) (booked bool, _ error) {
	limit, err := q.limit(ctx, c)
	if err != nil || limit == nil {
		return false, err
	}
	booking := ledger.Booking{Tenant: c.Tenant, Grant: grant.ID, Group: grant.Group, Epoch: grant.Leases[0].Epoch, At: time.Now().UTC()}
	for _, record := range grant.Leases {
		booking.Leases = append(booking.Leases, record.Lease.ID)
	}
	g := q.gateOf(c.Tenant)
	g.mu.Lock()
	defer g.mu.Unlock()
	c.cancelLocked()
	err = q.Ledger.Quotas.Book(ctx, booking, *limit)
	if errors.Is(err, ledger.ErrOverQuota) {
		err = c.refusal(*limit)
	}
	return err == nil, err
}

// Recount frees the bookings of a tenant's leases that have ended, paused or moved, and of grants that were
// never committed. A grant gets commitWithin to commit, unless it is listed in failed.
func (q *Quotas) Recount(ctx context.Context, tenant string, failed ...string) error {
	bookings, err := q.Ledger.Quotas.Bookings(ctx, tenant)
	if err != nil {
		return err
	}
	records, err := q.Ledger.Leases.Booked(ctx, bookings)
	if err != nil {
		return err
	}
	found := make(map[string]ledger.Lease, len(records))
	// The nodes know of an end before Consul does.
	for i, lease := range q.Leases.Current(ctx, records) {
		records[i].Lease = lease
		found[lease.ID] = records[i]
	}
	var decided []ledger.Booking
	for _, b := range bookings {
		if !slices.ContainsFunc(b.Leases, func(id string) bool { return found[id].Epoch < b.Epoch }) {
			decided = append(decided, b)
		} else if time.Since(b.At) > commitWithin || slices.Contains(failed, b.Grant) {
			committed, err := q.Ledger.Grants.Settle(ctx, b.Grant, b.Group)
			if err != nil {
				return err
			}
			if !committed { // Otherwise that was just now, and the next count has its leases.
				decided = append(decided, b)
			}
		}
	}
	return q.Ledger.Quotas.Free(ctx, tenant, decided, func(b ledger.Booking, id string) bool {
		return found[id].Epoch != b.Epoch || !lifecycle.Of(found[id].Lease).UsesQuota()
	})
}

// counted returns the records of the leases that count against the quota of one of names.
func (q *Quotas) counted(ctx context.Context, names ...string) ([]ledger.Lease, error) {
	return q.Leases.Live(ctx, func(r ledger.Lease) bool {
		return slices.Contains(names, r.Tenant) && r.Phase().UsesQuota() && !r.Build
	})
}

// Used counts the leases that use a tenant's quota, whether it has one or not.
func (q *Quotas) Used(ctx context.Context, tenant string) (used int64, _ error) {
	records, err := q.counted(ctx, tenant)
	for _, lease := range q.Leases.Current(ctx, records) {
		if lifecycle.Of(lease).UsesQuota() {
			used++
		}
	}
	return used, err
}

// Audit books the leases that tenants were granted before they had a quota, and frees the bookings that they no longer need.
func (q *Quotas) Audit(ctx context.Context, names ...string) error {
	if len(names) == 0 {
		return nil
	}
	// A booking comes before its commit, so reading the leases before the bookings books none twice.
	records, err := q.counted(ctx, names...)
	if err != nil {
		return err
	}
	for _, tenant := range names {
		err = errors.Join(err, q.bookLate(ctx, tenant, records), q.Recount(ctx, tenant))
	}
	return err
}

// bookLate books those of records that are the tenant's and have no booking.
func (q *Quotas) bookLate(ctx context.Context, tenant string, records []ledger.Lease) error {
	bookings, err := q.Ledger.Quotas.Bookings(ctx, tenant)
	if err != nil {
		return err
	}
	late := map[string]ledger.Booking{}
	for _, record := range records {
		if grant := record.Placement(); record.Tenant == tenant {
			late[grant] = ledger.Booking{
				Tenant: tenant, Grant: grant, Group: grant != record.Lease.ID, Epoch: record.Epoch, At: time.Now().UTC(),
				Leases: append(late[grant].Leases, record.Lease.ID),
			}
		}
	}
	for _, b := range bookings {
		delete(late, b.Grant)
	}
	for _, b := range late {
		if err := q.Ledger.Quotas.Book(ctx, b, unlimited); err != nil {
			return err
		}
	}
	return nil
}

// AuditEvery audits every tenant that has a quota, until ctx is done. It is a duty of the elected allocator.
func (q *Quotas) AuditEvery(ctx context.Context, period time.Duration) {
	q.Loop.Every(ctx, period, "count the leases of tenants with a quota", func() error {
		return q.Audit(ctx, slices.DeleteFunc(q.Tenants.Names(), func(tenant string) bool {
			quota, _ := q.Tenants.Quota(ctx, tenant)
			return quota.Leases == nil
		})...)
	})
}
