package instance

import (
	"context"
	"time"
)

const (
	// idleAfter is the quiet time before a sandbox is put to sleep. Waking costs a millisecond or two.
	idleAfter = 250 * time.Millisecond
	// probeEvery is the longest that an awake agent goes unasked.
	probeEvery = 5 * time.Second
)

// Sleep holds the sandbox still until its next Use, with whatever runs in it.
// It does nothing while the box is in use.
func (b *Instance) Sleep(busy bool) {
	b.power.Lock()
	defer b.power.Unlock()
	b.sleep(busy)
}

// Ping wakes the sandbox, and returns once its agent has answered.
func (b *Instance) Ping() error {
	agent, done, err := b.Use()
	if err != nil {
		return err
	}
	defer done()
	return b.Explain(b.WithWatchdog(func(ctx context.Context) error { return agent.Forget(ctx) }))
}

// Asleep reports whether the sandbox is held still.
func (b *Instance) Asleep() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.asleep
}

// AllowStandby lets the sandbox sleep with its background processes once it has gone unused for so long.
func (b *Instance) AllowStandby(after time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.standbyAfter = &after
	b.stir()
}

// Standby reports whether the sandbox sleeps with processes in it.
func (b *Instance) Standby() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.standby
}

// untilStandbyLocked returns how long a busy sandbox is yet to stay awake.
func (b *Instance) untilStandbyLocked() time.Duration {
	if b.standbyAfter == nil || b.users > 0 {
		return probeEvery
	}
	return *b.standbyAfter - time.Since(b.usedAt)
}

// sleep needs the caller to hold b.power, so that no use begins meanwhile.
func (b *Instance) sleep(busy bool) {
	b.mu.Lock()
	needless := b.asleep || b.users > 0
	b.mu.Unlock()
	if needless || b.Err() != nil {
		return
	}
	if err := b.sandbox.Sleep(busy); err != nil {
		b.endUnlessDead(crashed("putting the sandbox to sleep: %v", err))
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.asleep, b.standby, b.naps.since = true, busy, time.Now()
}

// wake needs the caller to hold b.power.
func (b *Instance) wake() {
	if !b.Asleep() || b.Err() != nil {
		return
	}
	if err := b.sandbox.Wake(); err != nil {
		b.endUnlessDead(crashed("waking the sandbox: %v", err))
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.asleep, b.standby = false, false
	b.naps.total += time.Since(b.naps.since)
	b.stir()
}

func (b *Instance) stir() {
	select {
	case b.stirred <- struct{}{}:
	default:
	}
}

// keep asks an awake agent now and then whether anything runs. That finds both the sandbox that can
// sleep and the agent that has stopped answering. A sleeping box costs it no timer.
func (b *Instance) keep() {
	wait := idleAfter
	timer := time.NewTimer(wait)
	defer timer.Stop()
	for {
		select {
		case <-b.life.Done():
			return
		case <-b.stirred:
			wait = idleAfter
			timer.Reset(wait)
		case <-timer.C:
			if awake := b.probe(); awake {
				wait = min(2*wait, probeEvery)
				b.mu.Lock()
				timer.Reset(min(wait, max(b.untilStandbyLocked(), idleAfter/10)))
				b.mu.Unlock()
			}
		}
	}
}

func (b *Instance) probe() (awake bool) {
	b.mu.Lock()
	asleep, uses, unused := b.asleep, b.uses, b.users == 0
	b.mu.Unlock()
	if asleep {
		return false
	}
	var busy bool
	err := b.WithWatchdog(func(ctx context.Context) (err error) {
		busy, err = b.agent.Busy(ctx)
		return err
	})
	if b.Explain(err) != nil {
		return true
	}
	b.power.Lock()
	defer b.power.Unlock()
	b.mu.Lock()
	idle := unused && b.uses == uses && (!busy || b.untilStandbyLocked() <= 0)
	b.mu.Unlock()
	if idle {
		b.sleep(busy)
	}
	return !b.Asleep()
}
