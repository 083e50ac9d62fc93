package lease

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// pausing is a pause whose snapshot is durable, and that Consul may or may not have recorded.
type pausing struct {
	View  api.Lease     `json:"view"`
	Saved nodeapi.Saved `json:"saved"`
}

// freezeLocked holds back new calls, and the outcomes of those under way, until thaw is called. What the
// sandbox does after its last snapshot must not reach a caller, since the lease will go on without it.
// The caller holds l.swapping.
func (l *Lease) freezeLocked() (thaw func()) {
	frozen := make(chan struct{})
	l.frozen = frozen
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.frozen = nil
		close(frozen)
	}
}

// lockThawed takes l.mu once the lease is not frozen.
func (l *Lease) lockThawed() {
	l.mu.Lock()
	l.awaitThawLocked()
}

// awaitThawLocked lets go of l.mu while it waits.
func (l *Lease) awaitThawLocked() {
	for ; l.frozen != nil && l.goneLocked() == nil; l.mu.Lock() {
		frozen := l.frozen
		l.mu.Unlock()
		select {
		case <-frozen:
		case <-l.life.Done():
		}
	}
}

// overtaken waits out a freeze, and returns an error if that was a pause which left a call's outcome behind.
func (l *Lease) overtaken() error {
	l.lockThawed()
	defer l.mu.Unlock()
	if l.state.View.State == api.StatePaused || l.state.Pausing != nil {
		return l.goneLocked()
	}
	return nil
}

// Pause writes the sandbox to the store and takes the lease off this node. If it fails, the lease
// goes on as it was. Running commands go on after a resume, where their results can be fetched.
func (l *Lease) Pause(ctx context.Context, req api.PauseRequest) (api.Lease, error) {
	// A caller that hangs up will ask again, so the work goes on.
	ctx, done, err := l.beginSwap(context.WithoutCancel(ctx))
	if err == nil {
		defer done()
		err = l.pause(ctx, func(view *api.Lease, _ *nodeapi.Saved) {
			if req.TTLSeconds != nil {
				view.ExpiresAt = time.Now().Add(api.Duration(req.TTLSeconds, 0)).UTC()
			}
		})
	}
	if view := l.View(); view.State == api.StatePaused && !view.Moving() {
		return view, nil
	}
	return api.Lease{}, err
}

// stamp adds to the record of a pause what its cause calls for.
type stamp func(*api.Lease, *nodeapi.Saved)

// pause needs the caller to hold l.swapping.
func (l *Lease) pause(ctx context.Context, stamp stamp) error {
	l.mu.Lock()
	if err := cmp.Or(l.goneLocked(), ctx.Err()); err != nil {
		l.mu.Unlock()
		return err
	}
	thaw := l.freezeLocked()
	l.state.StillSince = time.Now()
	l.saveLocked()
	l.mu.Unlock()
	defer thaw()
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.goneLocked() == nil {
			l.noteStopLocked(time.Since(l.state.StillSince))
			l.state.StillSince = time.Time{}
			l.saveLocked()
		}
	}()

	wake := func() {}
	defer func() { wake() }()
	draft, saved, err := l.save(ctx, func(b *instance.Instance, dir string) error {
		wake = b.Freeze()
		return l.pack(dir)
	})
	if err != nil {
		return err
	}
	defer draft.Close()
	if err := l.secure(ctx, draft); err != nil {
		return err
	}

	view := l.View()
	view.State, view.Node, view.ExpiresAt, view.Standby, view.Disturbed = api.StatePaused, "", time.Time{}, false, draft.Disturbed
	stamp(&view, &saved)
	return l.depart(ctx, pausing{View: view, Saved: saved})
}

// depart notes a pause on the node's disk, and then commits it.
func (l *Lease) depart(ctx context.Context, p pausing) error {
	l.mu.Lock()
	err := cmp.Or(l.goneLocked(), ctx.Err())
	if err == nil {
		l.state.Pausing = &p
		if err = l.write(); err != nil {
			l.state.Pausing = nil
		}
	}
	l.mu.Unlock()
	if err != nil {
		return err
	}
	return l.commitPause(p)
}

func (l *Lease) savedLocked() nodeapi.Saved {
	return nodeapi.Saved{Began: l.Allow, TTL: l.state.TTL, Step: l.state.View.Step, At: time.Now().UTC()}
}

// save takes a snapshot that the lease can go on from on another node, where its connections are cut.
func (l *Lease) save(ctx context.Context, extra func(*instance.Instance, string) error) (*snapshots.Draft, nodeapi.Saved, error) {
	l.mu.Lock()
	saved := l.savedLocked()
	l.mu.Unlock()
	draft, err := l.capture(ctx, extra)
	if err != nil {
		return nil, saved, err
	}
	saved.Snapshot = draft.ID
	return draft, saved, nil
}

// secure makes all durable that the lease needs on another node: draft, and what it resets to.
func (l *Lease) secure(ctx context.Context, draft *snapshots.Draft) error {
	if err := l.secureStart(ctx); err != nil {
		return err
	}
	return draft.Store(ctx)
}

func (l *Lease) secureStart(ctx context.Context) error {
	if l.Origin.Snapshot == "" {
		return nil
	}
	// A start that is already lost must not cost the lease its present state too.
	if err := l.host.Shelf.AwaitDurable(ctx, l.Origin.Snapshot); !errors.Is(err, snapshots.ErrUnusable) {
		return err
	}
	return nil
}

// commitPause learns from Consul whether the lease has left. The lease is frozen meanwhile.
func (l *Lease) commitPause(p pausing) error {
	err := l.host.Shelf.Pause(l.life, l.Epoch, p.View, p.Saved)
	l.mu.Lock()
	if gone := l.goneLocked(); gone != nil {
		l.mu.Unlock()
		return gone
	}
	if l.state.Pausing = nil; err != nil {
		l.restartLocked()
		l.saveLocked()
		ended := l.evicted && l.endLocked(api.ReasonDrained, "Nomad stopped its slot, and its pause was not recorded: "+err.Error())
		l.mu.Unlock()
		if ended {
			l.host.Changed(l)
		}
		return err
	}
	l.leaveLocked(p)
	l.mu.Unlock()
	l.host.Changed(l)
	return nil
}

// finishPauseLocked takes up a pause that an earlier driver died in.
func (l *Lease) finishPauseLocked() {
	p := *l.state.Pausing
	l.swapping <- struct{}{}
	thaw := l.freezeLocked()
	l.workers.Go(func() {
		defer func() { <-l.swapping }()
		defer thaw()
		if err := l.commitPause(p); err != nil {
			l.log.Warn("a pause was given up", "error", err)
		}
	})
}

// pauseAtExpiry is what a lease may ask for in place of its end. A failure starts the TTL again.
// A renewal cancels ctx, which calls the pause off unless Consul may have recorded it.
func (l *Lease) pauseAtExpiry(ctx context.Context) {
	var err error
	select {
	case l.swapping <- struct{}{}:
		err = l.pause(ctx, func(*api.Lease, *nodeapi.Saved) {})
		<-l.swapping
	case <-ctx.Done():
	}
	l.mu.Lock()
	if err != nil && ctx.Err() == nil && l.goneLocked() == nil {
		l.log.Error("the lease could not be paused at its TTL", "error", err)
		l.restartLocked()
	}
	l.expiring()
	l.expiring = nil
	l.mu.Unlock()
	l.expire() // a short TTL may have run out again meanwhile
}
