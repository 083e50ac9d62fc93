package lease

import (
	"context"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

const (
	// rememberedSnapshots is how many snapshots a lease can find by their idempotency keys.
	rememberedSnapshots = 64
	// forkHeadStart keeps a fork's upload from taking the cores while its children are restored.
	forkHeadStart = 3 * time.Second
)

// keyedSnapshot is the snapshot that an idempotency key led to.
type keyedSnapshot struct {
	Key     string `json:"key"`
	Request string `json:"request"`
	ID      string `json:"id"`
}

// Snapshot saves the sandbox, which goes on. A repeat of a key returns the first snapshot.
func (l *Lease) Snapshot(ctx context.Context, req api.SnapshotRequest, key string) (api.Snapshot, error) {
	// A caller that hangs up will ask again, so the work goes on.
	ctx, done, err := l.beginSwap(context.WithoutCancel(ctx))
	if err != nil {
		return api.Snapshot{}, err
	}
	defer done()
	if earlier, err := l.repeatedSnapshot(ctx, req, key); api.CodeOf(err) != api.CodeNotFound {
		return earlier, err
	}
	if err := l.refuseOldSnapshot(key, req); err != nil {
		return api.Snapshot{}, err
	}
	if req.Name != "" { // before the sandbox is held up for nothing
		if other, err := l.host.Shelf.Find(ctx, l.Tenant, req.Name); err == nil {
			return api.Snapshot{}, api.Errorf(api.CodeConflict, "name %q is taken by snapshot %s; delete that first", req.Name, other.ID)
		} else if api.CodeOf(err) != api.CodeNotFound {
			return api.Snapshot{}, err
		}
	}
	draft, err := l.capture(ctx, nil)
	if err != nil {
		return api.Snapshot{}, err
	}
	defer draft.Close()
	l.Record(api.Record{Kind: api.KindSnapshot, Snapshot: draft.ID})
	draft.Name, draft.Hidden = req.Name, false
	if req.Name == "" || req.TTLSeconds != nil {
		draft.ExpiresAt = new(time.Now().Add(api.Duration(req.TTLSeconds, api.UnnamedSnapshotTTL)).UTC())
	}
	l.mu.Lock()
	if key != "" {
		keyed := append(slices.Clone(l.state.Snapshots), keyedSnapshot{key, fingerprint(req), draft.ID})
		l.state.Snapshots = keyed[max(0, len(keyed)-rememberedSnapshots):]
		l.saveLocked()
	}
	l.mu.Unlock()

	if req.Async {
		err = draft.StoreLater(ctx, 0, 0)
	} else {
		err = draft.Store(ctx)
	}
	if err == nil {
		l.useKey(snapshotKeys, key, fingerprint(req))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if gone := l.goneLocked(); gone != nil && err != nil {
		return api.Snapshot{}, gone
	} else if gone == nil && err == nil {
		l.state.Parent = draft.ID
		l.saveLocked()
	}
	return draft.Snapshot.Snapshot, err
}

// repeatedSnapshot returns not_found unless key has led to a snapshot.
func (l *Lease) repeatedSnapshot(ctx context.Context, req api.SnapshotRequest, key string) (api.Snapshot, error) {
	l.mu.Lock()
	keyed := l.state.Snapshots
	l.mu.Unlock()
	for _, earlier := range slices.Backward(keyed) {
		if earlier.Key != key {
			continue
		}
		if earlier.Request != fingerprint(req) {
			return api.Snapshot{}, api.Errorf(api.CodeConflict, "the Idempotency-Key was already used for another snapshot")
		}
		found, err := l.host.Shelf.Find(ctx, l.Tenant, earlier.ID)
		return found.Snapshot, err
	}
	return api.Snapshot{}, api.NoSuchSnapshot(key)
}

// Fork takes the snapshot that children of the lease start from. They get no more egress than the
// lease has now, or than it began with.
func (l *Lease) Fork(ctx context.Context, req nodeapi.ForkRequest) (nodeapi.Snapshot, error) {
	ctx, done, err := l.beginSwap(ctx)
	if err != nil {
		return nodeapi.Snapshot{}, err
	}
	defer done()
	capture := l.capture
	if req.DropConnections {
		capture = l.captureUnmarked
	}
	draft, err := capture(ctx, nil)
	if err != nil {
		return nodeapi.Snapshot{}, err
	}
	defer draft.Close()
	l.Record(api.Record{Kind: api.KindFork, Snapshot: draft.ID})
	draft.Egress.Allow = Intersect(draft.Egress.Allow, l.Allow)
	delay := forkHeadStart
	if req.Remote {
		delay = 0
	}
	return draft.Snapshot, draft.StoreLater(ctx, req.Keep, delay)
}

// capture takes a hidden snapshot. extra, if set, adds files to it. The caller holds l.swapping.
// No sandbox that starts from it has the lease's connections, and the snapshot says so if there were any.
func (l *Lease) capture(ctx context.Context, extra func(b *instance.Instance, dir string) error) (*snapshots.Draft, error) {
	connected := l.connected()
	draft, err := l.captureUnmarked(ctx, extra)
	if err == nil && (connected || l.connected()) && !slices.Contains(draft.Disturbed, api.DisturbedConnectionCut) {
		draft.Disturbed = append(draft.Disturbed, api.DisturbedConnectionCut)
	}
	return draft, err
}

func (l *Lease) captureUnmarked(ctx context.Context, extra func(b *instance.Instance, dir string) error) (*snapshots.Draft, error) {
	l.mu.Lock()
	l.inspectLocked() // the copy inherits the verdict
	b, view, parent := l.box, l.viewLocked(), l.state.Parent
	l.mu.Unlock()
	if b == nil {
		return nil, view.Err()
	}
	began := time.Now()
	draft, err := l.host.Shelf.Take(l.Tenant, nodeapi.Snapshot{
		Snapshot: api.Snapshot{
			ID: api.NewID(), Lease: l.ID, Parent: parent, Pool: view.Pool, CreatedAt: time.Now().UTC(),
			Template: view.Template, TemplateDigest: b.Origin.Template, Egress: view.Egress, Volumes: view.Volumes,
			Needs: api.Needs{Shape: b.Origin.PublicShape(), Build: b.Origin.Build},
		},
		Hidden: true, Env: l.OwnEnv, Disturbed: view.Disturbed,
	}, func(dir string) error {
		// gVisor must not be interrupted in mid-checkpoint by anything but the sandbox's own end.
		if err := b.Snapshot(b.Life(), dir); err != nil || extra == nil {
			return err
		}
		return extra(b, dir)
	})
	if err == nil {
		l.host.Metrics.Snapshot.Since(b.Origin.Runtime, began)
	}
	if err == nil && ctx.Err() != nil {
		draft.Close()
		err = ctx.Err()
	}
	return draft, l.explain(b, err)
}
