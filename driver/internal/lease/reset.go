package lease

import (
	"context"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Reset swaps the sandbox for a new one. A repeat of a key changes nothing. If no sandbox can be
// made, the lease keeps the one it has, unless that has a GPU.
func (l *Lease) Reset(ctx context.Context, req api.ResetRequest, key string) (api.Lease, error) {
	began := time.Now()
	ctx, done, err := l.beginSwap(ctx)
	if err != nil {
		return api.Lease{}, err
	}
	defer done()

	repeated, err := l.repeatsReset(key)
	if err != nil {
		return api.Lease{}, err
	}
	if repeated {
		return l.View(), nil
	}
	from, err := l.sourceOf(ctx, req.Snapshot)
	if err != nil {
		return api.Lease{}, err
	}
	if old := l.Box(); old != nil && api.Writes(l.View().Volumes) { // a volume has one writer, also now
		defer old.Freeze()()
	}
	next, err := l.takeNext(ctx, from.origin)

	l.mu.Lock()
	if gone := l.goneLocked(); gone != nil || err != nil {
		if err == nil {
			l.host.Stock.Discard(next)
		}
		l.mu.Unlock()
		if gone != nil {
			return api.Lease{}, gone
		}
		return api.Lease{}, StartError(err)
	}
	l.noteResetLocked(key)
	l.state.View.Egress.Allow, l.state.View.Disturbed, l.counted = from.allow, slices.Clone(from.disturbed), sandbox.Usage{}
	l.state.Parent, l.state.Episode = from.parent, next.ID
	clear(l.disturbedAt)
	clear(l.processBegan)
	l.stepLocked()
	reset := api.Record{Kind: api.KindReset}
	if req.Snapshot != "" {
		reset.Snapshot = from.parent
	}
	l.Record(reset)
	old := l.box
	l.enterLocked(api.StateRunning, "", "", next)
	view := l.viewLocked()
	l.mu.Unlock()
	l.vacateVolumes(old)
	l.host.Changed(l)
	l.wantCheckpoint()
	l.host.Metrics.Reset.Since(l.Origin.Runtime, began)
	return view, nil
}

// beginSwap starts a call that will replace the sandbox, once no other is under way.
func (l *Lease) beginSwap(ctx context.Context) (context.Context, func(), error) {
	end, err := l.begin()
	if err != nil {
		return nil, nil, err
	}
	select {
	case l.swapping <- struct{}{}:
	case <-ctx.Done():
		end()
		return nil, nil, ctx.Err()
	}
	l.mu.Lock()
	err = l.goneLocked() // the one before may have been a pause
	l.mu.Unlock()
	if err != nil {
		<-l.swapping
		end()
		return nil, nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	unhook := context.AfterFunc(l.life, cancel)
	return ctx, func() {
		unhook()
		cancel()
		<-l.swapping
		end()
	}, nil
}

// source is what a new sandbox of the lease is made from, and what it brings along.
type source struct {
	origin    instance.Origin
	allow     []string
	parent    string
	disturbed []string
}

// sourceOf returns what a reset to a snapshot, or to "" for the lease's start, makes its sandbox from.
func (l *Lease) sourceOf(ctx context.Context, ref string) (source, error) {
	if ref == "" {
		return source{origin: l.Origin, allow: l.Allow, parent: l.Parent, disturbed: l.Disturbed}, nil
	}
	if l.Origin.HasGPUs() {
		return source{}, instance.ErrUnsaveable
	}
	found, err := l.host.Shelf.Find(ctx, l.Tenant, ref)
	if err == nil {
		err = found.Fits(l.Origin.PublicShape(), l.View().Volumes)
	}
	return source{
		origin: l.Origin.From(found), allow: Intersect(found.Egress.Allow, l.Allow), parent: found.ID, disturbed: found.Disturbed,
	}, err
}
