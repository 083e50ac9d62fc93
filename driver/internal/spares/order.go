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
	stock  *Pool
	origin instance.Origin
	spare  bool
	abort  context.CancelFunc
	// claimed says that a spare has been handed to a caller.
	claimed atomic.Bool
	// stalled is set while the order waits for something other than a core.
	stalled atomic.Bool
	// wantedAt is guarded by the stock's mutex.
	wantedAt time.Time

	done chan struct{} // closed once box or err is set
	box  *instance.Instance
	err  error
}

// Claim claims a spare of origin, finished if there is one, or else starts a sandbox. It never blocks.
func (s *Pool) Claim(origin instance.Origin) *Claim {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.spares, func(o *Claim) bool { return o.origin == origin && o.Ready() })
	if i < 0 {
		i = slices.IndexFunc(s.spares, func(o *Claim) bool { return o.origin == origin && !o.finished() })
	}
	if i < 0 {
		return s.placeLocked(origin, false)
	}
	o := s.spares[i]
	s.spares = slices.Delete(s.spares, i, i+1)
	o.claimed.Store(true)
	s.poke()
	return o
}

// Take orders a sandbox and waits for it.
func (s *Pool) Take(ctx context.Context, origin instance.Origin, weight int) (*instance.Instance, error) {
	return s.Claim(origin).Wait(ctx, weight)
}

func (s *Pool) placeLocked(origin instance.Origin, spare bool) *Claim {
	ctx, abort := context.WithCancel(s.ctx)
	o := &Claim{stock: s, origin: origin, spare: spare, abort: abort, wantedAt: time.Now(), done: make(chan struct{})}
	yields := spare && time.Since(s.spareAt) > headStart
	s.workers.Go(func() {
		defer abort()
		if yields {
			_ = clock.Sleep(ctx, headStart) // make reports a cancellation
		}
		o.box, o.err = s.make(ctx, o)
		// Warming a sandbox for a caller who already waits would only put a command ahead of the caller's own.
		if o.err == nil && spare && !o.claimed.Load() {
			s.prime(o.box)
		}
		close(o.done)
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.arrived = true; spare {
			s.spareAt = time.Now()
		}
		s.poke()
	})
	return o
}

// stall marks the order as waiting until the returned function is called.
func (o *Claim) stall() func() {
	o.stalled.Store(true)
	o.stock.poke()
	return func() { o.stalled.Store(false) }
}

// stallIfSlow is stall for a wait that is usually over at once.
func (o *Claim) stallIfSlow() func() {
	stalled := make(chan func(), 1)
	timer := time.AfterFunc(stallAfter, func() { stalled <- o.stall() })
	return func() {
		if !timer.Stop() {
			(<-stalled)()
		}
	}
}

func (o *Claim) finished() bool {
	select {
	case <-o.done:
		return true
	default:
		return false
	}
}

// Ready reports whether Wait would return a sandbox at once.
func (o *Claim) Ready() bool { return o.finished() && o.err == nil && o.box.Err() == nil }

// failure says why an order that has finished is not ready.
func (o *Claim) failure() error {
	if o.err != nil {
		return o.err
	}
	return diedError(o.box.Err())
}

func diedError(cause error) error { return fmt.Errorf("a spare died before it was used: %w", cause) }

// Wait returns the sandbox, with its share of the CPU set to weight.
// The error wraps ErrTemplate if the template is at fault.
func (o *Claim) Wait(ctx context.Context, weight int) (*instance.Instance, error) {
	select {
	case <-o.done:
	case <-ctx.Done():
		o.Cancel()
		return nil, context.Cause(ctx)
	}
	if o.err != nil {
		return nil, o.err
	}
	var err error
	if o.spare { // it may have died in its sleep, and its first call is about to wake it anyway
		err = o.box.Ping()
	}
	if err == nil && weight != spareWeight {
		err = o.box.SetWeight(weight)
	}
	if err == nil {
		return o.box, nil
	}
	o.Cancel()
	if o.spare {
		// Without the pause, the caller could go on claiming new spares that die as this one did.
		o.stock.mu.Lock()
		o.stock.failLocked(o.origin, diedError(err))
		o.stock.mu.Unlock()
		o.stock.poke()
		return o.stock.Take(ctx, o.origin, weight)
	}
	return nil, fmt.Errorf("handing over a new sandbox: %w", err)
}

// Cancel gives the order up.
func (o *Claim) Cancel() {
	o.abort()
	o.stock.workers.Go(func() {
		if <-o.done; o.box != nil {
			o.stock.kill(o.box)
		}
	})
}
