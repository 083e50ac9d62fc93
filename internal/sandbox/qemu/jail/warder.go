package jail

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// software is what a dynamically linked program needs of its system.
var software = []string{"/usr", "/lib", "/lib64", "/etc/ld.so.cache"}

// Init functions run on the main thread, which the calls that change only one thread rely on.
func init() {
	if len(os.Args) == 1 && os.Args[0] == warderName {
		fmt.Fprintln(os.Stderr, "make the jail:", ward())
		os.Exit(1)
	}
}

// ward builds the jail around this process, and becomes the program. It returns only on failure.
func ward() error {
	var o order
	orders := os.NewFile(orderFD, "order")
	if err := errors.Join(json.NewDecoder(orders).Decode(&o), orders.Close()); err != nil {
		return fmt.Errorf("read the order: %w", err)
	}
	// A service may be exempt from the OOM killer, and a memory limit would then hang the program.
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("0"), 0)
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	if err := closeStrays(firstFD + len(o.Names)); err != nil {
		return err
	}
	if err := enterRoot(o); err != nil {
		return err
	}
	if err := dropPrivileges(o); err != nil {
		return err
	}
	return &os.PathError{Op: "run", Path: o.Args[0], Err: syscall.Exec(o.Args[0], o.Args, nil)}
}

// closeStrays keeps from the program any descriptor that leaked to us.
func closeStrays(first int) error {
	if unix.CloseRange(uint(first), math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC) == nil {
		return nil
	}
	entries, err := os.ReadDir("/proc/self/fd") // That call needs Linux 5.11.
	for _, entry := range entries {
		var fd int
		if _, err := fmt.Sscan(entry.Name(), &fd); err == nil && fd >= first {
			unix.CloseOnExec(fd)
		}
	}
	return err
}

func enterRoot(o order) error {
	const inert = unix.MS_NOSUID | unix.MS_NOEXEC
	syscall.Umask(0)
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	if err := mount("jail", o.Dir, "tmpfs", inert, "size=64k,mode=755"); err != nil {
		return err
	}
	if err := os.Chdir(o.Dir); err != nil {
		return err
	}
	if err := furnish(o); err != nil {
		return err
	}
	const procFlags = inert | unix.MS_NODEV | unix.MS_RDONLY
	err := mount("proc", "proc", "proc", procFlags, "subset=pid")
	if errors.Is(err, unix.EINVAL) { // The option needs Linux 5.8.
		err = mount("proc", "proc", "proc", procFlags, "")
	}
	if err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return os.NewSyscallError("pivot_root", err)
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return os.NewSyscallError("unmount the host's root", err)
	}
	return errors.Join(os.Chdir("/"), mount("", "/", "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|inert, ""))
}

// furnish fills the working directory.
func furnish(o order) error {
	for _, dir := range []string{"/dev", "/proc", filesDir} {
		if err := os.Mkdir("."+dir, 0o755); err != nil {
			return err
		}
	}
	for _, path := range withPrefix(software, o.Args[0]) {
		if err := mirror(filepath.Join(o.Root, path), "."+path); err != nil {
			return err
		}
	}
	for _, path := range append([]string{os.DevNull}, o.Devices...) {
		var device unix.Stat_t
		err := unix.Stat(path, &device)
		if err == nil {
			err = unix.Mknod("."+path, unix.S_IFCHR|0o666, int(device.Rdev))
		}
		if err != nil {
			return &os.PathError{Op: "add the device", Path: path, Err: err}
		}
	}
	for i, name := range o.Names {
		if err := os.Symlink(fmt.Sprint("/proc/self/fd/", firstFD+i), "."+Path(name)); err != nil {
			return err
		}
	}
	return nil
}

// withPrefix adds a program that is installed elsewhere, as in /opt/x/bin, with its libraries and data.
func withPrefix(paths []string, program string) []string {
	prefix := filepath.Dir(filepath.Dir(program))
	for _, path := range []string{program, filepath.Join(prefix, "lib"), filepath.Join(prefix, "lib64"), filepath.Join(prefix, "share")} {
		if !slices.ContainsFunc(paths, func(shown string) bool { return strings.HasPrefix(path+"/", shown+"/") }) {
			paths = append(slices.Clip(paths), path)
		}
	}
	return paths
}

// mirror shows a file, directory or link read-only, if it exists.
func mirror(source, target string) error {
	info, err := os.Lstat(source)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	if err == nil {
		err = os.MkdirAll(filepath.Dir(target), 0o755)
	}
	switch {
	case err != nil:
	case info.Mode()&os.ModeSymlink != 0:
		link, err := os.Readlink(source)
		if err != nil {
			return err
		}
		return os.Symlink(link, target)
	case info.IsDir():
		err = os.Mkdir(target, 0o755)
	default:
		err = os.WriteFile(target, nil, 0o644)
	}
	if err != nil {
		return err
	}
	if err := mount(source, target, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	return mount("", target, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV, "")
}

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return &os.PathError{Op: "mount", Path: target, Err: err}
	}
	return nil
}

// dropPrivileges changes this thread alone, which is the one that exec keeps.
func dropPrivileges(o order) error {
	if err := errors.Join(
		unix.Sethostname([]byte("jail")),
		unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}),
		unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: o.MaxFileBytes, Max: o.MaxFileBytes}),
		unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0),
	); err != nil {
		return fmt.Errorf("set limits: %w", err)
	}
	for capability := uintptr(0); ; capability++ {
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); errors.Is(err, unix.EINVAL) {
			break
		} else if err != nil {
			return fmt.Errorf("drop capabilities: %w", err)
		}
	}
	id := uintptr(o.UID)
	for _, call := range [][4]uintptr{{unix.SYS_SETGROUPS}, {unix.SYS_SETRESGID, id, id, id}, {unix.SYS_SETRESUID, id, id, id}} {
		if _, _, errno := unix.RawSyscall(call[0], call[1], call[2], call[3]); errno != 0 {
			return fmt.Errorf("become user %d: %w", o.UID, errno)
		}
	}
	// Leaving root clears the rest, unless a service manager has set the secure bits otherwise.
	var none [2]unix.CapUserData
	return os.NewSyscallError("capset", unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0]))
}
