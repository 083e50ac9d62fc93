package lease

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// noticeableStop is well above what a snapshot, or a busy host, stops any program for.
const noticeableStop = time.Second

// errLeaving says that a renewal must wait to learn whether the lease leaves the node.
var errLeaving = errors.New("the lease may be leaving its node")

// state is a lease's phase, its sandbox and its verdict, which change together, and the file that keeps them.
// Every change of phase goes through transitionLocked, and so through the table in package lifecycle.
type state struct {
	*scope
	network *network
	// over says that the lease has ended or left the node, for callers that must not wait for mu.
	over atomic.Bool

	// mu is held across writes of the lease's own small files, so nothing that other leases need may wait for it.
	// The gate is shut only under it.
	mu           sync.Mutex
	stored       storedState
	instance     *instance.Instance // nil unless running
	disturbances disturbances
	// stale says that the last write of the record failed.
	stale bool
	// evicted says that the slot is gone, and only Consul's answer to a pause is outstanding.
	evicted bool
	// cancelExpiry, if set, calls off the pause that the end of the TTL began.
	cancelExpiry context.CancelFunc
}

// read returns a copy of the state, with the view as callers see it, and the sandbox if there is one.
func (s *state) read() (storedState, *instance.Instance) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stored := s.stored
	stored.View = s.viewLocked()
	return stored, s.instance
}

func (s *state) viewLocked() api.Lease {
	view := s.stored.View
	view.Disturbed = append([]string{}, view.Disturbed...)
	if view.Labels == nil {
		view.Labels = map[string]string{}
	}
	view.Standby = s.instance != nil && s.instance.Standby()
	if !s.over.Load() {
		view.ExpiresAt = s.ttl.expiresAt()
	}
	return view
}

// with runs f under the mutex, unless the gate is shut.
func (s *state) with(f func(*storedState, *instance.Instance) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.gate.err(); err != nil {
		return err
	}
	return f(&s.stored, s.instance)
}

// sandbox returns the lease's sandbox, or why it has none.
func (s *state) sandbox() (found *instance.Instance, err error) {
	err = s.with(func(stored *storedState, inst *instance.Instance) error {
		if inst == nil {
			return cmp.Or(stored.View.Err(), errEvicted)
		}
		found = inst
		return nil
	})
	return found, err
}

// amend makes a change that holds even if it cannot be written. It fails only if the gate is shut.
func (s *state) amend(change func(*storedState)) error {
	return s.with(func(stored *storedState, _ *instance.Instance) error {
		change(stored)
		s.saveLocked()
		return nil
	})
}

// commit makes a change only if it can be written, and if change itself returns nil.
func (s *state) commit(change func(*storedState) error) error {
	return s.with(func(stored *storedState, _ *instance.Instance) error {
		next := *stored
		if err := change(&next); err != nil {
			return err
		}
		if err := (record{s.Terms, next}).write(s.dir); err != nil {
			return err
		}
		*stored = next
		return nil
	})
}

// saveLocked lets the lease go on when the disk is full, and leaves the write to inspect. A driver that
// restarts from a stale record finds its sandbox gone or the disk full, and blames the platform.
func (s *state) saveLocked() {
	err := record{s.Terms, s.stored}.write(s.dir)
	if err != nil && !s.stale {
		s.log.Error("the lease's record is out of date", "error", err)
	}
	s.stale = err != nil
}

// change runs f under the mutex, and then tells the node if f reports a transition.
func (s *state) change(f func() bool) {
	s.mu.Lock()
	changed := f()
	s.mu.Unlock()
	if changed {
		s.notify()
	}
}

// transitionLocked applies event, with next as the new sandbox, and reports whether the lease's phase allowed it.
// The record is written before the old sandbox is removed, so that a driver that dies in between cannot lose the cause.
func (s *state) transitionLocked(event lifecycle.Event, reason api.Reason, detail string, next *instance.Instance) bool {
	view, err := lifecycle.Apply(s.stored.View, event, reason, detail)
	if err != nil || s.gate.err() != nil {
		return false
	}
	old, phase := s.instance, lifecycle.Of(view)
	s.stored.View = view
	s.stored.Sandbox, s.stored.Connected = "", false
	s.instance = nil
	s.over.Store(!phase.Placed())
	s.network.detach()
	s.spans.EndProcesses()
	s.recorder.transition(view, old, next)
	if next != nil {
		s.attachLocked(next)
	}
	s.saveLocked()
	if old != nil {
		s.host.Spares.Discard(old)
	}
	if !phase.Placed() {
		s.stop(view.Err(), phase.Unplaced())
	}
	return true
}

