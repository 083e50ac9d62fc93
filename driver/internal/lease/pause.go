package lease

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// pauser takes a lease off its node, in steps that the next driver can take up:
//
//  1. Freeze the gate, and save the sandbox with what the lease remembers.
//  2. Make the snapshot durable.
//  3. Note the pause on the node's disk. From here on, only Consul's answer decides what becomes of the lease.
//  4. Write the pause to Consul.
type pauser struct {
	*scope
	state       *state
	snapshots   *Snapshots
	keys        *keyLog
	connections *connectionLog
}

// departure says why a lease leaves its node.
type departure struct {
	event lifecycle.Event
	// keepSeconds, if set, is the limit that the holder gave its pause.
	keepSeconds *float64
	// A move sets these. ttlLeft is what is left of the TTL, and atWork says that the guest is stopped at its work.
	ttlLeft time.Duration
	atWork  bool
}

// pause needs turn to be an exclusive call that was admitted, and leaves it frozen. The end of ctx calls the
// pause off, unless Consul may have recorded it.
func (p *pauser) pause(ctx context.Context, turn *ticket, d departure) error {
	if err := ctx.Err(); err != nil {
		return cmp.Or(p.gate.err(), err)
	}
	turn.freeze()
	if err := p.state.amend(func(s *storedState) { s.StillSince, s.StoppedAtWork = time.Now(), d.atWork }); err != nil {
		return err
	}
	defer p.state.endStop()

	unfreeze := func() {}
	defer func() { unfreeze() }()
	saved := p.snapshots.saved()
	draft, err := p.snapshots.capture(ctx, true, func(inst *instance.Instance, dir string) error {
		unfreeze = inst.Freeze()
		if err := p.keys.flush(); err != nil {
			return err
		}
		stored, _ := p.state.read()
		return p.connections.unchangedDuring(func() error { return pack(stored, p.dir, dir) })
	})
	if err != nil {
		return err
	}
	defer draft.Close()
	if err := p.snapshots.makeDurable(ctx, draft); err != nil {
		return err
	}
	stored, _ := p.state.read()
	view := stored.View
	view.Disturbed, view.ExpiresAt = draft.Disturbed, time.Time{}
	if d.keepSeconds != nil {
		view.ExpiresAt = time.Now().Add(api.Duration(d.keepSeconds, 0)).UTC()
	}
	saved.Snapshot = draft.ID
	return p.depart(ctx, d, view, saved)
}

// pauseIdle is what a lease may ask for in place of its end at the TTL.
func (p *pauser) pauseIdle(ctx context.Context) error {
	turn, err := p.gate.admit(ctx, exclusiveCall)
	if err != nil {
		return err
	}
	defer turn.leave()
	return p.pause(ctx, turn, departure{event: lifecycle.Pause})
}

// moveFailed moves a lease that has no sandbox. It stays failed, so that its fault outlives the slot.
func (p *pauser) moveFailed(turn *ticket, ttlLeft time.Duration) error {
	turn.freeze()
	stored, _ := p.state.read()
	view, saved := stored.View, p.snapshots.saved()
	saved.Failed = &nodeapi.Failure{Reason: view.Reason, Detail: view.Detail, Disturbed: view.Disturbed}
	if err := p.snapshots.makeDurable(p.life, nil); err != nil {
		return err
	}
	return p.depart(p.life, departure{event: lifecycle.MoveFailed, ttlLeft: ttlLeft}, view, saved)
}

// depart takes steps 3 and 4. view is the lease before the event.
func (p *pauser) depart(ctx context.Context, d departure, view api.Lease, saved nodeapi.Saved) error {
	pause := pausing{Saved: saved}
	pause.Saved.Left = d.ttlLeft
	// ctx is checked under the state's mutex, where a renewal either cancels it or finds the pause noted.
	err := p.state.commit(func(s *storedState) (err error) {
		pause.View, err = lifecycle.Apply(view, d.event, "", "Nomad stopped its slot; the next call resumes it")
		s.Pausing = &pause
		return cmp.Or(ctx.Err(), err)
	})
	if err != nil {
		return err
	}
	return p.tellConsul(pause)
}

// tellConsul learns whether the lease has left. The gate is frozen meanwhile.
func (p *pauser) tellConsul(pause pausing) error {
	return p.state.settlePause(p.host.Snapshots.Pause(p.life, p.Epoch, pause.View, pause.Saved))
}

// takeUp finishes a pause that an earlier driver died in, before anybody else has the lease.
func (p *pauser) takeUp(pause pausing) {
	turn, err := p.gate.admit(p.life, exclusiveCall)
	if err != nil {
		return
	}
	turn.freeze()
	p.workers.Go(func() {
		defer turn.leave()
		if err := p.tellConsul(pause); err != nil {
			p.log.Warn("a pause was given up", "error", err)
		}
	})
}

const (
	// saveTime and saveRate estimate how long the node needs for all that is leaving it.
	saveTime = 20 * time.Second
	saveRate = 50 << 20 // bytes a second
	// settleTime is the longest that a move waits for the calls inside a closed gate.
	settleTime = 5 * time.Second
	// firstRetry doubles up to lastRetry. Each attempt freezes the sandbox.
	firstRetry = time.Second
	lastRetry  = 16 * time.Second
)

