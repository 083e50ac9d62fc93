package lease

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/lifecycle"
)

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
