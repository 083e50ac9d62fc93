package sentry

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/control/server"
	"gvisor.dev/gvisor/pkg/fd"
	"gvisor.dev/gvisor/pkg/sentry/hostmm"
	"gvisor.dev/gvisor/pkg/sentry/platform/platformdesc"
	"gvisor.dev/gvisor/runsc/boot"
	"gvisor.dev/gvisor/runsc/specutils"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
)

// host is all that a sentry takes from the host before it confines itself.
type host struct {
	// filesystems are the guest's root, and then its bind mounts in the order of the spec.
	filesystems []*directory
	// descriptors is /proc/self/fd, through which gVisor opens a file again in another mode.
	descriptors *directory
	// gpus is nil for a sandbox that has none.
	gpus *gpus

	// writableLayer is a file with no name, in which gVisor keeps what the guest writes.
	writableLayer int
	exitMark      *os.File
	// snapshot has the files of protocol.SnapshotFiles, or is nil for a boot.
	snapshot []*os.File
	// device is /dev/kvm on that platform. A restore builds the platform again, from restoreDevice.
	device        *fd.FD
	restoreDevice *os.File

	hugePages boot.HostTHP
	memory    uint64
}

func openHost(cfg protocol.Config, nvidiaDriver string) (h *host, err error) {
	if err := shedInheritance(); err != nil {
		return nil, err
	}
	h = &host{
		filesystems: []*directory{hostDirectory(cfg.Spec.Root.Path, unix.MS_RDONLY)},
		descriptors: hostDirectory("/proc/self/fd", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NOEXEC),
	}
	for _, m := range cfg.Spec.Mounts {
		if m.Type != "bind" {
			continue
		}
		flags := uintptr(unix.MS_NOSUID)
		if slices.Contains(m.Options, "ro") {
			flags |= unix.MS_RDONLY
		}
		h.filesystems = append(h.filesystems, hostDirectory(m.Source, flags))
	}
	if cfg.Profile.GPUs {
		if h.gpus, err = findGPUs(cfg.Spec.Linux.Devices, nvidiaDriver); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(h.makeFiles(), h.openSnapshot(cfg.Snapshot), h.openPlatform(cfg.Profile.Platform)); err != nil {
		return nil, err
	}
	// A kernel without these files has no huge pages, and gVisor takes the empty values to mean that.
	h.hugePages.ShmemEnabled, _ = hostmm.ReadTransparentHugepageEnum("shmem_enabled")
	h.hugePages.Defrag, _ = hostmm.ReadTransparentHugepageEnum("defrag")
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return nil, err
	}
	h.memory = info.Totalram * uint64(info.Unit)
	return h, nil
}

// shedInheritance undoes what Nomad may have passed down through the driver: descriptors that were left open
// across exec, groups, and immunity to the OOM killer, without which a sandbox at its limit could hang.
func shedInheritance() error {
	open, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return err
	}
	for _, entry := range open {
		number, _ := strconv.Atoi(entry.Name())
		// All that this process has opened itself is closed on exec.
		flags, err := unix.FcntlInt(uintptr(number), unix.F_GETFD, 0)
		if number > protocol.StderrFD && err == nil && flags&unix.FD_CLOEXEC == 0 {
			_ = unix.Close(number)
		}
	}
	if groups, _ := os.Getgroups(); len(groups) > 0 {
		if err := syscall.Setgroups(nil); err != nil {
			return fmt.Errorf("leave the driver's groups: %w", err)
		}
	}
	// This fails only where the driver has been made an easier victim than that, which does no harm.
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("0"), 0)
	return nil
}

// makeFiles makes the sentry's files in its working directory.
func (h *host) makeFiles() (err error) {
	if h.exitMark, err = os.Create(protocol.ExitMark); err != nil {
		return err
	}
	const layerName = "writable-layer"
	if h.writableLayer, err = unix.Open(layerName, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600); err != nil {
		return fmt.Errorf("make the writable layer: %w", err)
	}
	if err := os.Remove(layerName); err != nil {
		return err
	}
	socket, err := server.CreateSocket(protocol.ControlSocket)
	if err != nil {
		return fmt.Errorf("make the control socket: %w", err)
	}
	return renumber(socket, controlFD)
}

func renumber(from, to int) error {
	return errors.Join(unix.Dup3(from, to, unix.O_CLOEXEC), unix.Close(from))
}

func (h *host) openSnapshot(dir string) error {
	if dir == "" {
		return nil
	}
	for _, name := range protocol.SnapshotFiles {
		file, err := os.Open(filepath.Join(dir, name))
		if err != nil {
			return err
		}
		h.snapshot = append(h.snapshot, file)
	}
	return nil
}

// openPlatform must follow openSnapshot.
func (h *host) openPlatform(name string) error {
	platform, err := platformdesc.Lookup(name)
	if err != nil {
		return err
	}
	if h.device, err = platform.OpenDevice(""); err != nil {
		return fmt.Errorf("gVisor's platform %q cannot run on this node: %w", name, err)
	}
	if h.device == nil || h.snapshot == nil {
		return nil
	}
	second, err := platform.OpenDevice("")
	if err != nil {
		return err
	}
	h.restoreDevice = second.ReleaseToFile(name)
	return nil
}

func (h *host) directories() []*directory {
	all := append([]*directory{h.descriptors}, h.filesystems...)
	if h.gpus != nil {
		all = append(all, h.gpus.devices)
	}
	return all
}

// writable returns a descriptor on each file system that the guest can write to. The directories must be open.
func (h *host) writable() []int {
	fds := []int{h.writableLayer}
	for _, d := range h.filesystems {
		if d.flags&unix.MS_RDONLY == 0 {
			fds = append(fds, d.fd)
		}
	}
	return fds
}

// lend fills in gVisor's arguments. The directories must be open.
func (h *host) lend(args *boot.Args, cfg protocol.Config) error {
	if err := renumber(h.descriptors.fd, procSelfFD); err != nil {
		return err
	}
	args.ControllerFD, args.ProcSelfFD, args.Device = controlFD, procSelfFD, h.device
	args.HostTHP, args.TotalHostMem = h.hugePages, h.memory
	for _, d := range h.filesystems {
		connection, err := serveDirectory(d.fd)
		if err != nil {
			return err
		}
		args.GoferFDs = append(args.GoferFDs, connection)
		args.GoferMountConfs = append(args.GoferMountConfs, specutils.GoferMountConf{Lower: specutils.Lisafs})
	}
	root := &args.GoferMountConfs[0]
	root.Upper, root.Size = specutils.AnonOverlay, fmt.Sprintf("%dm", cfg.DiskMB)
	args.GoferFilestoreFDs = []int{h.writableLayer}
	if h.gpus != nil {
		return h.gpus.lend(args)
	}
	return nil
}