// MoveQueue is what the moves of one node share.
type MoveQueue struct {
	// turns lets a few sandboxes be saved at a time, so that a node that runs out of time has saved some.
	turns chan struct{}

	mu sync.Mutex
	// bytes is the memory of the sandboxes that have yet to leave. changed is closed and replaced when it changes.
	bytes   int64
	changed chan struct{}
}

// NewMoveQueue returns a MoveQueue that suits this machine.
func NewMoveQueue() *MoveQueue {
	return &MoveQueue{turns: make(chan struct{}, max(2, runtime.NumCPU()/4)), changed: make(chan struct{})}
}

func (q *MoveQueue) add(bytes int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.bytes += bytes
	close(q.changed)
	q.changed = make(chan struct{})
}

// reserve returns the part of a grace period that is kept for saving, and a channel that is closed when that may change.
func (q *MoveQueue) reserve(grace time.Duration) (time.Duration, <-chan struct{}) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return min(grace/2, saveTime+time.Duration(q.bytes/saveRate)*time.Second), q.changed
}

// mover moves a lease off a slot that Nomad is stopping. A move is a pause that the holder did not ask for, and
// that its next call undoes. Each attempt drains the gate, lets the calls inside the closed gate finish, and saves
// the sandbox with whatever still runs in it. If that fails, the gate opens and the lease goes on until the next.
type mover struct {
	*scope
	state       *state
	pauser      *pauser
	commandsRun func() bool
}

// start is Lease.Move. It calls giveUp if the lease cannot be saved in time.
func (m *mover) start(grace time.Duration, giveUp func(error)) <-chan struct{} {
	done, deadline := make(chan struct{}), time.Now().Add(grace)
	err := m.state.with(func(_ *storedState, inst *instance.Instance) error {
		var bytes int64
		if inst != nil {
			bytes = inst.Usage().MemoryBytes
		}
		m.host.Moves.add(bytes)
		m.workers.Go(func() {
			defer close(done)
			defer m.host.Moves.add(-bytes)
			if err := m.move(deadline, grace); err != nil {
				giveUp(err)
			}
		})
		return nil
	})
	if err != nil {
		close(done)
	}
	return done
}

func (m *mover) move(deadline time.Time, grace time.Duration) error {
	for delay := firstRetry; ; delay = min(2*delay, lastRetry) {
		err := m.attempt(deadline, grace)
		refusal, refused := errors.AsType[*api.Error](err)
		switch {
		case err == nil || m.gate.err() != nil:
			return nil
		case refused && refusal.Code == api.CodeSandboxFailed: // it now moves as a failed lease
			continue
		case refused && !refusal.Retryable, time.Until(deadline) < delay:
			return err
		}
		m.log.Warn("the lease could not be moved; trying again", "error", err)
		select {
		case <-m.life.Done():
		case <-time.After(delay):
		}
	}
}

func (m *mover) attempt(deadline time.Time, grace time.Duration) error {
	if err := m.closeGate(deadline, grace); err != nil {
		return err
	}
	defer m.gate.open()
	// No renewal gets in from here on, so the TTL must not run out. It runs again before the gate opens.
	ttlLeft, resume := m.ttl.suspend()
	defer resume()

	settle, cancel := context.WithTimeout(m.life, min(settleTime, grace/8))
	defer cancel()
	m.gate.awaitIdle(settle)
	turn, err := m.gate.admit(m.life, exclusiveCall)
	if err != nil {
		return err
	}
	defer turn.leave()
	select {
	case m.host.Moves.turns <- struct{}{}:
		defer func() { <-m.host.Moves.turns }()
	case <-m.life.Done():
		return m.life.Err()
	}

	stored, inst := m.state.read()
	if inst == nil {
		return m.pauser.moveFailed(turn, ttlLeft)
	}
	// A sandbox runs on for a moment after its snapshot, and a volume is not taken back with it.
	if api.Writes(stored.View.Volumes) && hasProcesses(inst) {
		m.state.disturb(api.DisturbedVolumeAhead)
	}
	atWork := inst.WantsCPU(m.Weight) || m.commandsRun()
	return m.pauser.pause(m.life, turn, departure{event: lifecycle.Move, ttlLeft: ttlLeft, atWork: atWork})
}

// closeGate drains the gate, for at most as long as leaves the node the time to save all that is moving.
func (m *mover) closeGate(deadline time.Time, grace time.Duration) error {
	closed, err := m.gate.drain(m.life)
	if err != nil {
		return err
	}
	for {
		reserve, changed := m.host.Moves.reserve(grace)
		select {
		case <-closed:
			return nil
		case <-m.life.Done():
			return m.life.Err()
		case <-time.After(time.Until(deadline) - reserve):
			m.gate.endDrain()
		case <-changed:
		}
	}
}

// hasProcesses says whether processes run in inst. If its agent does not tell, inst has failed, which the snapshot finds.
func hasProcesses(inst *instance.Instance) (busy bool) {
	agent, done, err := inst.Use()
	if err != nil {
		return false
	}
	defer done()
	err = inst.WithWatchdog(func(ctx context.Context) (err error) {
		busy, err = agent.Busy(ctx)
		return err
	})
	return inst.Explain(err) == nil && busy
}
