// Package jail runs a program with no privileges and no view of the host.
//
// The program is PID 1 of its own PID, mount, network, IPC, UTS and cgroup namespaces. Its user is
// shared with no other process. Its root is read-only, and holds only installed software, /dev/null,
// the devices that it is granted, and links to the files that it is handed.
//
// Go cannot run code between fork and exec, so this process's own executable is started first, and
// this package's init function takes it over. A program need only import the package.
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

	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
)

const (
	// firstUID begins a range that neither distributions nor systemd hand out. A jail's user and
	// group are this plus its pid on the host.
	firstUID = 0x7000_0000

	setupName = "paddock-jail"
	configFD  = 3
	firstFD   = 4
	filesDir  = "/files"
)

// Jail describes a program and what it may see. It is filled in, and then started once.
type Jail struct {
	// Root is the system whose installed software the jail shows.
	Root string
	// Args has the program's path inside Root first.
	Args []string
	// Dir is any directory of the host. The jail's root is mounted over it, unseen by the host.
	Dir string
	// Devices are paths of the host's character devices, which the program may open.
	Devices []string
	// MaxFileBytes bounds each file that the program writes.
	MaxFileBytes int64
	// Output takes the program's stdout and stderr.
	Output *os.File

	files []*os.File
	names []string
	owned []*os.File
}

// config is what the setup process is sent.
type config struct {
	Root, Dir    string
	Args         []string
	Devices      []string
	Names        []string
	MaxFileBytes uint64
	UID          int
}

// Pass hands f to the program, and returns its descriptor there. The jail takes over f.
func (j *Jail) Pass(name string, f *os.File) (fd int) {
	j.files, j.names = append(j.files, f), append(j.names, name)
	return firstFD + len(j.files) - 1
}

// Show is Pass for a program that wants a path. It can open the file as far as anybody may.
func (j *Jail) Show(name string, f *os.File) (path string) {
	j.Pass(name, f)
	return Path(name)
}

// Give is Show, and makes the jail's user the file's owner.
func (j *Jail) Give(name string, f *os.File) (path string) {
	j.owned = append(j.owned, f)
	return j.Show(name, f)
}

// Path is where a jail has the file of that name.
func Path(name string) string { return filesDir + "/" + name }

// Close closes the files that the jail has taken over.
func (j *Jail) Close() {
	for _, f := range j.files {
		_ = f.Close()
	}
	j.files, j.names, j.owned = nil, nil, nil
}

// Start returns a child of this process, which outlives it. The program runs only once admit has
// returned nil, so that is the time to put it in a cgroup and to record it. If the jail cannot be made,
// the process says why on Output and exits. After an error from Start, a process that is not nil is
// about to exit, and must be waited for.
func (j *Jail) Start(admit func(*pidfd.Process) error) (*pidfd.Process, error) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	defer func() { _ = null.Close() }()
	childEnd, parentEnd, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer func() { _ = parentEnd.Close() }()
	child, err := os.StartProcess("/proc/self/exe", []string{setupName}, &os.ProcAttr{
		Dir:   "/",
		Env:   []string{"GOMAXPROCS=1"}, // It has few threads to count against its cgroup.
		Files: append([]*os.File{null, j.Output, j.Output, childEnd}, j.files...),
		Sys: &syscall.SysProcAttr{
			Setsid:     true,
			Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		},
	})
	_ = childEnd.Close()
	if err != nil {
		return nil, fmt.Errorf("start a process in new namespaces: %w", err)
	}
	process, err := pidfd.Open(child.Pid)
	if err != nil {
		_ = child.Kill()
		_, waitErr := child.Wait()
		return nil, errors.Join(err, waitErr)
	}
	uid := firstUID + child.Pid
	_ = child.Release()

	for _, f := range j.owned {
		if err := f.Chown(uid, uid); err != nil {
			return process, err
		}
	}
	if err := admit(process); err != nil {
		return process, err
	}
	return process, json.NewEncoder(parentEnd).Encode(config{
		Root: j.Root, Dir: j.Dir, Args: j.Args, Devices: j.Devices, Names: j.names, MaxFileBytes: uint64(j.MaxFileBytes), UID: uid,
	})
}

// software is what a dynamically linked program needs of its system.
var software = []string{"/usr", "/lib", "/lib64", "/etc/ld.so.cache"}

// Init functions run on the main thread, which the calls that change only one thread rely on.
func init() {
	if len(os.Args) == 1 && os.Args[0] == setupName {
		fmt.Fprintln(os.Stderr, "make the jail:", setUp())
		os.Exit(1)
	}
}

// setUp builds the jail around this process, and becomes the program. It returns only on failure.
func setUp() error {
	var c config
	pipe := os.NewFile(configFD, "config")
	if err := errors.Join(json.NewDecoder(pipe).Decode(&c), pipe.Close()); err != nil {
		return fmt.Errorf("read the order: %w", err)
	}
	// A service may be exempt from the OOM killer, and a memory limit would then hang the program.
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("0"), 0)
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	if err := closeLeaked(firstFD + len(c.Names)); err != nil {
		return err
	}
	if err := enterRoot(c); err != nil {
		return err
	}
	if err := dropPrivileges(c); err != nil {
		return err
	}
	return &os.PathError{Op: "run", Path: c.Args[0], Err: syscall.Exec(c.Args[0], c.Args, nil)}
}

// closeLeaked keeps from the program any descriptor that leaked to this process.
func closeLeaked(first int) error {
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

func enterRoot(c config) error {
	const inert = unix.MS_NOSUID | unix.MS_NOEXEC
	syscall.Umask(0)
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	if err := mount("jail", c.Dir, "tmpfs", inert, "size=64k,mode=755"); err != nil {
		return err
	}
	if err := os.Chdir(c.Dir); err != nil {
		return err
	}
	if err := populate(c); err != nil {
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

// populate fills the working directory.
func populate(c config) error {
	for _, dir := range []string{"/dev", "/proc", filesDir} {
		if err := os.Mkdir("."+dir, 0o755); err != nil {
			return err
		}
	}
	for _, path := range withPrefix(software, c.Args[0]) {
		if err := mirror(filepath.Join(c.Root, path), "."+path); err != nil {
			return err
		}
	}
	for _, path := range append([]string{os.DevNull}, c.Devices...) {
		var device unix.Stat_t
		err := unix.Stat(path, &device)
		if err == nil {
			err = unix.Mknod("."+path, unix.S_IFCHR|0o666, int(device.Rdev))
		}
		if err != nil {
			return &os.PathError{Op: "add the device", Path: path, Err: err}
		}
	}
	for i, name := range c.Names {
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
func dropPrivileges(c config) error {
	if err := errors.Join(
		unix.Sethostname([]byte("jail")),
		unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}),
		unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: c.MaxFileBytes, Max: c.MaxFileBytes}),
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
	id := uintptr(c.UID)
	for _, call := range [][4]uintptr{{unix.SYS_SETGROUPS}, {unix.SYS_SETRESGID, id, id, id}, {unix.SYS_SETRESUID, id, id, id}} {
		if _, _, errno := unix.RawSyscall(call[0], call[1], call[2], call[3]); errno != 0 {
			return fmt.Errorf("become user %d: %w", c.UID, errno)
		}
	}
	// Leaving root clears the rest, unless a service manager has set the secure bits otherwise.
	var none [2]unix.CapUserData
	return os.NewSyscallError("capset", unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0]))
}
