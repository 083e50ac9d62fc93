package sentry

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
)

// fileCapabilities let the sentry act on the guest's files for any of the guest's users. They are runsc's.
const fileCapabilities = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_DAC_READ_SEARCH | 1<<unix.CAP_FOWNER | 1<<unix.CAP_FSETID

// addressMap is the one file that gVisor opens by name while it builds its kernel.
const addressMap = "/proc/self/maps"

// A directory is one of the host's that the sentry keeps a descriptor of, and can reach nothing above.
type directory struct {
	// mount mounts the directory at a path.
	mount func(at string) error
	// flags are the restrictions of that mount.
	flags uintptr
	// hasMounts says that mount puts others under the directory, which must stay there.
	hasMounts bool
	// fd is set by enterJail.
	fd int
}

func hostDirectory(path string, flags uintptr) *directory {
	return &directory{flags: flags | unix.MS_NODEV, mount: func(at string) error {
		if err := unix.Mount(path, at, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("mount %s: %w", path, err)
		}
		return nil
	}}
}

// jail is a process that has left the host's file systems.
type jail struct {
	// seal gives up the capabilities that making the jail took. It must be called before the guest runs,
	// and is safe to repeat.
	seal func() error
}

// enterJail opens the directories, and then makes an empty read-only tmpfs the root of the mount namespace.
//
// Each directory gets a mount of its own, which is detached along with the old root. That leaves it
// with no parent, so ".." leads nowhere from its descriptor.
func enterJail(profile protocol.Profile, directories []*directory) (jail, error) {
	// The working directory is not needed again and holds no source, so the mount points can cover it.
	scratch, err := unix.Getwd()
	if err != nil {
		return jail{}, err
	}
	if err := unix.Mount("", "/", "", unix.MS_PRIVATE|unix.MS_REC, ""); err != nil {
		return jail{}, fmt.Errorf("make the mounts private: %w", err)
	}
	if err := unix.Mount("scratch", scratch, "tmpfs", 0, "mode=700"); err != nil {
		return jail{}, fmt.Errorf("mount a tmpfs: %w", err)
	}
	for i, d := range directories {
		if err := d.open(filepath.Join(scratch, strconv.Itoa(i))); err != nil {
			return jail{}, err
		}
	}
	// Systrap wants only the parts of the address map that never change, so a copy will do. KVM follows it
	// as it changes, and has the real one until the seal.
	liveMap := profile.Platform == protocol.KVM
	if err := pivotToEmptyRoot(filepath.Join(scratch, "root"), liveMap); err != nil {
		return jail{}, err
	}
	for _, d := range directories {
		if err := d.checkDetached(); err != nil {
			return jail{}, err
		}
	}
	unix.Umask(0) // The guest's own has been applied to every mode that reaches the host.

	j := jail{seal: sync.OnceValue(func() error {
		if liveMap {
			return errors.Join(unix.Unmount(addressMap, unix.MNT_DETACH), keepCapabilities(fileCapabilities))
		}
		return keepCapabilities(fileCapabilities | 1<<unix.CAP_SYS_PTRACE)
	})}
	if liveMap {
		return j, nil
	}
	// Systrap forks its first stub while the kernel is built, and the stub must not inherit more than this.
	return j, j.seal()
}

func (d *directory) open(at string) error {
	if err := os.Mkdir(at, 0o700); err != nil {
		return err
	}
	if err := d.mount(at); err != nil {
		return err
	}
	// A remount replaces the flags, and what the source's own mount forbids must stay forbidden.
	var source unix.Statfs_t
	if err := unix.Statfs(at, &source); err != nil {
		return err
	}
	inherited := uintptr(source.Flags) & (unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC)
	err := unix.Mount("", at, "", unix.MS_REMOUNT|unix.MS_BIND|d.flags|inherited, "")
	from := unix.AT_FDCWD
	if err == nil && d.hasMounts {
		// Detaching would take them apart. This copy stays whole for as long as it is open, which is for ever.
		from, err = unix.OpenTree(from, at, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
		at = "."
	}
	if err == nil {
		d.fd, err = unix.Openat(from, at, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	}
	if err != nil {
		return fmt.Errorf("restrict a mount: %w", err)
	}
	return nil
}

func (d *directory) checkDetached() error {
	var self, parent unix.Stat_t
	if err := unix.Fstat(d.fd, &self); err != nil {
		return err
	}
	// Some kernels refuse the look-up, which is as good.
	if unix.Fstatat(d.fd, "..", &parent, 0) == nil && (self.Dev != parent.Dev || self.Ino != parent.Ino) {
		return errors.New("this kernel leaves a detached mount joined to its parent")
	}
	return nil
}

func pivotToEmptyRoot(root string, liveMap bool) error {
	const restricted = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	if err := errors.Join(os.Mkdir(root, 0o700), unix.Mount("sentry", root, "tmpfs", restricted, "mode=755")); err != nil {
		return fmt.Errorf("mount an empty root: %w", err)
	}
	mapCopy := filepath.Join(root, addressMap)
	text, err := os.ReadFile(addressMap)
	if err == nil {
		err = errors.Join(os.MkdirAll(filepath.Dir(mapCopy), 0o755), os.WriteFile(mapCopy, text, 0o444))
	}
	if err == nil && liveMap {
		err = unix.Mount(addressMap, mapCopy, "", unix.MS_BIND, "")
	}
	if err != nil {
		return fmt.Errorf("keep %s: %w", addressMap, err)
	}
	if err := unix.Mount("", root, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|restricted, ""); err != nil {
		return fmt.Errorf("make the root read-only: %w", err)
	}
	// With "." twice, the old root ends up on top of the new one, from where it can be unmounted.
	if err = os.Chdir(root); err == nil {
		err = unix.PivotRoot(".", ".")
	}
	if err != nil {
		return fmt.Errorf("pivot into the empty root: %w", err)
	}
	return unix.Unmount(".", unix.MNT_DETACH)
}

// keepCapabilities gives up all others for good. Capabilities belong to threads, so each call is made on all.
func keepCapabilities(kept uint64) error {
	for capability := range uintptr(64) {
		// The kernel refuses the numbers past its last capability.
		if held, err := unix.PrctlRetInt(unix.PR_CAPBSET_READ, capability, 0, 0, 0); err != nil || held == 0 || kept&(1<<capability) != 0 {
			continue
		}
		if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability, 0); errno != 0 {
			return fmt.Errorf("drop capability %d: %w", capability, errno)
		}
	}
	header := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	sets := new([2]unix.CapUserData)
	if err := unix.Capget(header, &sets[0]); err != nil {
		return err
	}
	for i := range sets {
		held := sets[i].Permitted & uint32(kept>>(32*i))
		sets[i] = unix.CapUserData{Permitted: held, Effective: held}
	}
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(header)), uintptr(unsafe.Pointer(sets)), 0); errno != 0 {
		return fmt.Errorf("drop capabilities: %w", errno)
	}
	return nil
}
