package instance

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/cpu"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// leastCredit is the least withheld time that is worth a call to the agent.
const leastCredit = 50 * time.Millisecond

// SetWeight changes the sandbox's share of a busy CPU.
func (inst *Instance) SetWeight(weight int) error { return inst.sandbox.SetWeight(weight) }

// Withheld returns for how long other work on the node has kept the sandbox from the CPU. No timeout counts that time.
func (inst *Instance) Withheld() time.Duration { return inst.cpu.Withheld() }

// Grade gives the sandbox the CPU first; see cpu.Account.Grade.
func (inst *Instance) Grade(weight int, running bool) (done func() (starved bool), err error) {
	return inst.cpu.Grade(inst.life, weight, running)
}

// WantsCPU reports whether the guest wants the CPU for most of the next moment. It has the CPU first meanwhile, and
// then returns to weight, since on a busy node a guest that only polls waits as much as one that works.
func (inst *Instance) WantsCPU(weight int) bool {
	const moment = 200 * time.Millisecond
	if inst.Asleep() {
		return false
	}
	done, err := inst.Grade(weight, true)
	if err != nil {
		return false
	}
	defer done()
	before, err := inst.sandbox.Demand()
	if err != nil {
		return false
	}
	began := time.Now()
	_ = clock.Sleep(inst.life, moment) // a sandbox that has ended has no demand
	after, err := inst.sandbox.Demand()
	wanted := after.Ran + after.Waited - before.Ran - before.Waited
	return err == nil && wanted > time.Since(began)*3/4
}

// ExpectTimeouts says that the guest may have background processes with timeouts. The agent keeps those, so
// from now on it is told of withheld time.
func (inst *Instance) ExpectTimeouts() { inst.cpuGuest.timed.Store(true) }

// cpuGuest is the sandbox as its CPU account sees it. It passes withheld time on to the agent.
type cpuGuest struct {
	sandbox.Sandbox
	power *power
	timed atomic.Bool
	// credit is withheld time that the agent has yet to be told of, and due says that it is worth a call.
	credit atomic.Int64
	due    chan struct{}
}

func (g *cpuGuest) Activity() cpu.Activity {
	switch state := g.power.state(); {
	case state.stopped():
		return cpu.Stopped
	case state.inUse && g.timed.Load():
		return cpu.Timed
	default:
		return cpu.Awake
	}
}

func (g *cpuGuest) Credit(withheld time.Duration) {
	if !g.timed.Load() {
		return
	}
	credit := time.Duration(g.credit.Add(int64(withheld)))
	if credit < leastCredit {
		return
	}
	select {
	case g.due <- struct{}{}:
	default:
	}
}

func (g *cpuGuest) sendCredit(life context.Context, agent *guest.Client) {
	for {
		select {
		case <-life.Done():
			return
		case <-g.due:
		}
		// The agent of an earlier release refuses, and the watchdog finds one that is silent.
		_ = agent.GiveBack(life, time.Duration(g.credit.Swap(0)))
	}
}
