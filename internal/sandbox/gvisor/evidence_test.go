package gvisor_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
)

func python(script string) string { return "python3 -c '" + script + "'" }

// writes are the ways to put so many bytes, in $n, on the writable layer.
var writes = map[string]string{
	"large writes": "dd if=/dev/zero of=/tmp/f bs=1M count=$n iflag=count_bytes",
	"small writes": "head -c $n /dev/zero >/tmp/f",
	"fallocate":    "fallocate -l $n /tmp/f",
	"a short write": python(`import os
n = int(os.environ["n"])
assert os.write(os.open("/tmp/f", os.O_WRONLY | os.O_CREAT), bytes(n)) == n`),
	"a mapping": python(`import mmap, os
n, f = int(os.environ["n"]), os.open("/tmp/f", os.O_RDWR | os.O_CREAT)
os.ftruncate(f, n)
m = mmap.mmap(f, n)
for i in range(0, n, 4096): m[i] = 1`),
	"a read into a mapping": python(`import mmap, os
n, f = int(os.environ["n"]), os.open("/tmp/f", os.O_RDWR | os.O_CREAT)
os.ftruncate(f, n)
m, zero = memoryview(mmap.mmap(f, n)), open("/dev/urandom", "rb", 0)
for i in range(0, n, 1 << 20): zero.readinto(m[i:i + (1 << 20)])`),
}

func TestFullNodeDiskIsCountedAndOwnLimitIsNot(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	disk := h.OwnDisk()
	for name, write := range writes {
		spec := h.Spec()
		spec.Shape.DiskMB = 16
		g := h.Boot(spec)
		require.NotZero(t, g.Run(conformance.Command("export n=$((20 << 20)); "+write)).Exit.Code, name)
		require.Zero(t, g.DiskErrors(), name)
		require.NoError(t, g.Kill(h.Context()))

		g = h.Boot(h.Spec())
		disk.Leave(6)
		// The file is gone again by the time that anybody looks.
		result, err := g.Client.Run(h.Context(), conformance.Command("export n=$((12 << 20)); "+write+"; s=$?; rm /tmp/f; exit $s"))
		if err != nil {
			h.RequireDeath(g, sandbox.CauseCrash)
		} else {
			require.NotZero(t, result.Exit.Code, name)
			require.Positive(t, g.DiskErrors(), name)
		}
		disk.Free()
		require.NoError(t, g.Kill(h.Context()))
	}
}

func TestFullNodeDiskOutlastsARestartAndExplainsADeath(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	disk := h.OwnDisk()
	g := h.Boot(h.Spec())
	g = h.Restore(g.Spec, g.Save())
	disk.Leave(0)
	// This copies the image's file to the writable layer.
	require.NotZero(t, g.Run(conformance.Command("chmod 700 /bin/bash")).Exit.Code)
	disk.Free()
	g = g.Readopt()
	require.Positive(t, g.DiskErrors())
	provoke(h, g, "kill -9 1")
	h.RequireDeath(g, sandbox.CauseCrash)
}

func TestFullVolumeIsOurs(t *testing.T) {
	t.Parallel()
	conformance.FullVolumeIsThePlatforms(conformance.NewHost(t, open))
}

func TestBusErrorOfTheGuestsOwnIsNotOurs(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	g := h.Boot(h.Spec())
	result := g.Run(conformance.Command(python(`import ctypes, os
mmap = ctypes.CDLL(None).mmap
mmap.restype = ctypes.c_void_p
ctypes.string_at(mmap(None, 1 << 20, 1, 1, os.open("/etc/passwd", os.O_RDONLY), 0) + 65536, 8)`)))
	require.Equal(t, 128+int(unix.SIGBUS), result.Exit.Code)
	require.Zero(t, g.DiskErrors())
}

// stubsOf knows a sandbox's stubs and their workers by their having one thread.
func stubsOf(h *conformance.Host, id string) []int {
	return slices.DeleteFunc(h.PIDs(id), func(pid int) bool {
		threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		return len(threads) != 1
	})
}

const useEveryStub = "yes | cat | cat | cat | cat | head -c 1M >/dev/null; test \"${PIPESTATUS[*]}\" = '141 141 141 141 141 0'"

