package lease

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/telemetry"
	"github.com/paddock-rl/paddock/internal/usage"
)

// New returns the lease that req asks for, on inst, which it takes over. It takes no call before Confirm.
// terms.Allow is what the pool and the request allow; a snapshot can only narrow that.
func New(ctx context.Context, host *Host, terms Terms, req nodeapi.HoldRequest, nodeName string, inst *instance.Instance) (*Lease, error) {
	pool := host.Network(terms.Slot)
	if pool == nil {
		host.Spares.Discard(inst)
		return nil, api.Errorf(api.CodeNoCapacity, "Nomad stopped the slot")
	}
	// Until the grant is committed, another sandbox may turn out to be this lease's, or these volumes'.
	var unfreeze func()
	if req.Resume != nil || api.Writes(req.Request.Volumes) {
		unfreeze = inst.Freeze()
	}
	r := newRecord(terms, req, nodeName, inst)
	// The pool, or its job, may not be the one that the lease was paused in.
	r.State.View.Egress.Allow = Intersect(r.State.View.Egress.Allow, pool.Ceiling().Strings())
	if host.Spool != nil {
		r.State.Opening = openingOf(req, r.State)
	}
	starts, err := create(ctx, host, &r, req.Resume)
	if err != nil {
		host.Spares.Discard(inst)
		return nil, fmt.Errorf("recording lease %s: %w", terms.ID, err)
	}

	l := assemble(host, r, pool, starts)
	l.unfreeze = unfreeze
	if req.Saved != nil && l.FixedTTL {
		l.ttlLeft = req.Saved.Left
	}
	var failed nodeapi.Failure
	if req.Saved != nil && req.Saved.Failed != nil {
		failed = *req.Saved.Failed
	}
	away := l.state.begin(inst, failed.Reason, failed.Detail)
	l.Commands.rejoin(away)
	return l, nil
}

func newRecord(terms Terms, req nodeapi.HoldRequest, nodeName string, inst *instance.Instance) record {
	asked := req.Request
	terms.Build = req.Build
	terms.OwnEnv, terms.PauseAtExpiry = asked.Env, asked.OnExpiry == api.OnExpiryPause
	terms.Checkpoint, terms.FixedTTL = asked.Checkpoint && !api.Writes(asked.Volumes), asked.FixedTTL
	if asked.StandbyAfterSeconds != nil {
		terms.StandbyAfter = new(api.Duration(asked.StandbyAfterSeconds, 0))
	}
	if start := req.Start; start != nil {
		terms.Allow = Intersect(terms.Allow, start.Egress.Allow)
		terms.Parent, terms.Disturbed = start.Lineage(), start.Disturbed
	}
	s := storedState{
		TTL: api.Duration(asked.TTLSeconds, api.DefaultTTL), Sandbox: inst.ID, Origin: inst.Origin, Episode: inst.ID, Parent: terms.Parent,
		View: api.Lease{
			ID: terms.ID, Pool: asked.Pool, Template: asked.Template, TemplateDigest: req.TemplateDigest, Snapshot: asked.Snapshot,
			Node: nodeName, Labels: asked.Labels, Volumes: asked.Volumes, CreatedAt: req.CreatedAt, State: lifecycle.Running.State(),
			Egress: api.Egress{Allow: terms.Allow}, Disturbed: slices.Clone(terms.Disturbed),
		},
	}
	if saved := req.Saved; saved != nil && (saved.Failed != nil || req.Resume != nil) {
		terms.Allow = Intersect(saved.Began, terms.Allow)
		s.TTL, s.View.Step = saved.TTL, saved.Step
		if saved.Failed != nil {
			s.View.Egress.Allow, s.View.Disturbed = terms.Allow, saved.Failed.Disturbed
		} else {
			s.Parent = req.Resume.Lineage()
			s.View.Egress, s.View.Disturbed = req.Resume.Egress, slices.Clone(req.Resume.Disturbed)
		}
	}
	if req.Narrowed != nil {
		s.View.Egress.Allow = Intersect(s.View.Egress.Allow, req.Narrowed.Allow)
	}
	return record{terms, s}
}

// openingOf returns the first trajectory record of the placement that req asks for.
func openingOf(req nodeapi.HoldRequest, s storedState) *api.Start {
	opening := &api.Start{
		Request: req.Request, TemplateDigest: req.TemplateDigest, Step: s.View.Step,
		Node: s.View.Node, Shape: s.Origin.PublicShape(),
	}
	if req.Start != nil {
		opening.Snapshot, opening.Parent = req.Start.ID, req.Start.Lease
	}
	return opening
}