// attachLocked makes inst the lease's sandbox, and fails the lease when inst dies.
func (s *state) attachLocked(inst *instance.Instance) {
	s.instance = inst
	s.stored.Sandbox, s.stored.Origin = inst.ID, inst.Origin
	closeEgress := s.network.attach(inst, s.stored.View.Egress.Allow, s.noteConnected, func(code string) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.instance == inst {
			s.disturbLocked(code)
		}
	})
	if inst.Origin.Snapshot != "" {
		inst.ExpectTimeouts()
	}
	if s.StandbyAfter != nil {
		inst.AllowStandby(*s.StandbyAfter)
	}
	s.workers.Go(func() {
		<-inst.Life().Done()
		s.fail(inst, inst.Err())
		closeEgress()
	})
}

// begin gives a new lease its sandbox, and returns for how long a resumed one was away.
// A lease that had failed before it moved is failed again at once.
func (s *state) begin(inst *instance.Instance, reason api.Reason, detail string) (away time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.attachLocked(inst)
	if reason != "" {
		s.transitionLocked(lifecycle.Fail, reason, detail, nil)
	}
	return s.endStopLocked()
}

// adopt takes over an earlier driver's sandbox, or fails the lease because that was lost. It returns for how
// long a pause, which that driver did not finish, has stopped the sandbox.
func (s *state) adopt(inst *instance.Instance, lost error, commandsRun bool) (away time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if lost != nil {
		s.failLocked(&instance.Failure{Reason: api.ReasonRuntimeCrashed, Detail: lost.Error()})
	} else if inst != nil {
		inst.ExpectTimeouts()
		s.attachLocked(inst)
		s.observeLocked(sandbox.Usage{}) // the node's disk now; the counters when the sandbox is next observed
	}
	away = s.endStopLocked()
	// A command with a network may have waited in vain for a lookup, even if it had no connection.
	if inst != nil && (s.stored.Connected || commandsRun && len(s.stored.View.Egress.Allow) > 0) {
		s.disturbLocked(api.DisturbedConnectionCut)
	}
	return away
}

// confirm records that Consul holds the grant, and reports whether it was unconfirmed before. See ttl.start for left.
func (s *state) confirm(left time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stored.Confirmed {
		return false
	}
	s.recorder.begin(s.stored, s.instance, s.Epoch == 1 && !s.Build)
	s.stored.Confirmed, s.stored.Opening = true, nil
	s.ttl.start(left)
	s.saveLocked()
	s.gate.open()
	return true
}

// fail moves the lease to failed, if inst is still its sandbox and cause is an *instance.Failure.
func (s *state) fail(inst *instance.Instance, cause error) {
	failure, died := errors.AsType[*instance.Failure](cause)
	s.change(func() bool {
		if !died || s.instance != inst || s.gate.err() != nil {
			return false
		}
		return s.failLocked(failure)
	})
}

// failLocked first marks all that the platform did to the sandbox, since the fault depends on it.
func (s *state) failLocked(failure *instance.Failure) bool {
	if failure.Disturbed != "" {
		s.disturbLocked(failure.Disturbed)
	}
	if s.instance != nil {
		s.observeLocked(s.instance.Usage())
	}
	s.host.Metrics.Failed(failure.Reason)
	s.gate.sandboxDied()
	return s.transitionLocked(lifecycle.Fail, failure.Reason, failure.Detail, nil)
}

// reset swaps in next, together with the changes that prepare makes. The caller tells the node.
func (s *state) reset(next *instance.Instance, prepare func(*storedState)) (view api.Lease, err error) {
	err = s.with(func(stored *storedState, _ *instance.Instance) error {
		prepare(stored)
		s.disturbances = disturbances{loadedAt: s.disturbances.loadedAt}
		s.transitionLocked(lifecycle.Reset, "", "", next) // a lease whose gate is not shut can always be reset
		view = s.viewLocked()
		return nil
	})
	return view, err
}