// The stubs are the one that forks the others, the agent's, and those that wait in the pool.
func TestLossOfAnyStubIsOurs(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	for victim := 0; ; victim++ {
		g := h.Boot(h.Spec())
		g.Sh("/bin/true | /bin/true")
		stubs := stubsOf(h, g.Spec.ID)
		if victim >= len(stubs) {
			return
		}
		conformance.Signal(unix.SIGKILL, stubs[victim])
		result, err := g.Client.Run(h.Context(), conformance.Command(useEveryStub))
		if err != nil {
			h.RequireDeath(g, sandbox.CauseCrash)
		} else {
			usage, err := g.Usage()
			require.NoError(t, err)
			require.True(t, usage.HostKills > 0 || result.Exit.Code == 0, "stub %d of %d: %s", victim, len(stubs), result.Stderr)
		}
		require.NoError(t, g.Kill(h.Context()))
	}
}

// The guest shares its address space with its stub, and %gs leads to the stub's own data.
func TestStubThatTheGuestCrashesIsNotOurs(t *testing.T) {
	onBothEngines(t, func(t *testing.T, h *conformance.Host) {
		g := h.Boot(h.Spec())
		result := g.Run(conformance.Command(python(`import ctypes, mmap
code = mmap.mmap(-1, 4096, prot=7)
code.write(bytes.fromhex("65 48 c7 04 25 00 00 00 00 00 00 00 00  0f 0b"))  # movq $0, %gs:0; ud2
ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()`)))
		require.Equal(t, 137, result.Exit.Code)
		g.Sh("true")
		usage, err := g.Usage()
		require.NoError(t, err)
		require.Zero(t, usage.HostKills)
	})
}

func TestStoppedStubIsOurs(t *testing.T) {
	onBothEngines(t, func(t *testing.T, h *conformance.Host) {
		g := h.Boot(h.Spec())
		conformance.Signal(unix.SIGSTOP, stubsOf(h, g.Spec.ID)...)
		g.AwaitSilence()
		g.RequireFinding(sandbox.CauseCrash, "stubs")
	})
}

func TestSilenceAloneIsNotTheGuests(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	g := h.Boot(h.Spec())
	g.Sh("sleep 900 >/dev/null 2>&1 & kill -STOP $!")
	// On a busy host the threads of a sandbox that has just run may still wait for a CPU.
	h.Eventually("nothing shows the guest's hand", func() bool {
		finding := g.Examine(h.Context())
		return finding.Cause == sandbox.CauseCrash && strings.Contains(finding.Detail, "nothing shows")
	})
}

// The agent waits for each child until that has run its program, and this guest stops one before then.
func TestAgentBlockedByTheGuestIsTheGuests(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	g := h.Boot(h.Spec())
	g.Sh("(until test -e /go; do :; done; while :; do kill -STOP -1; done) >/dev/null 2>&1 &")
	require.NoError(t, g.Client.WriteFile(h.Context(), guest.File{Path: "/go"}, strings.NewReader("")))
	h.Eventually("the agent is blocked", func() bool {
		ctx, cancel := context.WithTimeout(h.Context(), 100*time.Millisecond)
		defer cancel()
		_, _ = g.Client.Run(ctx, conformance.Command("true"))
		return g.Examine(h.Context()) == sandbox.Death{Cause: sandbox.CauseGuest, Detail: "the guest keeps its agent waiting in clone"}
	})
}

func TestGuestCannotReachTheAgentsChannelOrMemory(t *testing.T) {
	onBothEngines(t, func(t *testing.T, h *conformance.Host) {
		g := h.Boot(h.Spec())
		require.Empty(t, g.Sh(`for f in /proc/1/fd/* /proc/1/mem; do (exec <$f && echo $f); (exec 9>>$f && echo $f); done; true`))
		// These are ptrace(PTRACE_ATTACH, 1) and pidfd_getfd(pidfd_open(1), 4).
		require.Equal(t, "-1 -1", g.Sh(python(`import ctypes
c = ctypes.CDLL(None)
print(c.ptrace(16, 1, 0, 0), c.syscall(438, c.syscall(434, 1, 0), 4, 0))`)))
	})
}
