package instance

import (
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/cpu"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// leastRepayment is the least time that is worth a call to the agent.
const leastRepayment = 50 * time.Millisecond

// SetWeight changes the sandbox's share of a busy CPU.
func (b *Instance) SetWeight(weight int) error { return b.sandbox.SetWeight(weight) }

// Withheld returns for how long other work on the node has kept the sandbox from the CPU. No timeout counts that time.
func (b *Instance) Withheld() time.Duration { return b.cpu.Withheld() }

// Grade gives the sandbox the CPU first; see cpu.Account.Grade.
func (b *Instance) Grade(weight int, running bool) (done func() (starved bool), err error) {
	return b.cpu.Grade(b.life, weight, running)
}

// WantsCPU reports whether the guest wants the CPU for most of the next moment. It has the CPU first meanwhile, and
// then returns to weight, since on a busy node a guest that only polls waits as much as one that works.
func (b *Instance) WantsCPU(weight int) bool {
	const moment = 200 * time.Millisecond
	if b.Asleep() {
		return false
	}
	done, err := b.Grade(weight, true)
	if err != nil {
		return false
	}
	defer done()
	before, err := b.sandbox.Demand()
	if err != nil {
		return false
	}
	began := time.Now()
	select {
	case <-time.After(moment):
	case <-b.life.Done():
	}
	after, err := b.sandbox.Demand()
	wanted := after.Ran + after.Waited - before.Ran - before.Waited
	return err == nil && wanted > time.Since(began)*3/4
}

// debt is withheld time that the agent, which keeps the timeouts of background processes, has yet to be told of.
type debt struct {
	// timed says that the guest may have such a process.
	timed atomic.Bool
	owed  atomic.Int64
	due   chan struct{}
}

// ExpectTimeouts makes the box tell its agent of withheld time from now on.
func (b *Instance) ExpectTimeouts() { b.debt.timed.Store(true) }

func (b *Instance) repay() {
	for {
		select {
		case <-b.life.Done():
			return
		case <-b.debt.due:
		}
		owed := time.Duration(b.debt.owed.Swap(0))
		// The agent of an earlier release refuses, and the watchdog finds one that is silent.
		_ = b.agent.GiveBack(b.life, owed)
	}
}

// cpuGuest is the box as its CPU account sees it.
type cpuGuest struct{ box *Instance }

func (g cpuGuest) Demand() (sandbox.Demand, error) { return g.box.sandbox.Demand() }

func (g cpuGuest) SetWeight(weight int) error { return g.box.sandbox.SetWeight(weight) }

func (g cpuGuest) Activity() cpu.Activity {
	b := g.box
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.asleep || b.stills.open > 0:
		return cpu.Stopped
	case b.users > 0 && b.debt.timed.Load():
		return cpu.Timed
	default:
		return cpu.Awake
	}
}

func (g cpuGuest) Owed(withheld time.Duration) {
	debt := &g.box.debt
	if !debt.timed.Load() {
		return
	}
	owed := time.Duration(debt.owed.Add(int64(withheld)))
	if owed < leastRepayment {
		return
	}
	select {
	case debt.due <- struct{}{}:
	default:
	}
}
