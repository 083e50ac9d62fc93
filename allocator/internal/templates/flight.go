package templates

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// sharedLogBytes is how much of a log's end reaches the callers of other allocators.
const sharedLogBytes = 16 << 10

var errAbandoned = errors.New("nobody waits for the build any more")

// flightID names some content of one tenant.
type flightID struct{ tenant, key string }

// job is a build that should run once, however many ask for it on however many allocators.
type job struct {
	flightID
	turns turns
	// unattended jobs go on to their end when nobody waits for them.
	unattended bool
	run        func(context.Context, *buildLog) (digest string, err error)
}

// flight is this allocator's part in a job: it runs it, or waits for the allocator that does.
type flight struct {
	job
	log    buildLog
	cancel context.CancelCauseFunc
	// digest or err is set before done is closed.
	done   chan struct{}
	digest string
	err    *api.Error

	// Guarded by Catalog.mu.
	callers int
	leftAt  time.Time
}

// join returns the flight of a job, and starts one if need be. The caller must leave it.
func (c *Catalog) join(j job) (*flight, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return nil, errShuttingDown
	}
	f := c.flights[j.flightID]
	if f == nil {
		ctx, cancel := context.WithCancelCause(c.ctx)
		f = &flight{job: j, cancel: cancel, done: make(chan struct{})}
		c.flights[j.flightID] = f
		c.work.Go(func() { c.fly(ctx, f) })
	}
	f.callers++
	return f, nil
}

func (c *Catalog) leave(f *flight) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f.callers, f.leftAt = f.callers-1, time.Now()
}

func (c *Catalog) fly(ctx context.Context, f *flight) {
	defer f.cancel(nil)
	digest, err := c.contend(ctx, f)
	switch {
	case err == nil:
		f.digest = digest
	case c.ctx.Err() != nil:
		f.err = errShuttingDown
	default:
		f.err = explain(err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.flights[f.flightID] == f {
		delete(c.flights, f.flightID)
	}
	close(f.done)
}

// contend returns the first outcome of the job after this moment, and brings it about if nobody else does.
func (c *Catalog) contend(ctx context.Context, f *flight) (string, error) {
	before, err := c.ledger.Builds.Outcome(ctx, f.tenant, f.key)
	if err != nil {
		return "", err
	}
	if len(f.turns) == cap(f.turns) {
		f.log.printf("Waiting for one of the %d builds that this allocator runs at once to end", cap(f.turns))
	}
	if err := f.turns.take(ctx); err != nil {
		return "", err
	}
	defer f.turns.giveBack()
	if c.abandon(f) {
		return "", errAbandoned
	}
	lock, err := c.ledger.Builds.Await(ctx, f.tenant, f.key)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	announce := sync.OnceFunc(func() { f.log.printf("Another allocator is running this build; the end of its log will follow") })
	for {
		won, err := lock.Try(ctx)
		if err != nil {
			return "", err
		}
		// A holder writes its outcome before it lets go, so this order misses none.
		last, err := c.ledger.Builds.Outcome(ctx, f.tenant, f.key)
		switch {
		case err != nil:
			return "", err
		case last.Index > before.Index:
			_, _ = f.log.Write([]byte(last.Log))
			if last.Error != nil {
				return "", last.Error
			}
			return last.Digest, nil
		case won:
			return c.runLocked(ctx, f, lock)
		case c.abandon(f):
			return "", errAbandoned
		}
		announce()
		if err := clock.Sleep(ctx, c.config.PollEvery); err != nil {
			return "", err
		}
	}
}

// runLocked runs the job and tells the other allocators how it ended.
func (c *Catalog) runLocked(ctx context.Context, f *flight, lock *ledger.BuildLock) (string, error) {
	overdue := api.Errorf(api.CodeTemplateFailed, "the build took longer than the %v that the operator allows", c.config.BuildTimeout)
	running, stop := context.WithTimeoutCause(ctx, c.config.BuildTimeout, overdue)
	var watching sync.WaitGroup
	watching.Go(func() { c.watchInterest(running, f, lock) })
	digest, err := f.run(running, &f.log)
	if err != nil && running.Err() != nil {
		err = context.Cause(running)
	}
	stop()
	watching.Wait()
	// Without an outcome, an allocator that still waits takes the build over.
	if ctx.Err() != nil {
		return digest, err
	}
	outcome := ledger.Outcome{Digest: digest, Log: f.log.tail(sharedLogBytes)}
	if err != nil {
		if outcome.Error = explain(err); outcome.Error.Fault == api.FaultPlatform {
			c.log.Warn("a build failed", "tenant", f.tenant, "error", err)
		}
		if outcome.Error.Code == api.CodeUnavailable {
			return "", err // The trouble may be this allocator's alone.
		}
	}
	if err := c.ledger.Builds.SetOutcome(ctx, f.tenant, f.key, outcome); err != nil {
		c.log.Warn("cannot record how a build ended; allocators that await it will run it again", "error", err)
	}
	return digest, err
}

// watchInterest cancels a build once no caller of any allocator waits for it.
func (c *Catalog) watchInterest(ctx context.Context, f *flight, lock *ledger.BuildLock) {
	for clock.Sleep(ctx, c.config.PollEvery) == nil {
		c.mu.Lock()
		idle := c.idleLocked(f)
		c.mu.Unlock()
		if !idle {
			continue
		}
		if awaited, err := lock.Awaited(ctx); !awaited && err == nil && c.abandon(f) {
			return
		}
	}
}

func (c *Catalog) idleLocked(f *flight) bool {
	return !f.unattended && f.callers == 0 && time.Since(f.leftAt) >= c.config.AbandonAfter
}

// abandon cancels a flight that has had no caller for a while. A later caller gets a new one.
func (c *Catalog) abandon(f *flight) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.idleLocked(f) {
		return false
	}
	delete(c.flights, f.flightID)
	f.cancel(errAbandoned)
	return true
}

// result may be called once done is closed.
func (f *flight) result() (string, error) {
	if f.err != nil {
		return "", f.err
	}
	return f.digest, nil
}
