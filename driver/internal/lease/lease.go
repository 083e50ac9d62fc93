// Package lease is a lease on its node. It knows nothing of HTTP, and reaches Consul only through package snapshots.
//
// A Lease is made of parts. Each uses only those that stand above it here:
//
//	gate           admits calls, and holds them back for a pause or a move
//	ttl            times out an unused lease
//	recorder       keeps the trajectory and the usage
//	keyLog         remembers idempotency keys
//	history        remembers commands and their results
//	connectionLog  remembers connections
//	network        gives the sandbox its egress
//	state          has the phase, the sandbox and the verdict, and writes lease.json
//	caller         makes calls into the sandbox, and decides whom their errors blame
//	Snapshots      saves the sandbox, for callers, forks and checkpoints
//	Commands       runs commands, with their timeouts
//	Processes      runs background processes
//	Grades         grades the sandbox or a copy of it, and remembers the outcomes
//	pauser, mover  take the lease off the node
//
// Locks are taken in this order:
//
//	a ticket of the gate (an exclusive call, then a MoveQueue's turn, then an update)
//	state.mu
//	history.mu
//	the mutexes of gate, ttl, keyLog, connectionLog, Processes, Grades and MoveQueue, under which no other is taken
//
// Host.Changed is called with no mutex held.
package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/grader"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/meter"
	"github.com/paddock-rl/paddock/driver/internal/metrics"
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/telemetry"
	"github.com/paddock-rl/paddock/internal/trajectory"
)

// Host is what the leases of one node share.
type Host struct {
	// Dir has a directory for each lease.
	Dir       string
	Spares    *spares.Pool
	Snapshots *snapshots.Cache
	Moves     *MoveQueue
	Grader    *grader.Grader
	Logger    hclog.Logger
	// Spool is nil on a node that records no trajectories.
	Spool   *trajectory.Spool
	Meter   *meter.Meter
	Metrics *metrics.Node
	// Network returns the egress of a slot, or nil if the slot has gone.
	Network func(slot string) *egress.Pool
	// DiskLow reports whether the node is so short of disk that a guest's writes may fail.
	DiskLow func() bool
	// Changed is called, with no lock held, after a lease has failed, been reset, been paused or ended.
	Changed func(*Lease)
}

// scope is what the parts of one lease share: who it is, where it reports, and how long it lasts.
type scope struct {
	Terms
	host     *Host
	dir      string
	log      hclog.Logger
	spans    *telemetry.Commands // nil on a node that exports no traces
	recorder recorder
	// notify calls Host.Changed.
	notify func()

	gate gate
	ttl  ttl
	// life is cancelled once the gate is shut. workers are the goroutines that end with it.
	life    context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup
}

// stop ends the lease's life under this driver. The arguments are those of gate.shut.
func (s *scope) stop(refusal error, resultsLost bool) {
	s.gate.shut(refusal, resultsLost)
	s.ttl.stop()
	s.cancel()
}

// Lease is safe for concurrent use. A call's context bounds its wait at the gate.
type Lease struct {
	*scope
	Commands  *Commands
	Processes *Processes
	Snapshots *Snapshots
	Grades    *Grades

	state   *state
	caller  *caller
	keys    *keyLog
	network *network
	pauser  *pauser
	mover   *mover
	// Confirm uses these two. ttlLeft is what a move left of a fixed TTL, and unfreeze, if set, lets the guest run.
	ttlLeft  time.Duration
	unfreeze func()
}

// Confirm records that Consul holds the grant, opens the gate and starts the TTL. It is safe to repeat.
func (l *Lease) Confirm() {
	first := l.state.confirm(l.ttlLeft)
	if first && l.unfreeze != nil {
		l.unfreeze()
	}
}

// Confirmed reports whether Confirm was called, by this driver or an earlier one.
func (l *Lease) Confirmed() bool {
	stored, _ := l.state.read()
	return stored.Confirmed
}

// View returns the lease as callers see it. Looking does not start the TTL again.
func (l *Lease) View() api.Lease {
	stored, _ := l.state.read()
	return stored.View
}

// Instance returns the lease's present sandbox, or nil if it has none.
func (l *Lease) Instance() *instance.Instance {
	_, inst := l.state.read()
	return inst
}

// Over reports whether the lease has ended, or has left this node. It takes no lock.
func (l *Lease) Over() bool { return l.state.over.Load() }

// Inspect brings up to date what nothing reports: that the last connection has closed, and shortages on
// the node that reach the sandbox. A sleeping guest notices none.
func (l *Lease) Inspect() { l.state.inspect() }

// Measure brings the lease's usage up to date. It holds up no call, and wakes no sandbox.
func (l *Lease) Measure() { l.recorder.account.Load().Sample(readingOf(l.Instance())) }

