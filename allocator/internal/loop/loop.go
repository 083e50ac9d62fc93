// Package loop runs an allocator's background work, which must outlast failures of Consul and of nodes.
package loop

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/internal/clock"
)

// Runner repeats steps, and logs only the first of a run of failures.
type Runner struct {
	Log hclog.Logger
	// RetryEvery is the pause before Consul or a node is tried again.
	RetryEvery time.Duration
}

// Repeat calls step until ctx is done, with a pause after each failure.
func (r Runner) Repeat(ctx context.Context, doing string, step func() error) {
	for failing := false; ctx.Err() == nil; {
		err := step()
		if err != nil && !failing && ctx.Err() == nil {
			r.Log.Warn("cannot "+doing+"; trying again", "error", err)
		}
		failing = err != nil
		if failing {
			_ = clock.Sleep(ctx, r.RetryEvery)
		}
	}
}

// Every calls step until ctx is done, with a pause of period before each call.
func (r Runner) Every(ctx context.Context, period time.Duration, doing string, step func() error) {
	r.Repeat(ctx, doing, func() error {
		if err := clock.Sleep(ctx, period); err != nil {
			return err
		}
		return step()
	})
}

// All runs loops side by side, and returns when they all have.
func All(ctx context.Context, loops ...func(context.Context)) {
	var running sync.WaitGroup
	for _, run := range loops {
		running.Go(func() { run(ctx) })
	}
	running.Wait()
}

// Wait returns when done is closed or ctx ends.
func Wait(ctx context.Context, done <-chan struct{}) {
	select {
	case <-done:
	case <-ctx.Done():
	}
}

// Signal wakes whoever waits on c, which must have a buffer of one. It never blocks.
func Signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
