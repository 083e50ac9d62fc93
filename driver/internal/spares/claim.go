package spares

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/clock"
)

// Claim is a sandbox that is ready or being made. Its holder must call Wait or Cancel, once.
type Claim struct {
	pool   *Pool
	origin instance.Origin
	spare  bool
	abort  context.CancelFunc
	// handedOut says that a spare has been handed to a caller.
	handedOut atomic.Bool
	// stalled is set while the claim waits for something other than a core.
	stalled atomic.Bool
	// wantedAt is guarded by the pool's mutex.
	wantedAt time.Time

	done     chan struct{} // closed once instance or err is set
	instance *instance.Instance
	err      error
}

// Claim claims a spare of origin, finished if there is one, or else starts a sandbox. It never blocks.
func (p *Pool) Claim(origin instance.Origin) *Claim {
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.spares, func(c *Claim) bool { return c.origin == origin && c.Ready() })
	if i < 0 {
		i = slices.IndexFunc(p.spares, func(c *Claim) bool { return c.origin == origin && !c.finished() })
	}
	if i < 0 {
		return p.startLocked(origin, false)
	}
	c := p.spares[i]
	p.spares = slices.Delete(p.spares, i, i+1)
	c.handedOut.Store(true)
	p.wake()
	return c
}

// Take claims a sandbox and waits for it.
func (p *Pool) Take(ctx context.Context, origin instance.Origin, weight int) (*instance.Instance, error) {
	return p.Claim(origin).Wait(ctx, weight)
}

func (p *Pool) startLocked(origin instance.Origin, spare bool) *Claim {
	ctx, abort := context.WithCancel(p.ctx)
	c := &Claim{pool: p, origin: origin, spare: spare, abort: abort, wantedAt: time.Now(), done: make(chan struct{})}
	yields := spare && time.Since(p.spareAt) > headStart
	p.workers.Go(func() {
		defer abort()
		if yields {
			_ = clock.Sleep(ctx, headStart) // make reports a cancellation
		}
		c.instance, c.err = p.make(ctx, c)
		// Warming a sandbox for a caller who already waits would only put a command ahead of the caller's own.
		if c.err == nil && spare && !c.handedOut.Load() {
			p.prime(c.instance)
		}
		close(c.done)
		p.mu.Lock()
		defer p.mu.Unlock()
		p.arrived = true
		if spare {
			p.spareAt = time.Now()
		}
		p.wake()
	})
	return c
}

// stall marks the claim as waiting until the returned function is called.
func (c *Claim) stall() func() {
	c.stalled.Store(true)
	c.pool.wake()
	return func() { c.stalled.Store(false) }
}

// stallIfSlow is stall for a wait that is usually over at once.
func (c *Claim) stallIfSlow() func() {
	stalled := make(chan func(), 1)
	timer := time.AfterFunc(stallAfter, func() { stalled <- c.stall() })
	return func() {
		if !timer.Stop() {
			(<-stalled)()
		}
	}
}

func (c *Claim) finished() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

// Ready reports whether Wait would return a sandbox at once.
func (c *Claim) Ready() bool { return c.finished() && c.err == nil && c.instance.Err() == nil }

// failure says why a claim that has finished is not ready.
func (c *Claim) failure() error {
	if c.err != nil {
		return c.err
	}
	return diedError(c.instance.Err())
}

func diedError(cause error) error { return fmt.Errorf("a spare died before it was used: %w", cause) }

// Wait returns the sandbox, with its share of the CPU set to weight.
// The error wraps ErrTemplate if the template is at fault.
func (c *Claim) Wait(ctx context.Context, weight int) (*instance.Instance, error) {
	select {
	case <-c.done:
	case <-ctx.Done():
		c.Cancel()
		return nil, context.Cause(ctx)
	}
	if c.err != nil {
		return nil, c.err
	}
	var err error
	if c.spare { // it may have died in its sleep, and its first call is about to wake it anyway
		err = c.instance.Ping()
	}
	if err == nil && weight != spareWeight {
		err = c.instance.SetWeight(weight)
	}
	if err == nil {
		return c.instance, nil
	}
	c.Cancel()
	if c.spare {
		// Without the pause, the caller could go on claiming new spares that die as this one did.
		c.pool.mu.Lock()
		c.pool.failLocked(c.origin, diedError(err))
		c.pool.mu.Unlock()
		c.pool.wake()
		return c.pool.Take(ctx, c.origin, weight)
	}
	return nil, fmt.Errorf("handing over a new sandbox: %w", err)
}

// Cancel gives the claim up.
func (c *Claim) Cancel() {
	c.abort()
	c.pool.workers.Go(func() {
		<-c.done
		if c.instance != nil {
			c.pool.kill(c.instance)
		}
	})
}
