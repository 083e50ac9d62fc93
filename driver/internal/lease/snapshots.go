package lease

import (
	"cmp"
	"context"
	"errors"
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

// Snapshots saves a lease's sandbox: for its holder, for a fork, as a checkpoint and for a pause.
type Snapshots struct {
	*scope
	state  *state
	caller *caller
	keys   *keyLog
	// connected reports whether the sandbox has connections.
	connected func() bool
	// unsaved asks for a checkpoint. It is nil for a lease that keeps none.
	unsaved chan struct{}
}

// Take saves the sandbox, which goes on. A repeat of a key returns the first snapshot.
func (s *Snapshots) Take(ctx context.Context, req api.SnapshotRequest, key string) (api.Snapshot, error) {
	// A caller that hangs up will ask again, so the work goes on.
	ctx, _, done, err := s.caller.exclusive(context.WithoutCancel(ctx))
	if err != nil {
		return api.Snapshot{}, err
	}
	defer done()
	if earlier, err := s.repeated(ctx, req, key); api.CodeOf(err) != api.CodeNotFound {
		return earlier, err
	}
	if req.Name != "" { // before the sandbox is held up for nothing
		if other, err := s.host.Snapshots.Find(ctx, s.Tenant, req.Name); err == nil {
			return api.Snapshot{}, api.Errorf(api.CodeConflict, "name %q is taken by snapshot %s; delete that first", req.Name, other.ID)
		} else if api.CodeOf(err) != api.CodeNotFound {
			return api.Snapshot{}, err
		}
	}
	draft, err := s.capture(ctx, true, nil)
	if err != nil {
		return api.Snapshot{}, err
	}
	defer draft.Close()
	s.recorder.add(api.Record{Kind: api.KindSnapshot, Snapshot: draft.ID})
	draft.Name, draft.Hidden = req.Name, false
	if req.Name == "" || req.TTLSeconds != nil {
		draft.ExpiresAt = new(time.Now().Add(api.Duration(req.TTLSeconds, api.UnnamedSnapshotTTL)).UTC())
	}
	if key != "" {
		err := s.state.amend(func(stored *storedState) {
			keyed := append(slices.Clone(stored.Snapshots), keyedSnapshot{key, fingerprint(req), draft.ID})
			stored.Snapshots = keyed[max(0, len(keyed)-rememberedSnapshots):]
		})
		if err != nil {
			return api.Snapshot{}, err
		}
	}
	if req.Async {
		err = draft.StoreLater(ctx, 0, 0)
	} else {
		err = draft.Store(ctx)
	}
	if err != nil {
		return api.Snapshot{}, cmp.Or(s.gate.err(), err)
	}
	s.keys.useKey(snapshotKeys, key, fingerprint(req))
	_ = s.state.amend(func(stored *storedState) { stored.Parent = draft.ID }) // the snapshot outlives a lease that has ended
	return draft.Snapshot.Snapshot, nil
}

// repeated returns the snapshot that key has led to, or a conflict if that is gone. It returns not_found for a new key.
func (s *Snapshots) repeated(ctx context.Context, req api.SnapshotRequest, key string) (api.Snapshot, error) {
	stored, _ := s.state.read()
	for _, earlier := range slices.Backward(stored.Snapshots) {
		if earlier.Key != key {
			continue
		}
		if earlier.Request != fingerprint(req) {
			return api.Snapshot{}, api.Errorf(api.CodeConflict, "the Idempotency-Key was already used for another snapshot")
		}
		if found, err := s.host.Snapshots.Find(ctx, s.Tenant, earlier.ID); api.CodeOf(err) != api.CodeNotFound {
			return found.Snapshot, err
		}
		break
	}
	used, err := s.keys.repeatsKey(snapshotKeys, key, fingerprint(req))
	if used {
		err = api.Errorf(api.CodeConflict, "the snapshot was taken, but it or its id is no longer kept; list the lease's snapshots")
	}
	return api.Snapshot{}, cmp.Or[error](err, api.NoSuchSnapshot(key))
}

// Fork takes the snapshot that children of the lease start from. They get no more egress than the
// lease has now, or than it began with.
func (s *Snapshots) Fork(ctx context.Context, req nodeapi.ForkRequest) (nodeapi.Snapshot, error) {
	ctx, _, done, err := s.caller.exclusive(ctx)
	if err != nil {
		return nodeapi.Snapshot{}, err
	}
	defer done()
	draft, err := s.capture(ctx, !req.DropConnections, nil)
	if err != nil {
		return nodeapi.Snapshot{}, err
	}
	defer draft.Close()
	s.recorder.add(api.Record{Kind: api.KindFork, Snapshot: draft.ID})
	draft.Egress.Allow = Intersect(draft.Egress.Allow, s.Allow)
	delay := forkHeadStart
	if req.Remote {
		delay = 0
	}
	return draft.Snapshot, draft.StoreLater(ctx, req.Keep, delay)
}

// capture takes a hidden snapshot, during an exclusive call. extra, if set, adds files to it. No sandbox that
// starts from it has the lease's connections, and with markCut the snapshot says so if there were any.
func (s *Snapshots) capture(ctx context.Context, markCut bool, extra func(*instance.Instance, string) error) (*snapshots.Draft, error) {
	connected := s.connected()
	inst, err := s.state.sandbox()
	if err != nil {
		return nil, err
	}
	s.state.observe(inst) // the copy inherits the verdict
	stored, _ := s.state.read()
	view, began := stored.View, time.Now()
	draft, err := s.host.Snapshots.Take(s.Tenant, nodeapi.Snapshot{
		Snapshot: api.Snapshot{
			ID: api.NewID(), Lease: s.ID, Parent: stored.Parent, Pool: view.Pool, CreatedAt: time.Now().UTC(),
			Template: view.Template, TemplateDigest: inst.Origin.Template, Egress: view.Egress, Volumes: view.Volumes,
			Needs: api.Needs{Shape: inst.Origin.PublicShape(), Build: inst.Origin.Build},
		},
		Hidden: true, Env: s.OwnEnv, Disturbed: view.Disturbed,
	}, func(dir string) error {
		// gVisor must not be interrupted in mid-checkpoint by anything but the sandbox's own end.
		if err := inst.Snapshot(inst.Life(), dir); err != nil || extra == nil {
			return err
		}
		return extra(inst, dir)
	})
	if err != nil {
		return nil, s.caller.explain(inst, err)
	}
	s.host.Metrics.Snapshot.Since(inst.Origin.Runtime, began)
	if err := ctx.Err(); err != nil {
		draft.Close()
		return nil, s.caller.explain(inst, err)
	}
	if markCut && (connected || s.connected()) && !slices.Contains(draft.Disturbed, api.DisturbedConnectionCut) {
		draft.Disturbed = append(draft.Disturbed, api.DisturbedConnectionCut)
	}
	return draft, nil
}

// saved returns what Consul needs, besides a snapshot, for the lease to go on from here on another node.
func (s *Snapshots) saved() nodeapi.Saved {
	stored, _ := s.state.read()
	return nodeapi.Saved{Began: s.Allow, TTL: stored.TTL, Step: stored.View.Step, At: time.Now().UTC()}
}

// makeDurable stores all that the lease needs on another node: what it resets to, and draft unless that is nil.
func (s *Snapshots) makeDurable(ctx context.Context, draft *snapshots.Draft) error {
	if s.Origin.Snapshot != "" {
		// A start that is already lost must not cost the lease its present state too.
		if err := s.host.Snapshots.AwaitDurable(ctx, s.Origin.Snapshot); err != nil && !errors.Is(err, snapshots.ErrUnusable) {
			return err
		}
	}
	if draft == nil {
		return nil
	}
	return draft.Store(ctx)
}

// wantCheckpoint asks for a checkpoint, if the lease keeps them. Requests during one lead to one more.
func (s *Snapshots) wantCheckpoint() {
	select {
	case s.unsaved <- struct{}{}:
	default:
	}
}

// keepCheckpoints saves the sandbox between commands. A checkpoint that fails leaves the one before it.
func (s *Snapshots) keepCheckpoints(commandsRun func() bool) {
	var last string
	for {
		select {
		case <-s.life.Done():
			return
		case <-s.unsaved:
		}
		draft, saved, err := s.takeCheckpoint(commandsRun)
		if draft != nil {
			saved.Snapshot = draft.ID
			if err = s.makeDurable(s.life, draft); err == nil {
				err = s.host.Snapshots.Checkpoint(s.life, s.ID, s.Epoch, saved)
			}
			draft.Close()
			if err == nil {
				s.host.Snapshots.Drop(last)
				last = draft.ID
			}
		}
		if err != nil && s.gate.err() == nil {
			s.log.Error("a checkpoint failed", "error", err)
		}
	}
}

// takeCheckpoint returns no draft while a command runs, so that a checkpoint always lies between two
// steps. That command's end asks again.
func (s *Snapshots) takeCheckpoint(commandsRun func() bool) (*snapshots.Draft, nodeapi.Saved, error) {
	turn, err := s.gate.admit(s.life, exclusiveCall)
	if err != nil {
		return nil, nodeapi.Saved{}, err
	}
	defer turn.leave()
	turn.freeze()
	if _, inst := s.state.read(); inst == nil || commandsRun() {
		return nil, nodeapi.Saved{}, nil
	}
	saved := s.saved()
	draft, err := s.capture(s.life, true, nil)
	return draft, saved, err
}
