package lease

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// A move is a pause that the lease's holder did not ask for, and that its next call undoes:
//
//	wait    for what was under way when the move began. New calls run, since that may depend on them
//	close   the door, so that new calls wait for the outcome, and let the calls inside finish
//	save    the sandbox, with whatever still runs in it
//
// If the save fails, the door opens and the lease goes on until the next attempt.
const (
	// saveTime and saveRate estimate how long the node needs for all that is leaving it.
	saveTime = 20 * time.Second
	saveRate = 50 << 20 // bytes a second
	// settleTime is the longest that calls inside a closed door are waited for.
	settleTime = 5 * time.Second
	lookEvery  = 50 * time.Millisecond
	// noticeableStop is well above what a snapshot, or a busy host, stops any program for.
	noticeableStop = time.Second
	// firstRetry doubles up to lastRetry. Each attempt holds the sandbox still.
	firstRetry = time.Second
	lastRetry  = 16 * time.Second
)

// ErrInterrupted is the error of a call that a move cut into. Its effect may or may not have moved too.
var ErrInterrupted = api.Errorf(api.CodeUnavailable, "the lease moved to another slot during the call, which may have had its effect")

// Exit is what the moves of one node share.
type Exit struct {
	// turns lets a few sandboxes be saved at a time, so that a node that runs out of time has saved some.
	turns chan struct{}
	// bytes is the memory of the sandboxes that have yet to leave.
	bytes atomic.Int64
}

// NewExit returns an Exit that suits this machine.
func NewExit() *Exit { return &Exit{turns: make(chan struct{}, max(2, runtime.NumCPU()/4))} }

// reserve is the part of a grace period that is kept for saving.
func (e *Exit) reserve(grace time.Duration) time.Duration {
	return min(grace/2, saveTime+time.Duration(e.bytes.Load()/saveRate)*time.Second)
}

// attempt is one try at a move. It is guarded by the lease's mutex.
type attempt struct {
	// early and firstLate tell the calls and commands that are waited for.
	early     []*call
	firstLate int
	// closed says that the door is. The TTL then stands at left, since no renewal gets in.
	closed bool
	left   time.Duration
	over   chan struct{}
}

// Move pauses the lease for another slot to take up, or else ends it as drained. It begins no save after
// grace. The channel is closed when the lease is over, or the driver has let go of it.
func (l *Lease) Move(grace time.Duration) <-chan struct{} {
	done, deadline := make(chan struct{}), time.Now().Add(grace)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.goneLocked() != nil {
		close(done)
		return done
	}
	var bytes int64
	if l.box != nil {
		bytes = l.box.Usage().MemoryBytes
	}
	l.host.Exit.bytes.Add(bytes)
	l.workers.Go(func() {
		defer close(done)
		defer l.host.Exit.bytes.Add(-bytes)
		if err := l.move(deadline, grace); err != nil {
			l.Evict(fmt.Sprintf("it could not be saved: %v", err))
		}
	})
	return done
}

func (l *Lease) move(deadline time.Time, grace time.Duration) error {
	for delay := firstRetry; ; delay = min(2*delay, lastRetry) {
		err := l.tryMove(deadline, grace)
		refusal, refused := errors.AsType[*api.Error](err)
		switch {
		case err == nil || l.life.Err() != nil:
			return nil
		case refused && refusal.Code == api.CodeSandboxFailed: // it now moves as a failed lease
			continue
		case refused && !refusal.Retryable, time.Until(deadline) < delay:
			return err
		}
		l.log.Warn("the lease could not be moved; trying again", "error", err)
		select {
		case <-l.life.Done():
		case <-time.After(delay):
		}
	}
}

func (l *Lease) tryMove(deadline time.Time, grace time.Duration) error {
	exit := l.host.Exit
	l.mu.Lock()
	a := &attempt{early: slices.Clone(l.inside), firstLate: l.execs.next, over: make(chan struct{})}
	l.leaving = a
	l.mu.Unlock()
	defer l.reopen(a)

	l.until(func() bool {
		if l.state.Confirmed && time.Until(deadline) < exit.reserve(grace) {
			l.closeLocked()
		}
		return l.closedLocked()
	})
	settled := time.Now().Add(min(settleTime, grace/8))
	l.until(func() bool {
		return time.Now().After(settled) || !slices.ContainsFunc(l.inside, func(c *call) bool { return c.kind == plain || c.kind == command })
	})
	for _, turn := range []chan struct{}{l.swapping, exit.turns} {
		select {
		case turn <- struct{}{}:
			defer func() { <-turn }()
		case <-l.life.Done():
			return l.life.Err()
		}
	}

	stamp := func(view *api.Lease, saved *nodeapi.Saved) {
		if saved.Left = a.left; saved.Failed == nil {
			view.Reason, view.Fault, view.Detail = api.ReasonDrained, "", "Nomad stopped its slot; the next call resumes it"
		}
	}
	b := l.Box()
	if b == nil {
		return l.pauseFailed(stamp)
	}
	// A sandbox runs on for a moment after its snapshot, and a volume is not taken back with it.
	if api.Writes(l.View().Volumes) && busy(b) {
		l.Disturb(api.DisturbedVolumeAhead)
	}
	atWork := b.WantsCPU(l.Weight)
	l.mu.Lock()
	l.state.StoppedAtWork = atWork || l.execs.running > 0
	l.mu.Unlock()
	return l.pause(l.life, stamp)
}

