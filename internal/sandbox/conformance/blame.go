package conformance

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
	"github.com/paddock-rl/paddock/internal/sandbox/procstat"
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

func killFromHost(g *Guest) { Signal(unix.SIGKILL, g.host.PIDs(g.Spec.ID)...) }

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

// RequireFinding examines a guest, whose agent is taken to be silent.
func (g *Guest) RequireFinding(cause sandbox.Cause, detail string) {
	g.host.Helper()
	finding := g.Examine(g.host.ctx)
	require.Equal(g.host, cause, finding.Cause, finding.Detail)
	require.Contains(g.host, finding.Detail, detail)
}

// AwaitSilence returns once the agent has let a call go unanswered for a second.
func (g *Guest) AwaitSilence() {
	g.host.Eventually("the agent is silent", func() bool {
		ctx, cancel := context.WithTimeout(g.host.ctx, time.Second)
		defer cancel()
		return g.Client.Forget(ctx) != nil
	})
}

// Signal signals processes on the host, some of which may have gone with others.
func Signal(signal unix.Signal, pids ...int) {
	for _, pid := range pids {
		_ = unix.Kill(pid, signal)
	}
}

// hostKillIsThePlatforms kills the host's processes that run a command. In a machine that is all of the guest.
func hostKillIsThePlatforms(h *Host) {
	g := h.Start(h.Spec())
	before := h.PIDs(g.Spec.ID)
	_, wait := g.begin("while :; do :; done")
	if h.Runtime.Info().OwnKernel {
		Signal(unix.SIGKILL, before...)
		h.RequireDeath(g, sandbox.CauseCrash)
		return
	}
	Signal(unix.SIGKILL, g.busiest())
	result, err := wait()
	require.NoError(h, err)
	require.Equal(h, 137, result.Exit.Code)
	require.Equal(h, 1, g.usage().HostKills)

	g = g.Readopt()
	require.Equal(h, 1, g.usage().HostKills)
}

// busiest waits until one of the sandbox's processes has run for longer than a start takes, and returns it.
func (g *Guest) busiest() (pid int) {
	g.host.Eventually("a process is busy", func() bool {
		pids := g.host.PIDs(g.Spec.ID)
		i := slices.IndexFunc(pids, isBusyStub)
		if i >= 0 {
			pid = pids[i]
		}
		return i >= 0
	})
	return pid
}

// isBusyStub goes by a third of a second in user mode, in a process that has one thread, as no sentry has.
func isBusyStub(pid int) bool {
	stat, _ := procstat.Read("/proc/" + strconv.Itoa(pid)) // the zero value is no stub
	return stat.Threads == 1 && stat.UserTicks > 33
}

func guestKillIsNotThePlatforms(h *Host) {
	g := h.Start(h.Spec())
	require.Equal(h, 137, g.Run(Command("kill -9 $$")).Exit.Code)
	id, wait := g.begin("touch /began; while :; do :; done")
	g.await("test -e /began")
	require.NoError(h, g.Client.Kill(h.ctx, id))
	_, err := wait()
	require.NoError(h, err)
	require.Zero(h, g.usage().HostKills)
}

// hostStopIsThePlatforms has a guest that spins, which must not pass for the cause.
func hostStopIsThePlatforms(h *Host) {
	g := h.Start(h.Spec())
	g.Sh("while :; do :; done >/dev/null 2>&1 &")
	pids := h.PIDs(g.Spec.ID)
	Signal(unix.SIGSTOP, pids...)
	defer Signal(unix.SIGCONT, pids...)
	g.AwaitSilence()
	g.RequireFinding(sandbox.CauseCrash, "the host has stopped")
}

// A real kernel shields PID 1 from signals. There the guest has the agent's next command wait for a lease
// on its program, which holds up all of the agent.
const (
	stopAgent  = "kill -STOP 1"
	blockAgent = `cp /bin/true /leased; echo 900 >/proc/sys/fs/lease-break-time; python3 -c '
import fcntl, os, signal, time
signal.signal(signal.SIGIO, signal.SIG_IGN)
fcntl.fcntl(os.open("/leased", os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_WRLCK)
open("/ready", "w")
time.sleep(900)' >/dev/null 2>&1 &`
)

func silencedAgentIsTheGuests(h *Host) {
	g := h.Start(h.Spec())
	if h.Runtime.Info().OwnKernel {
		g.Sh(blockAgent)
		g.await("test -e /ready")
		command := Command("true")
		command.Shell = []string{"/leased"}
		g.beginCommand(command)
	} else {
		g.begin(stopAgent)
	}
	g.AwaitSilence()
	g.RequireFinding(sandbox.CauseGuest, "the guest")

	h.Reopen()
	s, err := h.Runtime.Adopt(h.ctx, g.Spec.ID)
	require.NoError(h, err)
	require.Equal(h, sandbox.CauseGuest, s.Examine(h.ctx).Cause)
	require.NoError(h, s.Sleep(true))
	require.Zero(h, s.Examine(h.ctx), "a guest that sleeps is silent because the host made it so")
}

// starvedAgentIsTheGuests does not wait for a silence, which would take more of the host than a test may.
func starvedAgentIsTheGuests(h *Host) {
	spec := h.Spec()
	spec.Shape.VCPUs = 1
	g := h.Start(spec)
	g.Sh("for i in 1 2 3 4; do (while :; do :; done) >/dev/null 2>&1 & done")
	g.RequireFinding(sandbox.CauseGuest, "starved")
}
