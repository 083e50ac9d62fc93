// Package spares makes a node's sandboxes, and keeps spares of them started and asleep so that a
// lease or a reset is a swap. A sandbox that has been handed out never comes back.
package spares

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/driver/internal/gpu"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/runtimes"
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/image"
)

const (
	// spareWeight is Nomad's default for a task, so that most spares need no change when taken.
	spareWeight = 100
	// linger is how long a spare that nobody wants is kept, in case its template is asked for again.
	linger = 30 * time.Second
	// headStart is how long a spare, or a kill, yields to the first command of the lease or reset that called for it.
	// Spares that follow one another do not wait, so it costs a busy node nothing.
	headStart = 40 * time.Millisecond
	// retryAfter is the pause after a spare could not be made, or died.
	retryAfter = 5 * time.Second
)

// Config is what a Pool is made of.
type Config struct {
	Runtimes  *runtimes.Set
	Snapshots *snapshots.Cache
	Cache     *image.Cache
	GPUs      *gpu.Host
	// Root is the certificate that sandboxes with secrets trust.
	Root []byte
	// Dir holds the templates' snapshots, up to about SnapshotBytes of them. Open empties it.
	Dir           string
	SnapshotBytes int64
	Logger        hclog.Logger
	Instance      instance.Config
	// Changed is called, with no lock held, after the spares have changed by themselves.
	Changed func()
	// Failed is called, with no lock held, when a spare could not be made or has died.
	Failed func(instance.Origin, error)
}

// Demand is what a node wants ready.
type Demand struct {
	// Slots counts the free slots that keep each origin warm, and Resets the leases that may reset to it.
	Slots, Resets map[instance.Origin]int
	// Surplus is how many spares beyond those may linger.
	Surplus int
}

// Pool is safe for concurrent use.
type Pool struct {
	cfg       Config
	templates *templateSnapshots
	gpuLocks  gpuLocks
	// starting bounds the boots and restores under way. Each waits for part of its time, so two fill a core.
	starting chan struct{}
	woken    chan struct{}

	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup

	mu     sync.Mutex
	demand Demand
	// spares are the sandboxes that have not been handed out, finished or not, oldest first.
	spares  []*Claim
	retryAt map[instance.Origin]time.Time
	// failures are those that Failed has yet to hear of.
	failures []failure
	// arrived says that a claim has finished since Changed was last called.
	arrived bool
	// spareAt is when the last spare was finished.
	spareAt time.Time
}

// failure is a spare that came to nothing.
type failure struct {
	origin instance.Origin
	err    error
}

// Open returns a pool with no demand.
func Open(cfg Config) (*Pool, error) {
	templates, err := openSnapshots(cfg.Dir, cfg.SnapshotBytes, cfg.Logger)
	if err != nil {
		return nil, err
	}
	p := &Pool{
		cfg: cfg, templates: templates,
		starting: make(chan struct{}, 2*runtime.NumCPU()), woken: make(chan struct{}, 1),
		retryAt: map[instance.Origin]time.Time{},
	}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	p.workers.Go(p.maintain)
	return p, nil
}

// Want replaces the demand.
func (p *Pool) Want(demand Demand) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.demand = demand
	p.wake()
}

// Ready counts the spares that stand ready.
func (p *Pool) Ready() map[instance.Origin]int {
	p.mu.Lock()
	defer p.mu.Unlock()
	ready := map[instance.Origin]int{}
	for _, c := range p.spares {
		if c.Ready() {
			ready[c.origin]++
		}
	}
	return ready
}

// Discard kills inst in the background. Freeing its memory takes as long as a command, and so yields to the
// first one in the next sandbox, unless inst has something that another may be waiting for.
func (p *Pool) Discard(inst *instance.Instance) { p.DiscardThen(inst, func() {}) }

// DiscardThen is Discard, and calls gone once the sandbox has been killed.
func (p *Pool) DiscardThen(inst *instance.Instance, gone func()) {
	inst.End()
	p.workers.Go(func() {
		defer gone()
		if inst.Origin.Mounted == "" && !inst.Origin.HasGPUs() {
			_ = clock.Sleep(p.ctx, headStart) // a pool that closes kills at once
		}
		p.kill(inst)
	})
}