// noteStopLocked marks a guest that a move stopped at its work for so long. Its own timers ran on meanwhile,
// and nothing gives their time back.
func (l *Lease) noteStopLocked(stopped time.Duration) {
	if l.state.StoppedAtWork && stopped >= noticeableStop {
		l.disturbLocked(api.DisturbedClockJumped)
	}
	l.state.StoppedAtWork = false
}

// busy says whether processes run in b. If its agent does not tell, b has failed, which the snapshot finds.
func busy(b *instance.Instance) (busy bool) {
	agent, done, err := b.Use()
	if err != nil {
		return false
	}
	defer done()
	return b.Explain(b.WithWatchdog(func(ctx context.Context) (err error) {
		busy, err = agent.Busy(ctx)
		return err
	})) == nil && busy
}

// until waits for a condition, which it checks under the lease's mutex, or for the lease to be gone.
// It polls because the conditions read the clock, the egress gate and other leases.
func (l *Lease) until(holds func() bool) {
	tick := time.NewTicker(lookEvery)
	defer tick.Stop()
	for {
		l.mu.Lock()
		done := l.goneLocked() != nil || holds()
		l.mu.Unlock()
		if done {
			return
		}
		select {
		case <-tick.C:
		case <-l.life.Done():
		}
	}
}

// closedLocked says whether a move keeps new calls out. It closes the door if the time has come, so
// that no call slips in behind the last one that was waited for.
func (l *Lease) closedLocked() bool {
	a := l.leaving
	if a != nil && !a.closed && l.state.Confirmed && !l.awaitedLocked(a) {
		l.closeLocked()
	}
	return a != nil && a.closed
}

func (l *Lease) awaitedLocked(a *attempt) bool {
	if l.box == nil {
		return false
	}
	// A followed process may be a server that never exits, and loses nothing in a move but its connections.
	online := l.gate.Open() > 0
	return slices.ContainsFunc(l.execs.all, func(e *exec) bool { return !e.finished && e.Seq < a.firstLate }) ||
		slices.ContainsFunc(a.early, func(c *call) bool { return !c.over && (c.kind == plain || c.kind == follower && online) })
}

func (l *Lease) closeLocked() {
	a := l.leaving
	if a.closed {
		return
	}
	if a.closed, a.left = true, l.state.TTL; l.FixedTTL {
		a.left = max(time.Until(l.deadline), time.Millisecond)
	}
}

func (l *Lease) reopen(a *attempt) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.leaving = nil; a.closed {
		l.runForLocked(a.left)
	}
	close(a.over)
}

// awaitOpenLocked lets go of l.mu while it waits, and reports whether it had to.
func (l *Lease) awaitOpenLocked() (waited bool) {
	for ; l.goneLocked() == nil && l.closedLocked(); waited = true {
		over := l.leaving.over
		l.mu.Unlock()
		select {
		case <-over:
		case <-l.life.Done():
		}
		l.mu.Lock()
	}
	return waited
}

// pauseFailed moves a lease that has no sandbox. It stays failed, so that its fault outlives the slot.
func (l *Lease) pauseFailed(stamp stamp) error {
	l.mu.Lock()
	view, thaw := l.viewLocked(), l.freezeLocked()
	saved := l.savedLocked()
	l.mu.Unlock()
	defer thaw()
	if err := l.secureStart(l.life); err != nil {
		return err
	}
	view.Node, saved.Failed = "", &nodeapi.Failure{Reason: view.Reason, Detail: view.Detail, Disturbed: view.Disturbed}
	stamp(&view, &saved)
	return l.depart(l.life, pausing{View: view, Saved: saved})
}

// Evict ends a lease as drained, since its slot can wait no longer. If Consul may have recorded its pause,
// only the sandbox goes, and the lease is left to find out.
func (l *Lease) Evict(why string) {
	l.End(api.ReasonDrained, "Nomad stopped its slot, and "+why)
	l.mu.Lock()
	defer l.mu.Unlock()
	if old := l.box; old != nil && l.goneLocked() == nil {
		l.box, l.gate, l.evicted = nil, nil, true
		l.account.End(readingOf(old))
		l.host.Stock.Discard(old)
	}
}