// create makes a lease's directory, with what the lease remembered when it was paused, and returns its commands.
func create(ctx context.Context, host *Host, r *record, resume *nodeapi.Snapshot) (starts []start, err error) {
	dir := r.Terms.dirIn(host)
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, os.RemoveAll(dir))
		}
	}()
	if resume == nil {
		return nil, r.write(dir)
	}
	local, err := host.Snapshots.Acquire(ctx, resume.ID)
	if err != nil {
		return nil, err
	}
	defer local.Release()
	if err := unpack(&r.State, dir, local.Dir); err != nil {
		return nil, err
	}
	if err := r.write(dir); err != nil {
		return nil, err
	}
	return readStarts(dir, host.Logger)
}

// Load takes over the lease that an earlier driver kept in a directory of host.Dir, with its sandbox and its running
// commands. The error wraps statefile.ErrNewer if a later release wrote it.
func Load(ctx context.Context, host *Host, dir string) (*Lease, error) {
	var r record
	if err := statefile.Read(filepath.Join(host.Dir, dir, recordFile), recordVersion, &r); err != nil {
		return nil, err
	}
	starts, err := readStarts(filepath.Join(host.Dir, dir), host.Logger)
	if err != nil {
		return nil, err
	}
	pool := host.Network(r.Terms.Slot)
	phase := lifecycle.OfRecord(r.State.View, true, false) // a failed lease that a node has is placed there
	if pool == nil || !phase.Placed() {
		starts = nil // nothing will follow these commands
	}
	l := assemble(host, r, pool, starts)
	if r.State.Confirmed {
		l.recorder.openTrajectory()
	}
	if !phase.Placed() {
		l.state.over.Store(true)
		l.stop(r.State.View.Err(), phase.Unplaced())
		return l, nil
	}

	var inst *instance.Instance
	var lost error
	if pool != nil && phase == lifecycle.Running {
		inst, lost = host.Spares.Adopt(ctx, r.State.Sandbox, r.State.Origin, l.Weight)
	}
	if r.State.Confirmed {
		l.recorder.resumeAccount(inst)
	}
	var away time.Duration
	if pool == nil {
		l.state.evict("Nomad stopped its slot while the driver was down")
	} else {
		away = l.state.adopt(inst, lost, l.Commands.history.busy())
	}
	if r.State.Pausing != nil {
		l.pauser.takeUp(*r.State.Pausing)
	}
	l.Commands.rejoin(away)
	if r.State.Confirmed {
		l.ttl.start(0)
		l.gate.open()
	}
	return l, nil
}

// assemble puts the parts of a lease together. pool is nil if its slot has gone.
func assemble(host *Host, r record, pool *egress.Pool, starts []start) *Lease {
	terms, view := r.Terms, r.State.View
	s := &scope{
		Terms: terms, host: host, dir: terms.dirIn(host), log: host.Logger.With("lease", terms.ID),
		spans: telemetry.NewCommands(terms.Tenant, terms.ID),
		ttl:   ttl{fixed: terms.FixedTTL, length: r.State.TTL},
		recorder: recorder{spool: host.Spool, meter: host.Meter, subject: usage.Subject{
			Tenant: terms.Tenant, Pool: view.Pool, Lease: terms.ID, Epoch: terms.Epoch, Labels: view.Labels,
		}},
	}
	s.life, s.cancel = context.WithCancel(context.Background())

	l := &Lease{scope: s, keys: &keyLog{lease: terms.ID, dir: s.dir, log: s.log}}
	history := loadHistory(s.dir, l.keys, s.log, starts)
	r.State.View.Step = max(view.Step, history.lastStep())
	l.network = &network{scope: s, pool: pool, connections: connectionLog{dir: s.dir}}
	l.state = &state{scope: s, network: l.network, stored: r.State, disturbances: disturbances{loadedAt: time.Now()}}
	l.caller = &caller{scope: s, state: l.state}
	l.Snapshots = &Snapshots{scope: s, state: l.state, caller: l.caller, keys: l.keys, connected: l.network.connected}
	l.Commands = &Commands{scope: s, state: l.state, caller: l.caller, history: history, finished: l.Snapshots.wantCheckpoint}
	l.Processes = &Processes{scope: s, state: l.state, caller: l.caller, keys: l.keys, finished: l.Snapshots.wantCheckpoint}
	l.Grades = &Grades{
		scope: s, state: l.state, caller: l.caller, snapshots: l.Snapshots, network: l.network,
		outcomes: gradeLog{dir: s.dir}, running: map[string]*runningGrade{},
	}
	l.pauser = &pauser{scope: s, state: l.state, snapshots: l.Snapshots, keys: l.keys, connections: &l.network.connections}
	l.mover = &mover{scope: s, state: l.state, pauser: l.pauser, commandsRun: history.busy}

	s.notify = func() { host.Changed(l) }
	s.ttl.alarm = func() { l.state.expire(l.pauser.pauseIdle) }
	if terms.Checkpoint {
		l.Snapshots.unsaved = make(chan struct{}, 1)
		// A rollback must not go on from the middle of a grade.
		busy := func() bool { return history.busy() || l.Grades.inPlace() }
		s.workers.Go(func() { l.Snapshots.keepCheckpoints(busy) })
	}
	return l
}
