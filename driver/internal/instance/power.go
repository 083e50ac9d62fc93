package instance

import (
	"context"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

const (
	// idleAfter is the quiet time before a sandbox is put to sleep. Waking costs a millisecond or two.
	idleAfter = 250 * time.Millisecond
	// probeEvery is the longest that an awake agent goes unasked.
	probeEvery = 5 * time.Second
)

// power counts a sandbox's users, puts it to sleep when it has none, and keeps account of the time for which it did not run.
// A sandbox is asleep while nobody uses it, and frozen while the node stops it in the middle of a use, as for a snapshot.
type power struct {
	sandbox sandbox.Sandbox
	life    context.Context
	// fail is told when the runtime refuses a call.
	fail func(*Failure)
	// touched tells watchIdle that the sandbox was woken, or has lost a user.
	touched chan struct{}

	// switching is held while the sandbox wakes or goes to sleep, which can take long. It is taken before mu.
	switching sync.Mutex

	// mu is never held across a call to the runtime.
	mu     sync.Mutex
	users  int
	uses   uint64 // rises with every use, so that a probe can tell that its answer is stale
	usedAt time.Time
	asleep stopwatch
	frozen stopwatch
	// standby says that the sandbox was put to sleep with processes in it, which it may be once it has
	// gone unused for standbyAfter.
	standby      bool
	standbyAfter *time.Duration
}

// stopwatch adds up the time for which it had more starts than stops.
type stopwatch struct {
	starts int
	since  time.Time // zero unless it runs
	total  time.Duration
}

func (s *stopwatch) start() {
	s.starts++
	if s.starts == 1 {
		s.since = time.Now()
	}
}

func (s *stopwatch) stop() {
	s.starts--
	if s.starts == 0 {
		*s = stopwatch{total: s.total + time.Since(s.since)}
	}
}

func (s *stopwatch) running() bool { return s.starts > 0 }

func (s *stopwatch) elapsed() time.Duration {
	if s.running() {
		return s.total + time.Since(s.since)
	}
	return s.total
}

// powerState is a reading of a power.
type powerState struct {
	inUse, asleep, frozen, standby bool
	asleepSince                    time.Time
	sleptFor, frozenFor            time.Duration
}

func (s powerState) stopped() bool { return s.asleep || s.frozen }

func newPower(life context.Context, sb sandbox.Sandbox, fail func(*Failure)) *power {
	return &power{sandbox: sb, life: life, fail: fail, touched: make(chan struct{}, 1), usedAt: time.Now()}
}

func (p *power) state() powerState {
	p.mu.Lock()
	defer p.mu.Unlock()
	return powerState{
		inUse: p.users > 0, asleep: p.asleep.running(), frozen: p.frozen.running(), standby: p.standby,
		asleepSince: p.asleep.since, sleptFor: p.asleep.elapsed(), frozenFor: p.frozen.elapsed(),
	}
}

func (p *power) update(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
}

func (p *power) touch() {
	select {
	case p.touched <- struct{}{}:
	default:
	}
}

// use wakes the sandbox and keeps it awake until done is called.
func (p *power) use() (done func(), err error) {
	p.switching.Lock()
	defer p.switching.Unlock()
	if p.state().asleep && p.life.Err() == nil {
		p.wakeRuntime()
		p.update(func() {
			p.asleep.stop()
			p.standby = false
		})
		p.touch()
	}
	if err := context.Cause(p.life); err != nil {
		return nil, err
	}
	p.update(func() {
		p.users++
		p.uses++
	})
	return sync.OnceFunc(func() {
		p.update(func() {
			p.users--
			p.usedAt = time.Now()
		})
		p.touch()
	}), nil
}

func (p *power) wakeRuntime() {
	if err := p.sandbox.Wake(); err != nil {
		p.fail(crashed("waking the sandbox: %v", err))
	}
}

// useFrozen is use for a caller that stops the guest. The time until done counts as frozen.
func (p *power) useFrozen() (done func(), err error) {
	release, err := p.use()
	if err != nil {
		return nil, err
	}
	p.update(p.frozen.start)
	return func() {
		p.update(p.frozen.stop)
		release()
	}, nil
}

// freeze stops the guest until thaw is called.
func (p *power) freeze() (thaw func()) {
	done, err := p.useFrozen()
	if err != nil {
		return func() {}
	}
	if err := p.sandbox.Sleep(true); err != nil {
		p.fail(crashed("freezing the sandbox: %v", err))
	}
	return func() {
		defer done()
		if p.life.Err() == nil {
			p.wakeRuntime()
		}
	}
}

// sleepIf puts the sandbox to sleep if it has no user and allowed, which is called with mu held, agrees.
func (p *power) sleepIf(busy bool, allowed func() bool) {
	p.switching.Lock()
	defer p.switching.Unlock()
	p.mu.Lock()
	idle := !p.asleep.running() && p.users == 0 && allowed()
	p.mu.Unlock()
	if !idle || p.life.Err() != nil {
		return
	}
	if err := p.sandbox.Sleep(busy); err != nil {
		p.fail(crashed("putting the sandbox to sleep: %v", err))
	}
	p.update(func() {
		p.asleep.start()
		p.standby = busy
	})
}

func (p *power) allowStandby(after time.Duration) {
	p.update(func() { p.standbyAfter = &after })
	p.touch()
}

// untilStandbyLocked returns how long a busy sandbox is yet to stay awake.
func (p *power) untilStandbyLocked() time.Duration {
	if p.standbyAfter == nil || p.users > 0 {
		return probeEvery
	}
	return *p.standbyAfter - time.Since(p.usedAt)
}

// watchIdle asks an awake agent now and then whether anything runs. That finds both the sandbox that can
// sleep and the agent that has stopped answering. No timer runs while the sandbox is asleep.
func (p *power) watchIdle(askBusy func() (bool, error)) {
	wait := idleAfter
	timer := time.NewTimer(wait)
	defer timer.Stop()
	for {
		select {
		case <-p.life.Done():
			return
		case <-p.touched:
			wait = idleAfter
			timer.Reset(wait)
		case <-timer.C:
			p.probe(askBusy)
			p.mu.Lock()
			if !p.asleep.running() {
				wait = min(2*wait, probeEvery)
				timer.Reset(min(wait, max(p.untilStandbyLocked(), idleAfter/10)))
			}
			p.mu.Unlock()
		}
	}
}

// probe believes the agent's answer only if nobody has used the sandbox since before the question.
func (p *power) probe(askBusy func() (bool, error)) {
	p.mu.Lock()
	asleep, uses, unused := p.asleep.running(), p.uses, p.users == 0
	p.mu.Unlock()
	if asleep {
		return
	}
	if busy, err := askBusy(); err == nil {
		p.sleepIf(busy, func() bool { return unused && p.uses == uses && (!busy || p.untilStandbyLocked() <= 0) })
	}
}
