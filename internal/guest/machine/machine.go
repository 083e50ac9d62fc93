// Package machine is PID 1 of a microVM. It makes, inside the guest's kernel, the sandbox that gVisor
// would be: a root of layers, limits, and the agent as PID 1 of namespaces of its own.
//
// Init stays outside that sandbox, in the initramfs, with the disks and the control port. So it can
// freeze the sandbox, and runs on while that is frozen or out of memory. None of this protects the host,
// which trusts nothing in the machine.
package machine

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/machine/control"
)

// Run returns only if the process is not a machine's init. Any other failure stops the machine.
func Run() error {
	// Anywhere else, this would mount over a host's directories and then reboot it.
	_, noProc := os.Stat("/proc/self")
	switch {
	case os.Getpid() == 1 && os.Args[0] == enterName:
		return enter(os.Args[1:])
	case os.Getpid() == 1 && os.Args[0] == control.InitPath && noProc != nil:
		stop(leaveKernelNamespace())
	case os.Getpid() == 1 && os.Args[0] == serveName && noProc != nil:
		stop(serve())
	}
	return errors.New("only a microVM's kernel may run this program")
}

// stop says why on the console, where the host finds it even if no driver is running, and resets the machine.
func stop(why error) {
	fmt.Fprintf(os.Stderr, "\n%s%s\n", control.StopPrefix, strings.ReplaceAll(why.Error(), "\n", "; "))
	_ = unix.IoctlSetInt(unix.Stderr, unix.TCSBRK, 1) // waits until the line has been sent
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
	os.Exit(1) // The kernel then panics, which does as well.
}

// machine answers the host. Its fields are set by Start, and never change again.
type machine struct {
	random int
	// own lists the paths that are left out of a diff. It is nil until the sandbox runs.
	own []string
	// unconfined says why the sandbox can open the disk, if it can. Its list of changes would then mean nothing.
	unconfined error
	// tried is set by the first Start, which leaves too much behind for a second.
	tried bool
}

func serve() error {
	unix.Umask(0)
	if err := mountKernel(); err != nil {
		return err
	}
	if err := loadModules(); err != nil {
		return err
	}
	random, err := unix.Open("/dev/urandom", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open /dev/urandom: %w", err)
	}
	port, err := openPort(control.PortControl)
	if err != nil {
		return err
	}
	return fmt.Errorf("the control port failed: %w", control.Serve(port, &machine{random: random}))
}

func (m *machine) Start(config control.Config) error {
	if m.tried {
		return errors.New("the machine has been started before")
	}
	m.tried = true
	own, err := mountRoot(config)
	if err != nil {
		return err
	}
	if err := mountVolumes(config.Mounts); err != nil {
		return err
	}
	if err := setUpSystem(config); err != nil {
		return err
	}
	if err := makeCgroups(config); err != nil {
		return err
	}
	m.unconfined = denyDevices()
	if err := startAgent(config); err != nil {
		return err
	}
	m.own = own
	return nil
}

var errNotStarted = errors.New("the machine has not been started")

func (m *machine) Freeze() error {
	if m.own == nil {
		return errNotStarted
	}
	return freeze()
}

func (m *machine) Unfreeze() error {
	if m.own == nil {
		return errNotStarted
	}
	return writeSetting(sandboxCgroup+"/cgroup.freeze", "0")
}

func (m *machine) Diff(w io.Writer) error {
	if m.own == nil {
		return errNotStarted
	}
	return writeDiff(w, upperDir, mergedDir, m.own)
}

func (m *machine) Changes(w io.Writer) error {
	if m.own == nil {
		return errNotStarted
	}
	if m.unconfined != nil {
		return m.unconfined
	}
	return writeChanges(w, upperDir, mergedDir, m.own)
}

