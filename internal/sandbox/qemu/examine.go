package qemu

import (
	"context"
	"os"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

const (
	// examineLimit is how long QEMU gets to say whether its machine runs.
	examineLimit = 10 * time.Second
	// volumeLimit is how long the host may take over one request for a volume before it counts as stuck.
	volumeLimit = 3 * time.Second
)

func (b *qemuSandbox) Examine(ctx context.Context) sandbox.Death {
	b.Still.Lock()
	defer b.Still.Unlock()
	if b.alive() != nil || b.Asleep.Load() {
		return sandbox.Death{}
	}
	if _, err := os.Stat(b.Path(frozenMark)); err == nil {
		return state.PlatformFault("the guest was left frozen after a snapshot")
	}
	return b.diagnose(ctx)
}

// diagnose looks for a fault in each thing that the host gives a machine: its CPUs, its disk and its volumes.
// If all are well, the cause lies inside. It does not ask the guest, whose root can make its kernel say anything.
func (b *qemuSandbox) diagnose(ctx context.Context) sandbox.Death {
	threads := state.Observe(ctx, b.record.Cgroup)
	switch {
	case len(threads.Stopped) > 0:
		return state.PlatformFault("the host has stopped QEMU")
	case threads.Stuck:
		return state.PlatformFault("QEMU is frozen, or stuck on the node's disk")
	case b.volumes != nil && b.volumes.LongestWait() > volumeLimit:
		return state.PlatformFault("a volume does not answer")
	}
	ctx, cancel := context.WithTimeout(ctx, examineLimit)
	defer cancel()
	var machine struct{ Status string }
	switch err := b.monitor.Call(ctx, "query-status", nil, &machine); {
	case err != nil:
		return state.PlatformFault("QEMU does not answer")
	case machine.Status == statusDiskFull || b.diskErrors.count.Load() > 0:
		return state.PlatformFault("the node's disk was full")
	case machine.Status == "shutdown" || machine.Status == "guest-panicked":
		return state.GuestFault("the guest stopped its machine")
	case machine.Status != "running":
		return state.PlatformFault("QEMU has stopped the machine: " + state.OneLine(machine.Status))
	case threads.Running > 0:
		return state.GuestFault("the guest keeps its machine busy, and has starved its agent or hung its kernel")
	default:
		return state.GuestFault("the machine runs and waits for nothing on the host, so the guest has blocked its agent or halted its kernel")
	}
}
