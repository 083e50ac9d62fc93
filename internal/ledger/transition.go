package ledger

import (
	"cmp"
	"context"
	"errors"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// This file has every change to the record of a live lease but a resume, which is a grant. Package lifecycle
// decides which changes of phase are allowed, and what the lease looks like afterwards.

var (
	// ErrMoved says that the lease has ended, or has left the placement that the caller knows.
	ErrMoved = errors.New("the lease is no longer placed here")
	// ErrNotMoving says that the lease has been placed, paused or ended since it was found moving.
	ErrNotMoving = errors.New("the lease has changed meanwhile; repeat the call")
)

// A precondition returns an error unless a record is still as the caller of a change knew it.
type precondition func(Lease) error

func placedIn(epoch uint64) precondition {
	return func(r Lease) error {
		if r.Epoch != epoch || !r.Phase().Placed() {
			return ErrMoved
		}
		return nil
	}
}

func unplacedIn(epoch uint64) precondition {
	return func(r Lease) error {
		if r.Epoch != epoch || !r.Phase().Unplaced() {
			return ErrMoved
		}
		return nil
	}
}

func inTransit(r Lease) error {
	if !r.Phase().InTransit() {
		return ErrNotMoving
	}
	return nil
}

// ignore returns nil in place of one expected error.
func ignore(expected, err error) error {
	if errors.Is(err, expected) {
		return nil
	}
	return err
}

// change edits the record of a live lease, and tries again until no other writer came between the read and the
// write. If the edit ends the lease, the record moves to the directory of ended leases in the same transaction.
func (l *Leases) change(ctx context.Context, id string, check precondition, edit func(*Lease) error) error {
	for {
		old, err := get[Lease](ctx, l.kv, keyOf(liveDir, id))
		if err != nil {
			return err
		}
		record := old.value
		if !old.exists() {
			record.Lease.State = api.StateEnded // which no precondition accepts
		}
		if err := check(record); err != nil {
			return err
		}
		if err := edit(&record); err != nil {
			return err
		}
		var ops []*consul.KVTxnOp
		ended := record.Phase() == lifecycle.Ended
		if ended {
			record.EndedAt = time.Now().UTC()
			ops = []*consul.KVTxnOp{remove(old), put(keyOf(endedDir, id), 0, record)}
		} else {
			ops = []*consul.KVTxnOp{put(old.key, old.index, record)}
		}
		ok, err := l.kv.write(ctx, ops...)
		if ok && ended {
			l.ended(record.Lease.Reason)
		}
		if ok || err != nil {
			return err
		}
	}
}

// apply takes a record through an event that is decided here and not on a node.
func (r *Lease) apply(event lifecycle.Event, reason api.Reason, detail string) (err error) {
	r.Lease, err = lifecycle.Apply(r.Lease, event, reason, detail)
	return err
}

// accept takes over the view that a node has after an event that it applied itself.
func (r *Lease) accept(event lifecycle.Event, view api.Lease) error {
	if !r.Phase().Allows(event) {
		return lifecycle.ErrTransition
	}
	r.Lease = view
	return nil
}

// End records how a lease ended on its node. It does nothing unless the lease is still placed in that epoch.
func (l *Leases) End(ctx context.Context, epoch uint64, final api.Lease) error {
	final.State = api.StateEnded
	return ignore(ErrMoved, l.change(ctx, final.ID, placedIn(epoch), func(r *Lease) error {
		return r.accept(lifecycle.End, final)
	}))
}

// departures gives the event by which a lease leaves its node, for each phase that the node may report.
var departures = map[lifecycle.Phase]lifecycle.Event{
	lifecycle.Paused:       lifecycle.Pause,
	lifecycle.Moving:       lifecycle.Move,
	lifecycle.MovingFailed: lifecycle.MoveFailed,
}

// Pause takes a lease off its node, for a pause or a move. view is what callers will see. The snapshot must be durable.
// A repeat, like any call for a placement that is over, returns ErrMoved.
func (l *Leases) Pause(ctx context.Context, epoch uint64, view api.Lease, saved nodeapi.Saved) error {
	if saved.Failed == nil {
		err := l.snapshots.touch(ctx, saved.Snapshot)
		if errors.Is(err, ErrNotFound) {
			// An earlier attempt may have worked so long ago that the lease has finished with the snapshot.
			return cmp.Or(l.change(ctx, view.ID, placedIn(epoch), func(*Lease) error { return nil }), err)
		}
		if err != nil {
			return err
		}
	}
	if saved.Left > 0 { // The holder could not renew the lease while it was being saved, so its TTL goes on from now.
		view.ExpiresAt = time.Now().Add(saved.Left).UTC()
	}
	return l.change(ctx, view.ID, placedIn(epoch), func(r *Lease) error {
		err := r.accept(departures[lifecycle.OfRecord(view, false, false)], view)
		r.NodeID = ""
		r.Saved, r.Narrowed = &saved, nil
		return err
	})
}

// Checkpoint says where a lease goes on if its node is lost. The snapshot must be durable.
func (l *Leases) Checkpoint(ctx context.Context, id string, epoch uint64, saved nodeapi.Saved) error {
	if err := l.snapshots.touch(ctx, saved.Snapshot); err != nil {
		return err
	}
	return l.change(ctx, id, placedIn(epoch), func(r *Lease) error {
		r.Saved = &saved
		if r.Narrowed != nil && r.Narrowed.At.Before(saved.At) {
			r.Narrowed = nil
		}
		return nil
	})
}

// Narrow records a lease's egress list ahead of the checkpoint that will have it, so that a rollback cannot widen it.
func (l *Leases) Narrow(ctx context.Context, id string, epoch uint64, list nodeapi.Narrowed) error {
	return l.change(ctx, id, placedIn(epoch), func(r *Lease) error {
		r.Narrowed = &list
		return nil
	})
}

// Arrived says that a resumed lease runs on its node. Unless it keeps checkpoints, it lets go of the
// snapshot that it came from.
func (l *Leases) Arrived(ctx context.Context, id string, epoch uint64) error {
	return l.change(ctx, id, placedIn(epoch), func(r *Lease) error {
		if !r.failsOver() {
			r.Saved = nil
		}
		return nil
	})
}

// failsOver says whether the lease outlives its node. One that writes a volume does not, as a volume cannot be rolled back.
func (r Lease) failsOver() bool { return r.Request.Checkpoint && !api.Writes(r.Request.Volumes) }

// Lose ends a lease as node_lost, on behalf of a node that cannot. One that has a snapshot to go on from is rolled back
// instead. It does nothing if the lease has left that placement since record was read.
func (l *Leases) Lose(ctx context.Context, record Lease, detail string) error {
	return ignore(ErrMoved, l.change(ctx, record.Lease.ID, placedIn(record.Epoch), func(r *Lease) error {
		// A resumed lease keeps Saved until its node has confirmed it.
		if r.failsOver() || r.Saved != nil {
			return r.rollBack(detail)
		}
		return r.apply(lifecycle.End, api.ReasonNodeLost, detail)
	}))
}

// rollBack pauses a lease at its last checkpoint. It gets one TTL in which to be resumed, so that a
// trainer's death still ends it.
func (r *Lease) rollBack(detail string) error {
	step, ttl := 0, api.Duration(r.Request.TTLSeconds, api.DefaultTTL)
	if r.Saved != nil {
		step, ttl = r.Saved.Step, r.Saved.TTL
	}
	r.NodeID = ""
	r.Lease.Step = step
	r.Lease.ExpiresAt = time.Time{}
	if r.Request.OnExpiry != api.OnExpiryPause {
		r.Lease.ExpiresAt = time.Now().Add(max(ttl, api.DefaultTTL)).UTC()
	}
	return r.apply(lifecycle.RollBack, "", detail)
}

// EndPaused ends a lease that has no node. It does nothing if the lease has been resumed since record was read.
// A moving lease that asked to be paused at its TTL is paused instead.
func (l *Leases) EndPaused(ctx context.Context, record Lease, reason api.Reason) error {
	if reason == api.ReasonExpired && record.Phase() == lifecycle.Moving && record.Request.OnExpiry == api.OnExpiryPause {
		return ignore(ErrNotMoving, l.PauseMoving(ctx, record.Lease.ID, api.PauseRequest{}))
	}
	return l.endUnplaced(ctx, record, reason, "")
}

// EndMoving ends a lease as drained. It does nothing if the lease has been resumed since record was read.
func (l *Leases) EndMoving(ctx context.Context, record Lease, detail string) error {
	return l.endUnplaced(ctx, record, api.ReasonDrained, detail)
}

func (l *Leases) endUnplaced(ctx context.Context, record Lease, reason api.Reason, detail string) error {
	return ignore(ErrMoved, l.change(ctx, record.Lease.ID, unplacedIn(record.Epoch), func(r *Lease) error {
		return r.apply(lifecycle.End, reason, detail)
	}))
}

// Prolong gives a lease a whole TTL that begins after wait. It does nothing unless the lease is moving.
func (l *Leases) Prolong(ctx context.Context, id string, wait time.Duration) error {
	return ignore(ErrNotMoving, l.change(ctx, id, inTransit, func(r *Lease) error {
		r.Lease.ExpiresAt = time.Now().Add(wait + r.Saved.TTL).UTC()
		return nil
	}))
}

// RenewMoving renews a moving lease, or returns ErrNotMoving.
func (l *Leases) RenewMoving(ctx context.Context, id string, request api.RenewRequest) error {
	return l.change(ctx, id, inTransit, func(r *Lease) error {
		ttl := api.Duration(request.TTLSeconds, r.Saved.TTL)
		expires := time.Now().Add(ttl).UTC()
		if ttl != r.Saved.TTL || r.Request.FixedTTL {
			r.Amended++
		} else if expires.Before(r.Lease.ExpiresAt) {
			return nil // Prolong has set a later time, for a call that waits for a slot.
		}
		r.Saved.TTL, r.Lease.ExpiresAt = ttl, expires
		return nil
	})
}

// PauseMoving turns a move into a pause that the holder asked for, or returns ErrNotMoving.
// It leaves a failed lease as it is, since that has no sandbox to keep.
func (l *Leases) PauseMoving(ctx context.Context, id string, request api.PauseRequest) error {
	return ignore(lifecycle.ErrTransition, l.change(ctx, id, inTransit, func(r *Lease) error {
		r.Amended++
		r.Lease.ExpiresAt = time.Time{}
		if request.TTLSeconds != nil {
			r.Lease.ExpiresAt = time.Now().Add(api.Duration(request.TTLSeconds, 0)).UTC()
		}
		return r.apply(lifecycle.Pause, "", "")
	}))
}
