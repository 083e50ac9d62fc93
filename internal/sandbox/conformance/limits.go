package conformance

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

func allocate(mb int) string { return fmt.Sprintf(`python3 -c 'b = b"x" * (%d << 20)'`, mb) }

// requireMemoryShown allows a guest with a kernel of its own to see that kernel's memory too.
func (g *Guest) requireMemoryShown() {
	shown, want := g.number("awk '/MemTotal/ {print $2}' /proc/meminfo")>>10, g.Spec.Shape.MemoryMB
	most := want * 11 / 10
	if g.host.Runtime.Info().OwnKernel {
		most += 64
	}
	require.Between(g.host, shown, want*9/10, most)
}

func memoryLimit(h *Host) {
	g := h.Start(h.Spec())
	g.Sh("sleep 900 &")
	limit := g.Spec.Shape.MemoryMB
	for range scaled(h, 3, 1) {
		before := g.usage()
		result := g.Run(Command(allocate(2 * limit)))
		require.Equal(h, 137, result.Exit.Code)
		require.True(h, result.Exit.OOMKilled || g.usage().OOMKills > before.OOMKills)
	}
	g.Sh("pgrep -x sleep")
	g.Sh(allocate(limit * 85 / 100))
	require.Zero(h, g.usage().NodeOOMKills)
	require.Zero(h, g.usage().HostKills)

	require.Contains(h, g.fails(fmt.Sprintf("dd if=/dev/zero of=/dev/shm/full bs=1M count=%d", 2*limit)), "No space")
}

func cpuLimit(h *Host) {
	spec := h.Spec()
	spec.Shape.VCPUs = 1
	g := h.Start(spec)
	require.NoError(h, g.SetWeight(5000))
	g.Sh("for i in 1 2 3 4; do (while :; do :; done) & done")
	start, before := time.Now(), g.usage()
	var used time.Duration
	h.Eventually("the loops have used some CPU", func() bool {
		now := g.usage()
		require.LessOrEqual(h, before.CPUUser, now.CPUUser)
		require.LessOrEqual(h, before.CPUSystem, now.CPUSystem)
		used = now.CPU() - before.CPU()
		return used > 1500*time.Millisecond
	})
	// The kernel enforces the cap in periods, and two of them may be cut by the measurement.
	require.Less(h, used, time.Since(start)+300*time.Millisecond)
}

func forkBomb(h *Host) {
	spec := h.Spec()
	spec.Shape.Processes, spec.Shape.VCPUs = 64, 1
	g, neighbour := h.Start(spec), h.Start(h.Spec())
	limit, err := os.ReadFile(h.ControlFile(spec.ID, "pids.max"))
	require.NoError(h, err)
	tasks, err := strconv.Atoi(strings.TrimSpace(string(limit)))
	require.NoError(h, err)
	require.Less(h, tasks, 1000)

	require.Between(h, g.number(`python3 -c '
import os
n = 0
try:
    while n < 1000:
        os.posix_spawn("/bin/sleep", ["sleep", "900"], {})
        n += 1
except BlockingIOError:
    print(n)'`), 48, 64)
	require.NoError(h, g.Client.KillAll(h.ctx))

	g.Sh("bomb() { bomb | bomb & }; bomb 2>/tmp/refusals &")
	h.Eventually("the bomb meets the limit", func() bool {
		body, size, err := g.Client.ReadFile(h.ctx, guest.File{Path: "/tmp/refusals"}, 64<<20)
		return err == nil && body.Close() == nil && size > 0
	})
	require.Equal(h, "alive", neighbour.Sh("echo alive"))
	require.NoError(h, g.Client.KillAll(h.ctx))
	require.Equal(h, "alive", g.Sh("echo alive"))
}

func diskLimit(h *Host) {
	g := h.Start(h.Spec())
	for _, g := range []*Guest{g, h.Restore(g.Spec, g.Save())} {
		for _, path := range []string{"/full", "/tmp/full"} {
			require.Contains(h, g.fails("dd if=/dev/zero bs=1M count=1024 >"+path), "No space")
			require.Between(h, g.number("stat -c %s "+path), g.Spec.Shape.DiskMB<<20*4/5, g.Spec.Shape.DiskMB<<20*6/5)
			g.Sh("rm " + path)
		}
		require.Zero(h, g.usage().NodeDiskErrors)
	}

	// Files are on disk, and do not count as memory.
	spec := h.Spec()
	spec.Shape.MemoryMB, spec.Shape.DiskMB, spec.Shape.Processes = scaled(h, 96, 64), 512, 32
	g = h.Boot(spec)
	g.Sh(fmt.Sprintf("dd if=/dev/zero of=/tmp/large bs=1M count=%d", scaled(h, 320, 96)))
	require.Zero(h, g.usage().OOMKills)
	g.Sh("truncate -s " + scaled(h, "320M", "8M") + " /tmp/large")
	require.NoError(h, g.Diff(h.ctx, io.Discard))
	g.Sh("test -s /tmp/large")
}

