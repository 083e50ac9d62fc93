package ledger

import (
	"cmp"
	"context"
	"errors"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// ErrMoved says that the lease has ended, or has left the placement that the caller knows.
var ErrMoved = errors.New("the lease is no longer placed here")

// Paused says whether the lease is live and has no node.
func (r Lease) Paused() bool { return !r.Ended() && r.NodeID == "" }

// Overdue says whether a paused lease has passed its limit.
func (r Lease) Overdue() bool {
	return r.Paused() && !r.Lease.ExpiresAt.IsZero() && time.Now().After(r.Lease.ExpiresAt)
}

// changePlaced changes the record of a lease that is on a node in that epoch, or returns ErrMoved.
func (l *Leases) changePlaced(ctx context.Context, id string, epoch uint64, change func(*Lease)) error {
	return update(ctx, l.kv, keyOf(liveDir, id), func(old stored[Lease]) (*consul.KVTxnOp, error) {
		if !old.exists() || old.value.Epoch != epoch || old.value.Paused() {
			return nil, ErrMoved
		}
		change(&old.value)
		return put(old.key, old.index, old.value), nil
	})
}

// Pause takes a lease off its node. view is what callers will see. The snapshot must be durable.
// A repeat, like any call for a placement that is over, returns ErrMoved.
func (l *Leases) Pause(ctx context.Context, epoch uint64, view api.Lease, saved nodeapi.Saved) error {
	var err error
	if saved.Failed == nil {
		err = l.snapshots.touch(ctx, saved.Snapshot)
	}
	if errors.Is(err, ErrNotFound) {
		// An earlier attempt may have worked so long ago that the lease has finished with the snapshot.
		return cmp.Or(l.changePlaced(ctx, view.ID, epoch, func(*Lease) {}), err)
	} else if err != nil {
		return err
	}
	if saved.Left > 0 { // nobody could renew it before now
		view.ExpiresAt = time.Now().Add(saved.Left).UTC()
	}
	return l.changePlaced(ctx, view.ID, epoch, func(r *Lease) { r.NodeID, r.Lease, r.Saved, r.Narrowed = "", view, &saved, nil })
}

// Checkpoint says where a lease goes on if its node is lost. The snapshot must be durable.
func (l *Leases) Checkpoint(ctx context.Context, id string, epoch uint64, saved nodeapi.Saved) error {
	if err := l.snapshots.touch(ctx, saved.Snapshot); err != nil {
		return err
	}
	return l.changePlaced(ctx, id, epoch, func(r *Lease) {
		if r.Saved = &saved; r.Narrowed != nil && r.Narrowed.At.Before(saved.At) {
			r.Narrowed = nil
		}
	})
}

// Narrow records a lease's egress list ahead of the checkpoint that will have it.
func (l *Leases) Narrow(ctx context.Context, id string, epoch uint64, list nodeapi.Narrowed) error {
	return l.changePlaced(ctx, id, epoch, func(r *Lease) { r.Narrowed = &list })
}

// Arrived says that a resumed lease runs on its node. Unless it keeps checkpoints, it lets go of the
// snapshot that it came from.
func (l *Leases) Arrived(ctx context.Context, id string, epoch uint64) error {
	return l.changePlaced(ctx, id, epoch, func(r *Lease) {
		if !r.failsOver() {
			r.Saved = nil
		}
	})
}

// failsOver says whether the lease outlives its node. A volume cannot be rolled back with it.
func (r Lease) failsOver() bool { return r.Request.Checkpoint && !api.Writes(r.Request.Volumes) }

// rollBack pauses a lease at its last checkpoint. It gets one TTL in which to be resumed, so that a
// trainer's death still ends it.
func (l *Leases) rollBack(ctx context.Context, record Lease, detail string) error {
	err := l.changePlaced(ctx, record.Lease.ID, record.Epoch, func(r *Lease) {
		view, ttl := &r.Lease, api.Duration(r.Request.TTLSeconds, api.DefaultTTL)
		if view.Step = 0; r.Saved != nil {
			view.Step, ttl = r.Saved.Step, r.Saved.TTL
		}
		view.State, view.Node, view.RolledBack = api.StatePaused, "", &api.Rollback{Step: view.Step}
		view.Reason, view.Fault, view.Detail = api.ReasonNodeLost, api.ReasonNodeLost.Fault(), detail
		if view.ExpiresAt = (time.Time{}); r.Request.OnExpiry != api.OnExpiryPause {
			view.ExpiresAt = time.Now().Add(max(ttl, api.DefaultTTL)).UTC()
		}
		r.NodeID = ""
	})
	if errors.Is(err, ErrMoved) {
		return nil
	}
	return err
}

// EndPaused ends a paused lease. It does nothing if the lease has been resumed since record was read.
// A moving lease that asked to be paused at its TTL is paused instead.
func (l *Leases) EndPaused(ctx context.Context, record Lease, reason api.Reason) error {
	if reason == api.ReasonExpired && record.Lease.Moving() && record.Request.OnExpiry == api.OnExpiryPause {
		if err := l.PauseMoving(ctx, record.Lease.ID, api.PauseRequest{}); !errors.Is(err, ErrNotMoving) {
			return err
		}
		return nil
	}
	final := record.Lease.Ending(reason, "")
	// A rollback that was never acknowledged keeps its cause, which is ours.
	if was := record.Lease; was.RolledBack != nil && reason != api.ReasonReleased {
		final.Reason, final.Fault, final.Detail = was.Reason, was.Fault, was.Detail
	}
	return l.end(ctx, record.Epoch, final, true)
}

// resumeOps commit a grant that places a paused lease again. Its group record has no leases of its own.
func (gs *Grants) resumeOps(ctx context.Context, grant Grant) ([]*consul.KVTxnOp, error) {
	next := grant.Leases[0]
	next.Version = Version
	old, err := get[Lease](ctx, gs.kv, keyOf(liveDir, next.Lease.ID))
	if err != nil {
		return nil, err
	}
	if !old.exists() || !old.value.Paused() || old.value.Epoch+1 != next.Epoch || old.value.Amended != next.Amended {
		return nil, ErrRefused
	}
	outcome := group{Version: Version, Tenant: grant.Tenant, ID: grant.ID, Resumed: next.Lease.ID, DecidedAt: time.Now().UTC()}
	return []*consul.KVTxnOp{put(old.key, old.index, next), put(keyOf(groupsDir, grant.ID), 0, outcome)}, nil
}