// Record adds to the lease's trajectory, which begins when the lease is confirmed.
func (l *Lease) Record(record api.Record) { l.recorder.add(record) }

// Recorded says whether Record keeps anything.
func (l *Lease) Recorded() bool { return l.recorder.trajectory.Load() != nil }

// Renew starts the TTL again, and changes it if the request says so. A failed lease can be renewed.
// Its answer holds: if the lease may be leaving the node, Renew first waits to learn whether it does.
func (l *Lease) Renew(ctx context.Context, req api.RenewRequest) (api.Lease, error) {
	for {
		view, err := l.state.renew(req)
		if !errors.Is(err, errLeaving) {
			return view, err
		}
		// The gate is frozen or closed, and admits no such call until the lease is known to stay.
		ticket, err := l.gate.admit(ctx, watchCall)
		if err != nil {
			return api.Lease{}, err
		}
		ticket.leave()
	}
}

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

// Pause writes the sandbox to the store and takes the lease off this node. If it fails, the lease
// goes on as it was. Running commands go on after a resume, where their results can be fetched.
func (l *Lease) Pause(ctx context.Context, req api.PauseRequest) (api.Lease, error) {
	// A caller that hangs up will ask again, so the work goes on.
	ctx, turn, done, err := l.caller.exclusive(context.WithoutCancel(ctx))
	if err == nil {
		defer done()
		err = l.pauser.pause(ctx, turn, departure{event: lifecycle.Pause, keepSeconds: req.TTLSeconds})
	}
	if view := l.View(); lifecycle.Of(view) == lifecycle.Paused {
		return view, nil
	}
	return api.Lease{}, err
}

// Move pauses the lease for another slot to take up, or else ends it as drained. It begins no save after
// grace. The channel is closed when the lease is over, or the driver has let go of it.
func (l *Lease) Move(grace time.Duration) <-chan struct{} {
	return l.mover.start(grace, func(err error) { l.Evict(fmt.Sprintf("it could not be saved: %v", err)) })
}

// Evict ends a lease as drained, since its slot can wait no longer. If Consul may have recorded its pause,
// only the sandbox goes, and the lease is left to find out.
func (l *Lease) Evict(why string) {
	ended := l.state.evict("Nomad stopped its slot, and " + why)
	if ended {
		l.notify()
	}
}

// End ends the lease and its sandbox, unless Consul may have recorded its pause. Only the first reason counts.
func (l *Lease) End(reason api.Reason, detail string) {
	_, ended := l.state.end(reason, detail)
	if ended {
		l.notify()
	}
}

// Release is End for the lease's holder. It does not cut in on a pause, whose record would outlive it.
// It takes effect even if the holder hangs up meanwhile, since the slot would otherwise be kept for a whole TTL.
func (l *Lease) Release(ctx context.Context) error {
	ctx = context.WithoutCancel(ctx)
	ticket, err := l.gate.admit(ctx, updateCall)
	if err == nil {
		old, ended := l.state.end(api.ReasonReleased, "")
		ticket.leave()
		if ended {
			vacateVolumes(ctx, old)
			l.notify()
		}
		err = l.gate.err()
	}
	switch phase := lifecycle.Of(l.View()); {
	case phase == lifecycle.Ended:
		return nil
	case phase.Unplaced():
		return api.Errorf(api.CodeUnavailable, "the lease was paused meanwhile; repeat the call")
	default:
		return err
	}
}

// vacateVolumes waits until a discarded sandbox can write to no volume, for the sake of the next writer.
func vacateVolumes(ctx context.Context, old *instance.Instance) {
	if old != nil && old.Origin.Mounted != "" {
		_ = old.Kill(context.WithoutCancel(ctx)) // Host.Spares, which is killing it too, reports a failure
	}
}

// Detach lets go of the lease and leaves its sandbox running, for the next driver to Load.
func (l *Lease) Detach() {
	inst := l.state.detach()
	if inst != nil {
		inst.Detach()
	}
	l.Wait()
}

// Wait returns once a lease that has ended has no command or connection left.
func (l *Lease) Wait() { l.workers.Wait() }

// Remove deletes all that the node keeps of a lease that has ended.
func (l *Lease) Remove() error {
	l.Wait()
	if err := os.RemoveAll(l.dir); err != nil {
		return err
	}
	// Only now can no driver add to them.
	l.recorder.trajectory.Load().Close()
	l.recorder.account.Load().Close()
	return nil
}

// Do runs f as one call into the sandbox, and turns its error into the one that the caller should see.
func (l *Lease) Do(ctx context.Context, f func(*instance.Instance, *guest.Client) error) error {
	return l.caller.do(ctx, plainCall, f)
}