// grow is a script in which a process of that name takes so much memory, and then makes /tmp/NAME and sleeps.
// It is slow enough for a guard in the guest to come before the host's limit.
func grow(name string, mb int) string {
	return fmt.Sprintf(`perl -e '$0 = "%s"; for (1..%d) { push @held, "x" x (1 << 20); select(undef, undef, undef, 0.002) }
		open(F, ">/tmp/$0"); sleep'`, name, mb)
}

func memoryVictims(h *Host) {
	g := h.Start(h.Spec())
	limit := g.Spec.Shape.MemoryMB
	const detached = " >/dev/null 2>&1 &"

	// The daemon is the largest when the memory runs out, and the command is next.
	g.Sh(grow("server", limit*2/3) + detached + " until [ -e /tmp/server ]; do sleep 0.1; done")
	result := g.Run(Command(grow("hog", 2*limit)))
	require.True(h, result.Exit.OOMKilled)
	require.Equal(h, []string{"server"}, result.OOMVictims)

	// This one dies between commands, and its parent collects it.
	g.Sh("(until [ -e /tmp/go ]; do sleep 0.1; done; " + grow("leak", 2*limit) + ")" + detached)
	g.write("/tmp/go", "")
	h.Eventually("the daemon is killed", func() bool {
		busy, err := g.Client.Busy(h.ctx)
		require.NoError(h, err)
		return !busy
	})
	require.Equal(h, guest.Result{OOMVictims: []string{"leak"}}, g.Run(Command("true")))
	require.Zero(h, g.Run(Command("true")))
}

// Disk is a small file system that a check may fill.
type Disk struct {
	host *Host
	dir  string
}

const roomyMB = 1024

func (h *Host) mountDisk(dir string) Disk {
	require.NoError(h, unix.Mount("test", dir, "tmpfs", 0, fmt.Sprintf("size=%dm", roomyMB)))
	return Disk{h, dir}
}

// OwnDisk opens the runtime again on a Disk. It must precede the first sandbox.
func (h *Host) OwnDisk() Disk {
	require.NoError(h, h.Runtime.Close())
	disk := h.mountDisk(h.Dir)
	h.Cleanup(func() {
		defer func() { _ = unix.Unmount(h.Dir, unix.MNT_DETACH) }()
		disk.Free()
		h.killAll()
	})
	h.Runtime = h.open(h.Dir)
	return disk
}

// Leave shrinks the disk until it has only so much room.
func (d Disk) Leave(mb int) {
	var stat unix.Statfs_t
	require.NoError(d.host, unix.Statfs(d.dir, &stat))
	d.resize(int(stat.Blocks-stat.Bfree)*int(stat.Bsize) + mb<<20)
}

// Free undoes Leave.
func (d Disk) Free() { d.resize(roomyMB << 20) }

func (d Disk) resize(bytes int) {
	require.NoError(d.host, unix.Mount("", d.dir, "", unix.MS_REMOUNT, fmt.Sprint("size=", bytes)))
}

// DiskErrors returns Usage.NodeDiskErrors.
func (g *Guest) DiskErrors() int { return g.usage().NodeDiskErrors }

// FullVolumeIsThePlatforms is a check for the runtimes that count Usage.NodeDiskErrors, which runsc does not.
func FullVolumeIsThePlatforms(h *Host) {
	dir := h.TempDir()
	volume := h.mountDisk(dir)
	h.Cleanup(func() { require.NoError(h, unix.Unmount(dir, unix.MNT_DETACH)) })
	spec := h.Spec()
	spec.Mounts = []sandbox.Mount{{Source: dir, Target: "/volume"}}
	g := h.Boot(spec)
	volume.Leave(1)

	// No node could be sure to have room for these.
	g.fails("dd if=/dev/zero of=/volume/large bs=1M seek=1024 count=2")
	g.fails("fallocate -l 1T /volume/larger")
	require.Zero(h, g.DiskErrors())

	require.NoError(h, os.Remove(dir+"/large"))
	require.Contains(h, g.fails("head -c 2M /dev/zero >/volume/file"), "No space")
	require.Less(h, 0, g.DiskErrors())
	require.Less(h, 0, g.Readopt().DiskErrors())
}
