package core

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// commitWithin is how long a booking waits for its commit. After that, its allocator is taken for dead.
const commitWithin = 15 * time.Second

// keepsSeat says whether a lease counts against its tenant's quota. One that we paused, and not its
// holder, still does, so that no other lease can keep it from coming back.
func keepsSeat(lease api.Lease) bool {
	return lease.State != api.StateEnded && (lease.State != api.StatePaused || lease.Moving() || lease.RolledBack != nil)
}

// recount frees the seats of a tenant's leases that have ended, paused or moved, and of grants that were
// never committed. Those in failed need no more time for that.
func (a *Allocator) recount(ctx context.Context, tenant string, failed ...string) error {
	bookings, err := a.ledger.Quotas.Bookings(ctx, tenant)
	if err != nil {
		return err
	}
	records, err := a.ledger.Leases.Booked(ctx, bookings)
	if err != nil {
		return err
	}
	found := make(map[string]ledger.Lease, len(records))
	// The nodes know of an end before Consul does.
	for i, lease := range a.current(ctx, records) {
		records[i].Lease = lease
		found[lease.ID] = records[i]
	}
	var decided []ledger.Booking
	for _, b := range bookings {
		if !slices.ContainsFunc(b.Leases, func(id string) bool { return found[id].Epoch < b.Epoch }) {
			decided = append(decided, b)
		} else if time.Since(b.At) > commitWithin || slices.Contains(failed, b.Grant) {
			committed, err := a.ledger.Grants.Settle(ctx, b.Grant, b.Group)
			if err != nil {
				return err
			}
			if !committed { // Otherwise that was just now, and the next count has its leases.
				decided = append(decided, b)
			}
		}
	}
	return a.ledger.Quotas.Free(ctx, tenant, decided, func(b ledger.Booking, id string) bool {
		return found[id].Epoch != b.Epoch || !keepsSeat(found[id].Lease)
	})
}

// seated returns the records of the leases that count against the quota of each of tenants.
func (a *Allocator) seated(ctx context.Context, tenants ...string) (map[string][]ledger.Lease, error) {
	byTenant := map[string][]ledger.Lease{}
	for record, err := range a.ledger.Leases.List(ctx, ledger.Range{Live: true}) {
		if err != nil {
			return nil, err
		}
		if slices.Contains(tenants, record.Tenant) && keepsSeat(record.Lease) && record.Lease.Labels[templates.BuildLabel] == "" {
			byTenant[record.Tenant] = append(byTenant[record.Tenant], record)
		}
	}
	return byTenant, nil
}

// audit books the leases that tenants were granted before they had a quota, and frees the seats that they no longer need.
func (a *Allocator) audit(ctx context.Context, tenants ...string) error {
	if len(tenants) == 0 {
		return nil
	}
	// A booking comes before its commit, so in this order no lease is booked twice.
	byTenant, err := a.seated(ctx, tenants...)
	if err != nil {
		return err
	}
	var failures []error
	for _, tenant := range tenants {
		failures = append(failures, a.bookLate(ctx, tenant, byTenant[tenant]), a.recount(ctx, tenant))
	}
	return errors.Join(failures...)
}

func (a *Allocator) bookLate(ctx context.Context, tenant string, records []ledger.Lease) error {
	bookings, err := a.ledger.Quotas.Bookings(ctx, tenant)
	if err != nil {
		return err
	}
	late := map[string]ledger.Booking{}
	for _, record := range records {
		grant := record.Placement()
		late[grant] = ledger.Booking{
			Tenant: tenant, Grant: grant, Group: grant != record.Lease.ID, Epoch: record.Epoch, At: time.Now().UTC(),
			Leases: append(late[grant].Leases, record.Lease.ID),
		}
	}
	for _, b := range bookings {
		delete(late, b.Grant)
	}
	for _, b := range late {
		if err := a.ledger.Quotas.Book(ctx, b, math.MaxInt64); err != nil {
			return err
		}
	}
	return nil
}

// tendQuotas is a duty of the elected allocator.
func (a *Allocator) tendQuotas(ctx context.Context) {
	a.every(ctx, a.config.SweepEvery, "count the leases of tenants with a quota", func() error {
		return a.audit(ctx, slices.DeleteFunc(a.tenants.Names(), func(tenant string) bool {
			quota, _ := a.tenants.Quota(ctx, tenant)
			return quota.Leases == nil
		})...)
	})
}