// end ends the lease, and returns the sandbox that it had. The caller tells the node. A lease whose pause
// Consul may have recorded is left to find that out, since its record there would outlive an end here.
func (s *state) end(reason api.Reason, detail string) (old *instance.Instance, ended bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stored.Pausing != nil {
		return nil, false
	}
	old = s.instance
	return old, s.transitionLocked(lifecycle.End, reason, detail, nil)
}

// evict is end for a lease whose slot is gone. If it must first learn the fate of a pause, only its sandbox goes.
func (s *state) evict(detail string) (ended bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stored.Pausing == nil {
		return s.transitionLocked(lifecycle.End, api.ReasonDrained, detail, nil)
	}
	s.evicted = true
	if old := s.instance; old != nil && s.gate.err() == nil {
		s.instance = nil
		s.network.detach()
		s.recorder.account.Load().End(readingOf(old))
		s.host.Spares.Discard(old)
	}
	return false
}

// settlePause acts on Consul's answer to the stored pause, and returns why the lease has not left, or nil.
func (s *state) settlePause(answer error) (err error) {
	s.change(func() bool {
		err = s.gate.err()
		if err != nil {
			return false
		}
		p := s.stored.Pausing
		s.stored.Pausing, err = nil, answer
		switch {
		case answer == nil:
			// Consul's record is now the authority. The node's copy only says whether it has moved or is paused.
			event, view := lifecycle.Pause, &s.stored.View
			if p.Saved.Left > 0 {
				event = lifecycle.Move
			}
			view.Step, view.Disturbed, view.ExpiresAt = p.View.Step, p.View.Disturbed, p.View.ExpiresAt
			return s.transitionLocked(event, "", "", nil)
		case s.evicted:
			detail := "Nomad stopped its slot, and its pause was not recorded: " + answer.Error()
			return s.transitionLocked(lifecycle.End, api.ReasonDrained, detail, nil)
		default:
			s.ttl.renew(s.stored.TTL)
			s.saveLocked()
			return false
		}
	})
	return err
}

// endStop is for a pause that has failed, after which the sandbox runs again.
func (s *state) endStop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.gate.err() == nil {
		s.endStopLocked()
	}
}

// endStopLocked returns for how long a pause has stopped the sandbox. If a move stopped the guest at its work, the
// episode is marked: the guest's own timers ran on meanwhile, and nothing gives their time back.
func (s *state) endStopLocked() time.Duration {
	if s.stored.StillSince.IsZero() {
		return 0
	}
	stopped := max(0, time.Since(s.stored.StillSince))
	if s.stored.StoppedAtWork && stopped >= noticeableStop {
		s.disturbLocked(api.DisturbedClockJumped)
	}
	s.stored.StillSince, s.stored.StoppedAtWork = time.Time{}, false
	s.saveLocked()
	return stopped
}

// renew starts the TTL again, and calls off a pause that its end began. It returns errLeaving if Consul may have
// recorded a pause, or if a move has closed the gate.
func (s *state) renew(req api.RenewRequest) (view api.Lease, err error) {
	err = s.with(func(stored *storedState, _ *instance.Instance) error {
		if stored.Pausing != nil {
			return errLeaving
		}
		if s.cancelExpiry != nil {
			s.cancelExpiry()
		}
		length := api.Duration(req.TTLSeconds, stored.TTL)
		renewed := s.ttl.renew(length)
		if !renewed {
			return errLeaving
		}
		if length != stored.TTL {
			stored.TTL = length
			s.saveLocked()
		}
		view = s.viewLocked()
		return nil
	})
	return view, err
}

// expire ends a lease whose TTL has run out, or runs pause if the lease asked for that.
func (s *state) expire(pause func(context.Context) error) {
	s.change(func() bool {
		switch {
		case !s.ttl.due() || s.stored.Pausing != nil || s.cancelExpiry != nil:
			return false
		case s.PauseAtExpiry && s.instance != nil:
			ctx, cancel := context.WithCancel(s.life)
			s.cancelExpiry = cancel
			s.workers.Go(func() { s.pauseAtExpiry(ctx, pause) })
			return false
		default:
			return s.transitionLocked(lifecycle.End, api.ReasonExpired, "no call came for "+s.stored.TTL.String(), nil)
		}
	})
}

