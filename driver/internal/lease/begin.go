package lease

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

// New returns the lease that req asks for, on b, which it takes over. Its TTL starts with Confirm.
// terms.Allow is what the pool and the request allow; a snapshot can only narrow that.
func New(ctx context.Context, host *Host, terms Terms, req nodeapi.HoldRequest, nodeName string, b *instance.Instance) (*Lease, error) {
	asked := req.Request
	terms.Build = req.Build
	terms.OwnEnv, terms.PauseAtExpiry = asked.Env, asked.OnExpiry == api.OnExpiryPause
	terms.Checkpoint, terms.FixedTTL = asked.Checkpoint && !api.Writes(asked.Volumes), asked.FixedTTL
	if asked.StandbyAfterSeconds != nil {
		terms.StandbyAfter = new(api.Duration(asked.StandbyAfterSeconds, 0))
	}
	if start := req.Start; start != nil {
		terms.Allow, terms.Parent, terms.Disturbed = Intersect(terms.Allow, start.Egress.Allow), start.Lineage(), start.Disturbed
	}
	s := state{
		TTL: api.Duration(asked.TTLSeconds, api.DefaultTTL), Sandbox: b.ID, Origin: b.Origin, Episode: b.ID, Parent: terms.Parent,
		View: api.Lease{
			ID: terms.ID, Pool: asked.Pool, Template: asked.Template, TemplateDigest: req.TemplateDigest, Snapshot: asked.Snapshot,
			Node: nodeName, Labels: asked.Labels, Volumes: asked.Volumes, CreatedAt: req.CreatedAt, State: api.StateRunning,
			Egress: api.Egress{Allow: terms.Allow}, Disturbed: slices.Clone(terms.Disturbed),
		},
	}
	if saved, from := req.Saved, req.Resume; saved != nil && from != nil {
		terms.Allow = Intersect(saved.Began, terms.Allow)
		s.TTL, s.Parent, s.View.Step = saved.TTL, from.Lineage(), saved.Step
		s.View.Egress, s.View.Disturbed = from.Egress, slices.Clone(from.Disturbed)
	}
	var failed *nodeapi.Failure
	if saved := req.Saved; saved != nil && saved.Failed != nil {
		failed, terms.Allow = saved.Failed, Intersect(saved.Began, terms.Allow)
		s.TTL, s.View.Step, s.View.Egress.Allow, s.View.Disturbed = saved.TTL, saved.Step, terms.Allow, failed.Disturbed
	}
	if req.Narrowed != nil {
		s.View.Egress.Allow = Intersect(s.View.Egress.Allow, req.Narrowed.Allow)
	}

	if host.Spool != nil {
		s.Opening = openingOf(req, s)
	}

	l := newLease(host, terms, s)
	if req.Saved != nil && l.FixedTTL {
		l.carried = req.Saved.Left
	}
	// Until the grant is committed, another sandbox may turn out to be this lease's, or these volumes'.
	if req.Resume != nil || api.Writes(asked.Volumes) {
		l.awaitingGrant = b.Freeze()
	}
	away, err := l.create(ctx, req.Resume)
	var starts []start
	if err == nil && req.Resume != nil {
		starts, err = readStarts(host, l.dir())
		if err != nil {
			err = errors.Join(err, os.RemoveAll(l.dir()))
		}
	}
	if err != nil {
		l.stop()
		host.Stock.Discard(b)
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.handedOver = readingOf(b)
	l.attachLocked(b)
	if failed != nil {
		l.enterLocked(api.StateFailed, failed.Reason, failed.Detail, nil)
	} else if req.Resume != nil {
		l.noteStopLocked(away)
		l.loadExecsLocked(starts, away)
	}
	return l, nil
}

func newLease(host *Host, terms Terms, s state) *Lease {
	l := &Lease{
		Terms: terms, host: host, network: host.Network(terms.Slot), log: host.Logger.With("lease", terms.ID),
		loadedAt: time.Now(), swapping: make(chan struct{}, 1), state: s, disturbedAt: map[string]time.Time{},
		processBegan: map[string]time.Time{},
	}
	l.over.Store(l.overLocked())
	l.keys.dir = l.dir()
	l.spans = telemetry.NewCommands(terms.Tenant, terms.ID)
	l.life, l.stop = context.WithCancel(context.Background())
	if terms.Checkpoint {
		l.unsaved = make(chan struct{}, 1)
		l.workers.Go(l.keepCheckpoints)
	}
	return l
}

// create makes the lease's directory, with the luggage of the snapshot that it is resumed from.
func (l *Lease) create(ctx context.Context, resume *nodeapi.Snapshot) (away time.Duration, err error) {
	if l.network == nil {
		return 0, api.Errorf(api.CodeNoCapacity, "Nomad stopped the slot")
	}
	// The pool, or its job, may not be the one that the lease was paused in.
	l.state.View.Egress.Allow = Intersect(l.state.View.Egress.Allow, l.network.Ceiling().Strings())
	if err := os.Mkdir(l.dir(), 0o700); err != nil {
		return 0, fmt.Errorf("recording lease %s: %w", l.ID, err)
	}
	if resume != nil {
		away, err = l.fetchLuggage(ctx, resume.ID)
	}
	if err == nil {
		err = l.write()
	}
	if err != nil {
		return 0, errors.Join(fmt.Errorf("recording lease %s: %w", l.ID, err), os.RemoveAll(l.dir()))
	}
	return away, nil
}

func (l *Lease) fetchLuggage(ctx context.Context, snapshot string) (away time.Duration, err error) {
	local, err := l.host.Shelf.Acquire(ctx, snapshot)
	if err != nil {
		return 0, err
	}
	defer local.Release()
	return l.unpack(local.Dir)
}
