package conformance

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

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
