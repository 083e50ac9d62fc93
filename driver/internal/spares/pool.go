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
	snapshots *templateSnapshots
	claims    claims
	// starting bounds the boots and restores under way. Each waits for part of its time, so two fill a core.
	starting chan struct{}
	nudge    chan struct{}

	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup

	mu     sync.Mutex
	demand Demand
	// spares are the orders that nobody has claimed, finished or not, oldest first.
	spares  []*Claim
	retryAt map[instance.Origin]time.Time
	// failures are those that Failed has yet to hear of.
	failures []failure
	// arrived says that an order has finished since Changed was last called.
	arrived bool
	// spareAt is when the last spare was finished.
	spareAt time.Time
}

// failure is a spare that came to nothing.
type failure struct {
	origin instance.Origin
	err    error
}

// Open returns a stock with no demand.
func Open(cfg Config) (*Pool, error) {
	snapshots, err := openSnapshots(cfg.Dir, cfg.SnapshotBytes, cfg.Logger)
	if err != nil {
		return nil, err
	}
	s := &Pool{
		cfg: cfg, snapshots: snapshots,
		starting: make(chan struct{}, 2*runtime.NumCPU()), nudge: make(chan struct{}, 1),
		retryAt: map[instance.Origin]time.Time{},
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.workers.Go(s.tend)
	return s, nil
}

// Want replaces the demand.
func (s *Pool) Want(demand Demand) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.demand = demand
	s.poke()
}

// Ready counts the spares that stand ready.
func (s *Pool) Ready() map[instance.Origin]int {
	s.mu.Lock()
	defer s.mu.Unlock()
	ready := map[instance.Origin]int{}
	for _, o := range s.spares {
		if o.Ready() {
			ready[o.origin]++
		}
	}
	return ready
}

// Discard kills b in the background. Freeing its memory takes as long as a command, and so yields to the
// first one in the next sandbox, unless b has something that another may be waiting for.
func (s *Pool) Discard(b *instance.Instance) {
	b.End()
	s.workers.Go(func() {
		if b.Origin.Mounted == "" && !b.Origin.HasGPUs() {
			_ = clock.Sleep(s.ctx, headStart) // a stock that closes kills at once
		}
		s.kill(b)
	})
}

func (s *Pool) kill(b *instance.Instance) {
	if err := b.Kill(context.WithoutCancel(s.ctx)); err != nil {
		s.cfg.Logger.Error("a sandbox could not be removed", "error", err)
	}
}

// Close kills the spares, and waits for every discarded sandbox to go. No other call may follow it.
func (s *Pool) Close() {
	s.cancel()
	s.mu.Lock()
	for _, o := range s.spares {
		o.Cancel()
	}
	s.spares = nil
	s.mu.Unlock()
	s.workers.Wait()
}

func (s *Pool) poke() {
	select {
	case s.nudge <- struct{}{}:
	default:
	}
}

// tend keeps the spares in step with the demand.
func (s *Pool) tend() {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for {
		select {
		case <-s.ctx.Done():
			return
		case <-s.nudge:
		case <-tick.C:
		}
		s.mu.Lock()
		dropped := s.pruneLocked()
		s.refillLocked()
		failures := s.failures
		s.failures = nil
		arrived := s.arrived
		s.arrived = false
		s.mu.Unlock()
		for _, f := range failures {
			s.cfg.Logger.Error("a spare has failed", "template", f.origin.Template, "error", f.err)
			s.cfg.Failed(f.origin, f.err)
		}
		if dropped || arrived {
			s.cfg.Changed()
		}
	}
}

// failLocked notes a spare that came to nothing, and holds back the next ones of its origin.
func (s *Pool) failLocked(origin instance.Origin, err error) {
	s.retryAt[origin] = time.Now().Add(retryAfter)
	s.failures = append(s.failures, failure{origin, err})
}

// pruneLocked drops the spares that are broken or no longer wanted.
func (s *Pool) pruneLocked() (dropped bool) {
	now, surplus, kept := time.Now(), s.demand.Surplus, map[instance.Origin]int{}
	s.spares = slices.DeleteFunc(s.spares, func(o *Claim) bool {
		switch {
		case o.finished() && !o.Ready():
			s.failLocked(o.origin, o.failure())
		case kept[o.origin] < s.demand.Slots[o.origin]+s.demand.Resets[o.origin]:
			kept[o.origin]++
			o.wantedAt = now
			return false
		case surplus > 0 && now.Sub(o.wantedAt) < linger && !o.origin.HasGPUs(): // the next sandbox waits for its GPUs
			surplus--
			return false
		}
		o.Cancel()
		dropped = true
		return true
	})
	for origin, at := range s.retryAt {
		if now.After(at) {
			delete(s.retryAt, origin)
		}
	}
	return dropped
}

// refillLocked starts the spares that are missing, those of free slots first, on half of the cores.
// An origin whose template is still loading or starting takes no core from the others.
func (s *Pool) refillLocked() {
	if s.ctx.Err() != nil {
		return
	}
	room := max(1, runtime.NumCPU()/2) - s.countLocked(func(o *Claim) bool { return !o.finished() && !o.stalled.Load() })
	have, stalled := map[instance.Origin]int{}, map[instance.Origin]bool{}
	for _, o := range s.spares {
		have[o.origin]++
		stalled[o.origin] = stalled[o.origin] || o.stalled.Load()
	}
	fill := func(origin instance.Origin, want int) {
		if _, wait := s.retryAt[origin]; wait || stalled[origin] {
			return
		}
		for ; room > 0 && have[origin] < want; room-- {
			have[origin]++
			s.spares = append(s.spares, s.placeLocked(origin, true))
		}
	}
	for origin, slots := range s.demand.Slots {
		fill(origin, slots)
	}
	for origin, resets := range s.demand.Resets {
		fill(origin, s.demand.Slots[origin]+resets)
	}
}

func (s *Pool) countLocked(match func(*Claim) bool) (n int) {
	for _, o := range s.spares {
		if match(o) {
			n++
		}
	}
	return n
}
