package instance

import (
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Gauge is what a sandbox has used, by the host's count.
type Gauge struct {
	sandbox.Usage
	// Slept counts from Open.
	Slept  time.Duration
	Asleep bool
}

// counters keeps the latest reading of a sandbox's counters.
type counters struct {
	mu   sync.Mutex
	last sandbox.Usage
	// finalFor is the start of the sleep during which last was read. The counters do not change while that lasts.
	finalFor time.Time
}

// read takes the start of the present sleep, or zero for a sandbox that is awake.
func (c *counters) read(sb sandbox.Sandbox, asleepSince time.Time) sandbox.Usage {
	c.mu.Lock()
	last, final := c.last, !asleepSince.IsZero() && c.finalFor.Equal(asleepSince)
	c.mu.Unlock()
	if final {
		return last
	}
	usage, err := sb.Usage()
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil {
		c.finalFor = asleepSince
		if usage.CPU() >= c.last.CPU() { // or else a later reading has overtaken this one
			c.last = usage
		}
	}
	return c.last
}

// Gauge never wakes the sandbox, and reads the counters of a sleeping one only once. When they have gone it repeats the last ones.
func (inst *Instance) Gauge() Gauge {
	usage := inst.counters.read(inst.sandbox, inst.power.state().asleepSince)
	state := inst.power.state()
	return Gauge{Usage: usage, Slept: state.sleptFor, Asleep: state.asleep}
}

// Usage returns the host's counters, or zeros once they are gone.
func (inst *Instance) Usage() sandbox.Usage {
	usage, err := inst.sandbox.Usage()
	if err != nil {
		return sandbox.Usage{}
	}
	return usage
}

// Victims completes the agent's list of the processes outside a command that were killed for memory. The agent
// cannot see the kills that the host makes at the sandbox's limit, and the host only counts them. So a kill since
// the last result that neither the list nor the command's own end explains is of an unknown process.
func (inst *Instance) Victims(named []string, commandKilled bool, now sandbox.Usage) []string {
	explained := int64(len(named))
	if commandKilled {
		explained++
	}
	kills := int64(now.OOMKills)
	for seen := inst.oomKills.Load(); kills > seen; seen = inst.oomKills.Load() {
		counted := inst.oomKills.CompareAndSwap(seen, kills)
		if counted && kills-seen > explained {
			return append(named, guest.UnknownVictim)
		}
	}
	return named
}

// ForgetVictims keeps an adopted sandbox's earlier kills from being reported a second time.
func (inst *Instance) ForgetVictims() { inst.oomKills.Store(int64(inst.Usage().OOMKills)) }