// Refresh must force the reseed: the kernel would otherwise take up new entropy only within a minute.
func (m *machine) Refresh(now time.Time, seed []byte) error {
	clock := unix.NsecToTimespec(now.UnixNano())
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &clock); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	// This is a struct rand_pool_info: bits of entropy, a length and the bytes.
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(seed)))
	info = append(binary.NativeEndian.AppendUint32(info, uint32(len(seed))), seed...)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(m.random), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info[0])))
	if errno == 0 {
		_, _, errno = unix.Syscall(unix.SYS_IOCTL, uintptr(m.random), unix.RNDRESEEDCRNG, 0)
	}
	if errno != 0 {
		return fmt.Errorf("reseed the random generator: %w", errno)
	}
	return nil
}

const (
	// deviceLimit is far more than a device takes to appear on a busy host.
	deviceLimit = 30 * time.Second
	devicePoll  = 2 * time.Millisecond
)

// mount makes the mount point if need be.
func mount(source, target, kind string, flags uintptr, options string) error {
	err := os.MkdirAll(target, 0o755)
	if err == nil {
		err = unix.Mount(source, target, kind, flags, options)
	}
	if errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("the guest's kernel lacks the file system %s", kind)
	} else if err != nil {
		return fmt.Errorf("mount %s (%s) at %s: %w", source, kind, target, err)
	}
	return nil
}

func mountKernel() error {
	for _, m := range [][2]string{{"devtmpfs", "/dev"}, {"proc", "/proc"}, {"sysfs", "/sys"}, {"cgroup2", cgroupRoot}} {
		if err := mount(m[0], m[1], m[0], 0, ""); err != nil {
			return err
		}
	}
	return nil
}

// loadModules then removes them, since the initramfs is memory.
func loadModules() error {
	entries, err := os.ReadDir(control.ModulesDir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		fd, err := unix.Open(filepath.Join(control.ModulesDir, entry.Name()), unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err == nil {
			err = unix.FinitModule(fd, "", 0)
			_ = unix.Close(fd)
		}
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("load the kernel module %s: %w", strings.TrimLeft(entry.Name(), "0123456789-"), err)
		}
	}
	return os.RemoveAll(control.ModulesDir)
}

// findDevices waits for the devices of a class whose attribute has each of the values, and returns their
// paths in that order. It polls, since a port gets its name some time after the kernel has announced it.
func findDevices(class, attribute, driver string, values ...string) ([]string, error) {
	for deadline := time.Now().Add(deviceLimit); ; time.Sleep(devicePoll) {
		found := map[string]string{}
		entries, _ := os.ReadDir("/sys/class/" + class)
		for _, entry := range entries {
			value, err := os.ReadFile(filepath.Join("/sys/class", class, entry.Name(), attribute))
			if path := "/dev/" + entry.Name(); err == nil && unix.Access(path, unix.F_OK) == nil {
				found[strings.TrimSpace(string(value))] = path
			}
		}
		var paths []string
		for len(paths) < len(values) && found[values[len(paths)]] != "" {
			paths = append(paths, found[values[len(paths)]])
		}
		if len(paths) == len(values) {
			return paths, nil
		}
		if time.Now().After(deadline) {
			return nil, fmt.Errorf("no device %q appeared within %v: the guest's kernel needs ACPI, virtio_mmio and %s, built in or under modules/", values[len(paths)], deviceLimit, driver)
		}
	}
}

// openPort opens a virtio-serial port. It never ends, as long as the host keeps its side connected.
func openPort(name string) (*os.File, error) {
	paths, err := findDevices("virtio-ports", "name", "virtio_console", name)
	if err != nil {
		return nil, err
	}
	return os.OpenFile(paths[0], os.O_RDWR, 0)
}

// findDisks returns the writable disk, and those of the layers.
func findDisks(layerDisks int) (writable string, layers []string, err error) {
	serials := []string{control.WritableDisk}
	for i := range layerDisks {
		serials = append(serials, control.LayerDisk(i))
	}
	paths, err := findDevices("block", "serial", "virtio_blk", serials...)
	if err != nil {
		return "", nil, err
	}
	return paths[0], paths[1:], nil
}
