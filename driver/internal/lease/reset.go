package lease

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/metrics"
)

// Reset swaps the sandbox for a new one. A repeat of a key changes nothing. If no sandbox can be
// made, the lease keeps the one it has, unless that has a GPU.
func (l *Lease) Reset(ctx context.Context, req api.ResetRequest, key string) (api.Lease, error) {
	began := time.Now()
	ctx, _, done, err := l.caller.exclusive(ctx)
	if err != nil {
		return api.Lease{}, err
	}
	defer done()

	before, old := l.state.read()
	repeated, err := l.keys.repeatsReset(before.ResetKeys, key)
	if err != nil {
		return api.Lease{}, err
	}
	if repeated {
		return before.View, nil
	}
	from, err := l.sourceOf(ctx, req.Snapshot, before.View.Volumes)
	if err != nil {
		return api.Lease{}, err
	}
	if old != nil && api.Writes(before.View.Volumes) { // a volume has one writer, also now
		defer old.Freeze()()
	}
	next, err := l.takeNext(ctx, old, from.origin)
	if err != nil {
		return api.Lease{}, cmp.Or(l.gate.err(), StartError(err))
	}
	view, err := l.state.reset(next, func(s *storedState) {
		s.ResetKeys = l.keys.noteReset(s.ResetKeys, key)
		s.View.Egress.Allow, s.View.Disturbed = from.allow, slices.Clone(from.disturbed)
		s.Parent, s.Episode = from.parent, next.ID
		s.View.Step++
		l.Processes.forgetStarts()
		record := api.Record{Kind: api.KindReset}
		if req.Snapshot != "" {
			record.Snapshot = from.parent
		}
		l.Record(record)
	})
	if err != nil {
		l.host.Spares.Discard(next)
		return api.Lease{}, err
	}
	vacateVolumes(ctx, old)
	l.notify()
	l.Snapshots.wantCheckpoint()
	l.host.Metrics.Reset.Since(l.Origin.Runtime, began)
	return view, nil
}

// source is what a new sandbox of the lease is made from, and what it brings along.
type source struct {
	origin    instance.Origin
	allow     []string
	parent    string
	disturbed []string
}

// sourceOf returns what a reset to a snapshot, or to "" for the lease's start, makes its sandbox from.
func (l *Lease) sourceOf(ctx context.Context, ref string, volumes []api.VolumeMount) (source, error) {
	if ref == "" {
		return source{origin: l.Origin, allow: l.Allow, parent: l.Parent, disturbed: l.Disturbed}, nil
	}
	if l.Origin.HasGPUs() {
		return source{}, instance.ErrUnsaveable
	}
	found, err := l.host.Snapshots.Find(ctx, l.Tenant, ref)
	if err == nil {
		err = found.Fits(l.Origin.PublicShape(), volumes)
	}
	return source{
		origin: l.Origin.From(found), allow: Intersect(found.Egress.Allow, l.Allow), parent: found.ID, disturbed: found.Disturbed,
	}, err
}

// takeNext returns the sandbox that a reset swaps in. A GPU has one sandbox at a time, so there the old
// one goes first, and the lease fails if no other can be made.
func (l *Lease) takeNext(ctx context.Context, old *instance.Instance, origin instance.Origin) (*instance.Instance, error) {
	if old == nil || !origin.HasGPUs() {
		claim := l.host.Spares.Claim(origin)
		l.host.Metrics.Took(metrics.ForReset, claim.Ready())
		return claim.Wait(ctx, l.Weight)
	}
	l.host.Metrics.Took(metrics.ForReset, false)
	l.Measure()                              // its counters go with it
	_ = old.Kill(context.WithoutCancel(ctx)) // Host.Spares, which will kill it too, reports a failure
	next, err := l.host.Spares.Take(ctx, origin, l.Weight)
	if err != nil {
		detail := "a reset ended the sandbox and made no other: " + err.Error()
		l.state.fail(old, &instance.Failure{Reason: api.ReasonRuntimeCrashed, Detail: detail})
	}
	return next, err
}
