package ledger

import (
	"context"
	"errors"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/paddock-rl/paddock/api"
)

// ErrNotMoving says that the lease has been placed, paused or ended since it was found moving.
var ErrNotMoving = errors.New("the lease has changed meanwhile; repeat the call")

// Moving says whether the lease lost its slot to Nomad, and waits for a call to place it again.
func (r Lease) Moving() bool {
	return r.Paused() && (r.Lease.Moving() || r.Lease.State == api.StateFailed)
}

func (l *Leases) changeMoving(ctx context.Context, id string, change func(*Lease)) error {
	return update(ctx, l.kv, keyOf(liveDir, id), func(old stored[Lease]) (*consul.KVTxnOp, error) {
		if !old.exists() || !old.value.Moving() {
			return nil, ErrNotMoving
		}
		change(&old.value)
		return put(old.key, old.index, old.value), nil
	})
}

// Prolong gives a lease a whole TTL that begins after wait. It does nothing unless the lease is moving.
func (l *Leases) Prolong(ctx context.Context, id string, wait time.Duration) error {
	err := l.changeMoving(ctx, id, func(r *Lease) { r.Lease.ExpiresAt = time.Now().Add(wait + r.Saved.TTL).UTC() })
	if errors.Is(err, ErrNotMoving) {
		return nil
	}
	return err
}

// RenewMoving is a renewal of a moving lease, or returns ErrNotMoving.
func (l *Leases) RenewMoving(ctx context.Context, id string, request api.RenewRequest) error {
	return l.changeMoving(ctx, id, func(r *Lease) {
		ttl := api.Duration(request.TTLSeconds, r.Saved.TTL)
		expires := time.Now().Add(ttl).UTC()
		if ttl != r.Saved.TTL || r.Request.FixedTTL {
			r.Amended++
		} else if expires.Before(r.Lease.ExpiresAt) { // a call waits for a slot
			return
		}
		r.Saved.TTL, r.Lease.ExpiresAt = ttl, expires
	})
}

// PauseMoving turns a move into a pause that the holder asked for, or returns ErrNotMoving.
func (l *Leases) PauseMoving(ctx context.Context, id string, request api.PauseRequest) error {
	return l.changeMoving(ctx, id, func(r *Lease) {
		view := &r.Lease
		if !view.Moving() { // a failed lease cannot be paused
			return
		}
		r.Amended++
		if view.Reason, view.Detail, view.ExpiresAt = "", "", (time.Time{}); request.TTLSeconds != nil {
			view.ExpiresAt = time.Now().Add(api.Duration(request.TTLSeconds, 0)).UTC()
		}
	})
}

// EndMoving ends a lease as drained. It does nothing if the lease has been resumed since record was read.
func (l *Leases) EndMoving(ctx context.Context, record Lease, detail string) error {
	return l.end(ctx, record.Epoch, record.Lease.Ending(api.ReasonDrained, detail), true)
}
