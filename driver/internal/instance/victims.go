package instance

import (
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Victims completes the agent's list of the processes outside a command that were killed for memory. The agent
// cannot see the kills that the host makes at the sandbox's limit, and the host only counts them. So a kill since
// the last result that neither the list nor the command's own end explains is of an unknown process.
func (b *Instance) Victims(named []string, commandKilled bool, now sandbox.Usage) []string {
	explained := int64(len(named))
	if commandKilled {
		explained++
	}
	kills := int64(now.OOMKills)
	for seen := b.oomKills.Load(); kills > seen; seen = b.oomKills.Load() {
		counted := b.oomKills.CompareAndSwap(seen, kills)
		if counted && kills-seen > explained {
			return append(named, guest.UnknownVictim)
		}
	}
	return named
}

// ForgetVictims keeps an adopted sandbox's earlier kills from being reported a second time.
func (b *Instance) ForgetVictims() { b.oomKills.Store(int64(b.Usage().OOMKills)) }