func (p *Pool) kill(inst *instance.Instance) {
	if err := inst.Kill(context.WithoutCancel(p.ctx)); err != nil {
		p.cfg.Logger.Error("a sandbox could not be removed", "error", err)
	}
}

// Close kills the spares, and waits for every discarded sandbox to go. No other call may follow it.
func (p *Pool) Close() {
	p.cancel()
	p.mu.Lock()
	for _, c := range p.spares {
		c.Cancel()
	}
	p.spares = nil
	p.mu.Unlock()
	p.workers.Wait()
}

func (p *Pool) wake() {
	select {
	case p.woken <- struct{}{}:
	default:
	}
}

// maintain keeps the spares in step with the demand.
func (p *Pool) maintain() {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for {
		select {
		case <-p.ctx.Done():
			return
		case <-p.woken:
		case <-tick.C:
		}
		p.mu.Lock()
		dropped := p.pruneLocked()
		p.refillLocked()
		failures := p.failures
		p.failures = nil
		arrived := p.arrived
		p.arrived = false
		p.mu.Unlock()
		for _, f := range failures {
			p.cfg.Logger.Error("a spare has failed", "template", f.origin.Template, "error", f.err)
			p.cfg.Failed(f.origin, f.err)
		}
		if dropped || arrived {
			p.cfg.Changed()
		}
	}
}

// failLocked notes a spare that came to nothing, and holds back the next ones of its origin.
func (p *Pool) failLocked(origin instance.Origin, err error) {
	p.retryAt[origin] = time.Now().Add(retryAfter)
	p.failures = append(p.failures, failure{origin, err})
}

// pruneLocked drops the spares that are broken or no longer wanted.
func (p *Pool) pruneLocked() (dropped bool) {
	now, surplus, kept := time.Now(), p.demand.Surplus, map[instance.Origin]int{}
	p.spares = slices.DeleteFunc(p.spares, func(c *Claim) bool {
		switch {
		case c.finished() && !c.Ready():
			p.failLocked(c.origin, c.failure())
		case kept[c.origin] < p.demand.Slots[c.origin]+p.demand.Resets[c.origin]:
			kept[c.origin]++
			c.wantedAt = now
			return false
		case surplus > 0 && now.Sub(c.wantedAt) < linger && !c.origin.HasGPUs(): // the next sandbox waits for its GPUs
			surplus--
			return false
		}
		c.Cancel()
		dropped = true
		return true
	})
	for origin, at := range p.retryAt {
		if now.After(at) {
			delete(p.retryAt, origin)
		}
	}
	return dropped
}

// refillLocked starts the spares that are missing, those of free slots first, on half of the cores.
// An origin whose template is still loading or starting takes no core from the others.
func (p *Pool) refillLocked() {
	if p.ctx.Err() != nil {
		return
	}
	room := max(1, runtime.NumCPU()/2) - p.countLocked(func(c *Claim) bool { return !c.finished() && !c.stalled.Load() })
	have, stalled := map[instance.Origin]int{}, map[instance.Origin]bool{}
	for _, c := range p.spares {
		have[c.origin]++
		stalled[c.origin] = stalled[c.origin] || c.stalled.Load()
	}
	fill := func(origin instance.Origin, want int) {
		if _, wait := p.retryAt[origin]; wait || stalled[origin] {
			return
		}
		for ; room > 0 && have[origin] < want; room-- {
			have[origin]++
			p.spares = append(p.spares, p.startLocked(origin, true))
		}
	}
	for origin, slots := range p.demand.Slots {
		fill(origin, slots)
	}
	for origin, resets := range p.demand.Resets {
		fill(origin, p.demand.Slots[origin]+resets)
	}
}

func (p *Pool) countLocked(match func(*Claim) bool) (n int) {
	for _, c := range p.spares {
		if match(c) {
			n++
		}
	}
	return n
}
