package ledger

import (
	"context"
	"errors"
	"slices"
	"time"

	consul "github.com/hashicorp/consul/api"
)

// ErrOverQuota says that a booking would pass the limit.
var ErrOverQuota = errors.New("the tenant's quota of leases is used up")

type tally struct {
	Version int    `json:"version"`
	Tenant  string `json:"tenant"`
	Taken   int64  `json:"taken"`
}

// Booking is one grant's use of its tenant's quota.
type Booking struct {
	Version int    `json:"version"`
	Tenant  string `json:"tenant"`
	Grant   string `json:"grant"`
	Group   bool   `json:"group,omitempty"`
	// Leases use the quota only in this Epoch.
	Leases []string  `json:"leases"`
	Epoch  uint64    `json:"epoch"`
	At     time.Time `json:"at"`

	index uint64
}

func tallyKey(tenant string) string    { return keyOf(quotasDir, tenant, "tally") }
func bookingsDir(tenant string) string { return tenantDir(quotasDir, tenant) + "bookings/" }
func (b Booking) key() string          { return keyOf(bookingsDir(b.Tenant), b.Grant) }

// Quotas counts the leases that use a tenant's quota.
//
// For a tenant with a quota, the allocator books each grant before it commits it. A booking is not removed when its
// lease ends: a caller that finds the quota used up frees the bookings that are no longer needed. So nodes, and
// tenants with no quota, pay nothing for this. The tally is the sum of a tenant's bookings, and changes in one
// transaction with any of them.
type Quotas struct{ kv *client }

// Used returns a tenant's tally, which is never below the number of its booked leases that run.
func (q *Quotas) Used(ctx context.Context, tenant string) (int64, error) {
	record, err := get[tally](ctx, q.kv, tallyKey(tenant))
	return record.value.Taken, err
}

// Book adds a booking, or returns ErrOverQuota if the tally would pass limit. It does nothing if the grant has a booking.
func (q *Quotas) Book(ctx context.Context, b Booking, limit int64) error {
	b.Version = Version
	return q.changeTally(ctx, b.Tenant, int64(len(b.Leases)), limit, put(b.key(), 0, b))
}

// changeTally applies ops together with their effect on the tally, unless one of their own conditions fails.
func (q *Quotas) changeTally(ctx context.Context, tenant string, by, limit int64, ops ...*consul.KVTxnOp) error {
	for tried, index := false, uint64(0); ; tried = true {
		old, err := get[tally](ctx, q.kv, tallyKey(tenant))
		// If the tally has not changed since a failed write, it was one of ops that failed.
		if err != nil || tried && old.index == index {
			return err
		}
		taken := old.value.Taken + by
		index = old.index
		if by > 0 && taken > limit {
			return ErrOverQuota
		}
		change := put(old.key, old.index, tally{Version: Version, Tenant: tenant, Taken: taken})
		if ok, err := q.kv.write(ctx, append(slices.Clip(ops), change)...); ok || err != nil {
			return err
		}
	}
}

// Bookings returns a tenant's bookings.
func (q *Quotas) Bookings(ctx context.Context, tenant string) (bookings []Booking, err error) {
	err = scan(ctx, q.kv, bookingsDir(tenant), func(record stored[Booking]) error {
		record.value.index = record.index
		bookings = append(bookings, record.value)
		return nil
	})
	return bookings, err
}

// Free takes from bookings the leases that free selects. It may pass over some if another caller is at the same work.
func (q *Quotas) Free(ctx context.Context, tenant string, bookings []Booking, free func(b Booking, lease string) bool) error {
	var ops []*consul.KVTxnOp
	var freed int64
	for i, b := range bookings {
		kept := slices.DeleteFunc(slices.Clone(b.Leases), func(id string) bool { return free(b, id) })
		freed += int64(len(b.Leases) - len(kept))
		switch {
		case len(kept) == 0:
			// A delete alone succeeds on a key that is gone, and the tally would be lowered twice.
			ops = append(ops, &consul.KVTxnOp{Verb: consul.KVCheckIndex, Key: b.key(), Index: b.index},
				&consul.KVTxnOp{Verb: consul.KVDelete, Key: b.key()})
		case len(kept) < len(b.Leases):
			b.Leases = kept
			ops = append(ops, put(b.key(), b.index, b))
		}
		// Half a transaction leaves room for the tally, and keeps the largest groups within its size.
		if len(ops) >= maxOps/2 || len(ops) > 0 && (i == len(bookings)-1 || len(kept) > maxOps) {
			if err := q.changeTally(ctx, tenant, -freed, 0, ops...); err != nil {
				return err
			}
			ops, freed = nil, 0
		}
	}
	return nil
}