// Dial runs f with a connection to a port in the sandbox, as one call.
func (l *Lease) Dial(ctx context.Context, port uint16, f func(Conn) error) error {
	return l.Do(ctx, func(inst *instance.Instance, agent *guest.Client) error {
		conn, err := agent.Dial(ctx, port)
		if err != nil {
			return err
		}
		defer conn.Close()
		l.network.inbound.Add(1)
		defer l.network.inbound.Add(-1)
		l.state.noteConnected()
		return f(Conn{Conn: conn, Life: inst.Life(), gate: &l.gate})
	})
}

// SetEgress replaces what the sandbox may reach. When it returns, connections that are no longer
// allowed have been cut. No list stands for the pool's.
func (l *Lease) SetEgress(ctx context.Context, asked *api.Egress) (api.Lease, error) {
	ctx, _, done, err := l.caller.exclusive(ctx)
	if err != nil {
		return api.Lease{}, err
	}
	defer done()
	entries, err := Narrow(l.network.pool, asked)
	if err == nil && l.Checkpoint { // the next checkpoint may come too late to keep a rollback from reopening it
		err = l.host.Snapshots.Narrow(ctx, l.ID, l.Epoch, entries)
	}
	if err != nil {
		return api.Lease{}, err
	}
	// Unlike the rest of the record, a stale list would be dangerous: a restart would reopen it.
	err = l.state.commit(func(stored *storedState) error {
		stored.View.Egress.Allow = entries
		return nil
	})
	if err != nil {
		return api.Lease{}, err
	}
	l.Record(api.Record{Kind: api.KindEgress, Egress: &api.Egress{Allow: entries}})
	l.network.setAllow(entries)
	return l.View(), nil
}

// Connections returns the records of the lease's connections, those before a reset included.
func (l *Lease) Connections(ctx context.Context) (api.ConnectionList, error) {
	done, err := l.caller.admit(ctx, l.gate.queue(lookupCall))
	if err != nil {
		return api.ConnectionList{}, err
	}
	defer done()
	return l.network.connections.list()
}

// Watch begins to record the changes in a directory. A repeat of its key returns the first watch.
func (l *Lease) Watch(ctx context.Context, req api.WatchRequest, key string) (api.Watch, error) {
	id := idFor(key, req)
	return api.Watch{ID: id}, l.Do(ctx, func(inst *instance.Instance, agent *guest.Client) error {
		return agent.Watch(ctx, id, inst.File(req.Path, ""), req.Recursive)
	})
}

// WatchEvents is guest.Client.WatchEvents.
func (l *Lease) WatchEvents(ctx context.Context, id string, from int64, wait time.Duration) (list api.FileEventList, err error) {
	err = l.caller.do(ctx, watchCall, func(_ *instance.Instance, agent *guest.Client) (err error) {
		list, err = agent.WatchEvents(ctx, id, from, wait)
		return err
	})
	return list, err
}

// EndWatch ends a watch, if there is one.
func (l *Lease) EndWatch(ctx context.Context, id string) error {
	return l.caller.withWatchdog(ctx, func(ctx context.Context, _ *instance.Instance, agent *guest.Client) error {
		return agent.EndWatch(ctx, id)
	})
}

// Account looks up a user in the sandbox, or the template's if user is empty.
func (l *Lease) Account(ctx context.Context, user string) (account api.Account, err error) {
	err = l.caller.withWatchdog(ctx, func(ctx context.Context, inst *instance.Instance, agent *guest.Client) (err error) {
		defaults := inst.File("", user)
		account, err = agent.Account(ctx, defaults.User)
		account.WorkDir = defaults.Dir
		if inst.Manifest().WorkDir == "" {
			account.WorkDir = account.Home
		}
		return err
	})
	return account, err
}

// Usage returns what the sandbox has used of its shape.
func (l *Lease) Usage(ctx context.Context) (usage api.Usage, err error) {
	err = l.caller.withWatchdog(ctx, func(ctx context.Context, inst *instance.Instance, agent *guest.Client) error {
		told, err := agent.Usage(ctx)
		shape, counted := inst.Origin.Shape, inst.Usage()
		memory, disk := int64(shape.MemoryMB)<<20, int64(shape.DiskMB)<<20
		usage = api.Usage{
			VCPUs: shape.VCPUs, CPUMS: (counted.CPUUser + counted.CPUSystem).Milliseconds(),
			MemoryBytes: min(max(told.Memory, 0), memory), MemoryLimitBytes: memory,
			DiskBytes: min(max(told.Disk, 0), disk), DiskLimitBytes: disk,
		}
		return err
	})
	return usage, err
}
