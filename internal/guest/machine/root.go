package machine

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/machine/control"
	"github.com/paddock-rl/paddock/internal/guest/machine/share"
	"github.com/paddock-rl/paddock/internal/guest/rootfs"
)

// Where things are in init's view.
const (
	// rootDir becomes the sandbox's root. mergedDir shows the same files, and none of the mounts.
	rootDir   = "/sandbox"
	mergedDir = "/merged"

	writableDir = "/writable"
	upperDir    = writableDir + "/upper"
	workDir     = writableDir + "/work"
	spoolDir    = writableDir + "/spool"

	// ownDir is a tmpfs with the top layer, which rootfs.Prepare fills.
	ownDir = "/own"
	// layersDir has a short name, as all the layers' paths must fit in the one page of a mount's options.
	layersDir = "/l"
)

// mountRoot mounts all of the sandbox's view but /proc and the volumes. It returns rootfs.OwnPaths.
func mountRoot(config control.Config) (own []string, err error) {
	writable, disks, err := findDisks(config.LayerDisks)
	if err != nil {
		return nil, err
	}
	lower, err := mountLayers(disks)
	if err != nil {
		return nil, err
	}
	var targets []string
	for _, m := range config.Mounts {
		targets = append(targets, m.Target)
	}
	// The runtime's files are written through an overlay, so that the image's directories keep their
	// owners and modes. Its upper layer then becomes a lower one, which leaves them out of a diff.
	if err := mount("tmpfs", ownDir, "tmpfs", 0, ""); err != nil {
		return nil, err
	}
	if err := mountOverlay(lower, ownDir+"/upper", ownDir+"/work", ""); err != nil {
		return nil, err
	}
	if err := rootfs.Prepare(rootDir, rootfs.Nameserver, targets); err != nil {
		return nil, fmt.Errorf("add the runtime's files to the root: %w", err)
	}
	if own, err = rootfs.OwnPaths(rootDir, targets); err != nil {
		return nil, err
	}
	if err := unix.Unmount(rootDir, 0); err != nil {
		return nil, fmt.Errorf("unmount %s: %w", rootDir, err)
	}

	// Zeroing the inode tables would fill the host's sparse file. Discarding keeps it sparse.
	if err := mount(writable, writableDir, "ext4", unix.MS_NOATIME, "noinit_itable,discard"); err != nil {
		return nil, err
	}
	// Without redirect_dir, renaming one of the image's directories fails.
	if err := mountOverlay(append([]string{ownDir + "/upper"}, lower...), upperDir, workDir, ",redirect_dir=on,xino=on"); err != nil {
		return nil, err
	}
	if err := mount(rootDir, mergedDir, "", unix.MS_BIND, ""); err != nil {
		return nil, err
	}
	if err := mount("sysfs", rootDir+"/sys", "sysfs", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NOEXEC|unix.MS_NODEV, ""); err != nil {
		return nil, err
	}
	return own, mountDev(config.MemoryMB)
}

// mountLayers returns the layers' directories, highest first. There is at least one.
func mountLayers(disks []string) (layers []string, err error) {
	for i, disk := range disks {
		dir := layersDir + "/" + strconv.Itoa(i)
		if err := mount(disk, dir, "erofs", unix.MS_RDONLY, ""); err != nil {
			return nil, err
		}
		entries, err := os.ReadDir(dir)
		if err != nil {
			return nil, err
		}
		for j := range entries {
			layers = append(layers, dir+"/"+strconv.Itoa(j))
		}
	}
	if len(layers) == 0 {
		return []string{layersDir}, os.MkdirAll(layersDir, 0o755)
	}
	slices.Reverse(layers)
	return layers, nil
}

func mountOverlay(lower []string, upper, work, options string) error {
	if err := errors.Join(os.Mkdir(upper, 0o755), os.Mkdir(work, 0o700)); err != nil {
		return err
	}
	options = fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,index=off,metacopy=off%s", strings.Join(lower, ":"), upper, work, options)
	return mount("overlay", rootDir, "overlay", unix.MS_NOATIME, options)
}

// mountDev makes a /dev with neither the disks nor the ports.
func mountDev(memoryMB int) error {
	const dev = rootDir + "/dev"
	// Files in a tmpfs are memory that killing a command does not free, so together they must leave some.
	if err := mount("tmpfs", dev, "tmpfs", unix.MS_NOSUID, fmt.Sprintf("mode=755,size=%dm", memoryMB/4)); err != nil {
		return err
	}
	if err := mount("shm", dev+"/shm", "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, fmt.Sprintf("mode=1777,size=%dm", memoryMB/2)); err != nil {
		return err
	}
	if err := mount("devpts", dev+"/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=666,mode=620,gid=5"); err != nil {
		return err
	}
	for name, number := range map[string][2]uint32{
		"null": {1, 3}, "zero": {1, 5}, "full": {1, 7}, "random": {1, 8}, "urandom": {1, 9}, "tty": {5, 0},
	} {
		if err := unix.Mknod(dev+"/"+name, unix.S_IFCHR|0o666, int(unix.Mkdev(number[0], number[1]))); err != nil {
			return fmt.Errorf("make /dev/%s: %w", name, err)
		}
	}
	for name, target := range map[string]string{
		"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2",
	} {
		if err := os.Symlink(target, dev+"/"+name); err != nil {
			return err
		}
	}
	return nil
}

// mountVolumes serves the volumes from init, so that a call on one can end while the sandbox is frozen.
func mountVolumes(mounts []control.Mount) error {
	if len(mounts) == 0 {
		return nil
	}
	port, err := openPort(control.PortShare)
	if err != nil {
		return err
	}
	if err := os.Mkdir(spoolDir, 0o700); err != nil {
		return err
	}
	volumes := share.NewGuest(spoolDir)
	go func() { stop(fmt.Errorf("the port for volumes failed: %w", volumes.Serve(port))) }()
	for i, m := range mounts {
		// A target that lies in an earlier volume has yet to be made there.
		dir, err := securejoin.SecureJoin(rootDir, m.Target)
		if err == nil {
			err = rootfs.MakeDirs(dir)
		}
		if err == nil {
			err = volumes.Mount(i, dir, m.ReadOnly)
		}
		if err != nil {
			return fmt.Errorf("mount at %q: %w", m.Target, err)
		}
	}
	return nil
}