// pauseAtExpiry starts the TTL again if the pause fails.
func (s *state) pauseAtExpiry(ctx context.Context, pause func(context.Context) error) {
	err := pause(ctx)
	s.mu.Lock()
	if err != nil && ctx.Err() == nil {
		s.log.Error("the lease could not be paused at its TTL", "error", err)
		s.ttl.renew(s.stored.TTL)
	}
	s.cancelExpiry()
	s.cancelExpiry = nil
	s.mu.Unlock()
	s.expire(pause) // a short TTL may have run out again meanwhile
}

// detach lets go of the lease, and returns its sandbox if it has one.
func (s *state) detach() *instance.Instance {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.spans.EndProcesses()
	s.stop(errRestarting, s.stored.Pausing != nil)
	return s.instance
}

// step counts a finished command, and returns its number.
func (s *state) step() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stored.View.Step++
	return s.stored.View.Step
}

// noteConnected writes down that the sandbox has connections, so that the next driver can tell that the death of
// this one cut some. Only inspect clears the note.
func (s *state) noteConnected() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.stored.Connected && s.gate.err() == nil {
		s.stored.Connected = true
		s.saveLocked()
	}
}

// inspect is Lease.Inspect.
func (s *state) inspect() {
	s.mu.Lock()
	inst := s.instance
	if inst == nil || s.gate.err() != nil {
		s.mu.Unlock()
		return
	}
	if connected := s.stored.Connected && s.network.connected(); s.stale || connected != s.stored.Connected {
		s.stored.Connected = connected
		s.saveLocked()
	}
	s.mu.Unlock()
	if !inst.Asleep() {
		s.observe(inst)
	}
}

// observe reads the counters of inst, and marks the shortages on the node that have reached it.
func (s *state) observe(inst *instance.Instance) sandbox.Usage {
	usage := inst.Usage()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.instance == inst && s.gate.err() == nil {
		s.observeLocked(usage)
	}
	return usage
}

func (s *state) observeLocked(usage sandbox.Usage) {
	for _, code := range s.disturbances.shortages(usage, s.host.DiskLow()) {
		s.disturbLocked(code)
	}
}

// disturb records a fault of the platform that the guest could have noticed.
func (s *state) disturb(code string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.gate.err() == nil {
		s.disturbLocked(code)
	}
}

func (s *state) disturbLocked(code string) {
	s.disturbances.raise(code)
	if view := &s.stored.View; !slices.Contains(view.Disturbed, code) {
		view.Disturbed = append(view.Disturbed, code)
		s.host.Metrics.Disturbed(code)
		s.saveLocked()
	}
}

// disturbedSince returns the codes that were raised after a moment. The caller observes the sandbox first.
func (s *state) disturbedSince(since time.Time) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.disturbances.since(since, s.stored.View.Disturbed)
}

// disturbances knows when the codes in a lease's disturbed list were raised, so that a command is marked only
// with those that fell into its time.
type disturbances struct {
	// loadedAt is when this driver took the lease on.
	loadedAt time.Time
	raisedAt map[string]time.Time
	// counted has the highest counters of the sandbox that were seen.
	counted sandbox.Usage
}

func (d *disturbances) raise(code string) {
	if d.raisedAt == nil {
		d.raisedAt = map[string]time.Time{}
	}
	d.raisedAt[code] = time.Now()
}

// shortages returns the codes for a node that is short of disk, and for the counters that have risen.
func (d *disturbances) shortages(usage sandbox.Usage, diskLow bool) []string {
	codes := instance.Shortages(d.counted, usage, diskLow)
	d.counted = sandbox.Usage{
		NodeOOMKills:   max(d.counted.NodeOOMKills, usage.NodeOOMKills),
		HostKills:      max(d.counted.HostKills, usage.HostKills),
		NodeDiskErrors: max(d.counted.NodeDiskErrors, usage.NodeDiskErrors),
	}
	return codes
}

// since returns those of codes that were raised after a moment. A code with no time was raised under an earlier
// driver, and so counts against all that began before this one.
func (d *disturbances) since(moment time.Time, codes []string) []string {
	return slices.DeleteFunc(append([]string{}, codes...), func(code string) bool {
		return !cmp.Or(d.raisedAt[code], d.loadedAt).After(moment)
	})
}
