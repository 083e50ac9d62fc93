package conformance

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

// watchedOrNot makes a check that a death has the same cause whether the runtime that made the
// sandbox is watching, one that adopted it is, or none is. The killer may not use the sandbox's handle.
func watchedOrNot(cause sandbox.Cause, killer func(*Guest)) func(*Host) {
	return func(h *Host) {
		g := h.Start(h.Spec())
		snapshot := g.Save()
		killer(g)
		h.RequireDeath(g, cause)
		<-g.Client.Done()
		require.NoError(h, g.Kill(h.ctx))
		require.Equal(h, cause, g.Death().Cause, "Kill changed the cause")

		g = h.Restore(g.Spec, snapshot)
		require.NoError(h, g.Client.Close())
		h.Reopen()
		g = h.Adopt(g.Spec)
		killer(g)
		h.RequireDeath(g, cause)
		require.NoError(h, g.Kill(h.ctx))

		g = h.Restore(g.Spec, snapshot)
		h.Reopen()
		killer(g)
		// A machine that has stopped may stay until somebody asks why.
		h.Eventually("the guest has ended", func() bool { return g.Client.Err() != nil || h.Runtime.Info().OwnKernel && g.isStill() })
		for range 2 {
			s, err := h.Runtime.Adopt(h.ctx, g.Spec.ID)
			require.NoError(h, err)
			h.RequireDeath(s, cause)
			h.Reopen()
		}
	}
}

// killInit has a second way, since a real kernel shields PID 1 from its own namespace's signals.
func killInit(g *Guest) { g.begin("kill -9 1; prlimit --pid 1 --cpu=0:0") }

func killFromHost(g *Guest) {
	for _, pid := range g.host.PIDs(g.Spec.ID) {
		_ = unix.Kill(pid, unix.SIGKILL) // It may have gone with one before it.
	}
}

func (g *Guest) memoryLimitFile() string {
	return g.host.ControlFile(g.Spec.ID, "memory.limit_in_bytes", "memory.max")
}

// starve sets a limit of which the agent knows nothing, and has the guest pass it with memory that no
// kill gives back.
func (g *Guest) starve(limitFile string) {
	roomMB := 96
	if g.host.Runtime.Info().OwnKernel {
		roomMB = int(g.usage().MemoryBytes>>20) + 16
	}
	require.NoError(g.host, os.WriteFile(limitFile, fmt.Append(nil, roomMB<<20), 0))
	fill := fmt.Sprintf("head -c %dM /dev/zero >>/dev/shm/fill", roomMB)
	g.host.Eventually("the sandbox is starved", func() bool {
		_, wait := g.begin(fill)
		_, err := wait()
		return err != nil
	})
}

func starveSandbox(g *Guest) { g.starve(g.memoryLimitFile()) }

// starveNode puts the limit on the cgroup above the sandbox's, which stands for the node.
func starveNode(g *Guest) {
	dir, name := filepath.Split(g.memoryLimitFile())
	g.starve(filepath.Join(dir, "..", name))
}
