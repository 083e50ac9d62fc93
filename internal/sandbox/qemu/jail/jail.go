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
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
)

const (
	// firstUID begins a range that neither distributions nor systemd hand out. A jail's user and
	// group are this plus its pid on the host.
	firstUID = 0x7000_0000

	warderName = "paddock-jail"
	orderFD    = 3
	firstFD    = 4
	filesDir   = "/files"
)

// Cell describes a jail. It is filled in, and then started once.
type Cell struct {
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

// order is what the warder is told.
type order struct {
	Root, Dir    string
	Args         []string
	Devices      []string
	Names        []string
	MaxFileBytes uint64
	UID          int
}

// Pass hands f to the program, and returns its descriptor there. The cell takes over f.
func (c *Cell) Pass(name string, f *os.File) (fd int) {
	c.files, c.names = append(c.files, f), append(c.names, name)
	return firstFD + len(c.files) - 1
}

// Show is Pass for a program that wants a path. It can open the file as far as anybody may.
func (c *Cell) Show(name string, f *os.File) (path string) {
	c.Pass(name, f)
	return Path(name)
}

// Give is Show, and makes the jail's user the file's owner.
func (c *Cell) Give(name string, f *os.File) (path string) {
	c.owned = append(c.owned, f)
	return c.Show(name, f)
}

// Path is where a jail has the file of that name.
func Path(name string) string { return filesDir + "/" + name }

// Close closes the files that the cell has taken over.
func (c *Cell) Close() {
	for _, f := range c.files {
		_ = f.Close()
	}
	c.files, c.names, c.owned = nil, nil, nil
}

// Start returns a child of this process, which outlives it. The program runs only once admit has
// returned nil, so that is the time to put it in a cgroup and to record it. If the jail cannot be made,
// the process says why on Output and exits. After an error from Start, a process that is not nil is
// about to exit, and must be waited for.
func (c *Cell) Start(admit func(*pidfd.Process) error) (*pidfd.Process, error) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	defer func() { _ = null.Close() }()
	theirs, ours, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer func() { _ = ours.Close() }()
	child, err := os.StartProcess("/proc/self/exe", []string{warderName}, &os.ProcAttr{
		Dir:   "/",
		Env:   []string{"GOMAXPROCS=1"}, // It has few threads to count against its cgroup.
		Files: append([]*os.File{null, c.Output, c.Output, theirs}, c.files...),
		Sys: &syscall.SysProcAttr{
			Setsid:     true,
			Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		},
	})
	_ = theirs.Close()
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

	for _, f := range c.owned {
		if err := f.Chown(uid, uid); err != nil {
			return process, err
		}
	}
	if err := admit(process); err != nil {
		return process, err
	}
	return process, json.NewEncoder(ours).Encode(order{
		Root: c.Root, Dir: c.Dir, Args: c.Args, Devices: c.Devices, Names: c.names, MaxFileBytes: uint64(c.MaxFileBytes), UID: uid,
	})
}
