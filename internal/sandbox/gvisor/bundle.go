package gvisor

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/paddock-rl/paddock/internal/guest/rootfs"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

// MinMemoryMB is the least Shape.MemoryMB in which a sandbox can start.
const MinMemoryMB = 64

// capabilities are Docker's, and four that the agent keeps from commands: with those it sets limits and addresses,
// and makes the private view. They hold inside the sentry, and mean nothing to the host.
var capabilities = []string{
	"CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL", "CAP_MKNOD",
	"CAP_NET_BIND_SERVICE", "CAP_NET_RAW", "CAP_SETFCAP", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID", "CAP_SYS_CHROOT",
	"CAP_NET_ADMIN", "CAP_SYS_RESOURCE", "CAP_SYS_ADMIN", "CAP_WAKE_ALARM",
}

// agentEnv spares the agent's start some dozens of system calls, which are dear under gVisor. No command
// inherits it. Without HOME, gVisor would read the image's /etc/passwd.
var agentEnv = []string{
	"HOME=/root", "GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1,containermaxprocs=0,updatemaxprocs=0,decoratemappings=0",
}

// checkSpec returns spec with its mounts in the form that gVisor wants.
func checkSpec(spec sandbox.Spec) (sandbox.Spec, error) {
	switch spec, err := state.CheckSpec(spec); {
	case err != nil:
		return spec, err
	case spec.Shape.MemoryMB < MinMemoryMB:
		return spec, fmt.Errorf("memory is %d MB, and gVisor needs at least %d", spec.Shape.MemoryMB, MinMemoryMB)
	case len(spec.Layers) > maxLayers:
		return spec, fmt.Errorf("the root has %d layers, and at most %d can be mounted: merge some", len(spec.Layers), maxLayers)
	default:
		return spec, checkGPUs(spec.GPUs)
	}
}

func within(name, dir string) bool {
	return name == dir || strings.HasPrefix(name, dir) && name[len(dir)] == '/'
}

// hostMemory is the cgroup's limit. Beyond the guest's memory it allows for the sentry, for page tables,
// and for what a command can take before the agent notices and kills it. Each guest process costs the host
// another half a megabyte that the guest does not see.
func hostMemory(shape sandbox.Shape) int64 {
	return int64(shape.MemoryMB+shape.MemoryMB/32+128+min(shape.Processes, shape.MemoryMB)/2) << 20
}

func hostLimits(spec sandbox.Spec) cgroup.Limits {
	return cgroup.Limits{
		CPUs:        spec.Shape.VCPUs,
		Weight:      spec.Weight,
		MemoryBytes: hostMemory(spec.Shape),
		// A guest process costs the host a stub with two threads or more, and a thread in the sentry.
		Tasks: 128 + 16*spec.Shape.VCPUs + 4*spec.Shape.Processes,
	}
}

// bundle describes the guest to gVisor. tasks bounds the processes and threads of each of its users together.
func bundle(spec sandbox.Spec, root string, tasks int) *specs.Spec {
	mounts := []specs.Mount{
		{Destination: "/proc", Type: "proc"},
		{Destination: "/sys", Type: "sysfs", Options: []string{"ro", "nosuid", "noexec"}},
		{Destination: "/dev", Type: "tmpfs"},
		{Destination: "/dev/pts", Type: "devpts"},
		// Shared memory counts as the guest's, and killing a command does not free it.
		{Destination: "/dev/shm", Type: "tmpfs", Options: []string{"nosuid", "mode=1777", fmt.Sprintf("size=%dm", spec.Shape.MemoryMB/2)}},
	}
	if !slices.Contains(targets(spec.Mounts), "/tmp") {
		// gVisor puts an unbounded tmpfs on an empty /tmp unless a mount names it, and skips a type that it does not know.
		mounts = append(mounts, specs.Mount{Destination: "/tmp", Type: "unmounted"})
	}
	for _, m := range spec.Mounts {
		access := "rw"
		if m.ReadOnly {
			access = "ro"
		}
		mounts = append(mounts, specs.Mount{Destination: m.Target, Source: m.Source, Type: "bind", Options: []string{"bind", "nosuid", access}})
	}
	const openFiles = 1 << 16
	return &specs.Spec{
		Version:  specs.Version,
		Hostname: rootfs.Hostname,
		Root:     &specs.Root{Path: root},
		Mounts:   mounts,
		Process: &specs.Process{
			Args:         []string{agentPath, "--memory-mb", strconv.Itoa(spec.Shape.MemoryMB), "--processes", strconv.Itoa(tasks)},
			Cwd:          "/",
			Env:          agentEnv,
			Capabilities: &specs.LinuxCapabilities{Bounding: capabilities, Effective: capabilities, Permitted: capabilities},
			Rlimits:      []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: openFiles, Hard: openFiles}},
		},
		Linux: &specs.Linux{Devices: gpuDevices(spec.GPUs)},
	}
}

const (
	// nvidiaMajor and controlMinor are fixed by NVIDIA's driver. nvidia-uvm has a major of the sentry's choice.
	nvidiaMajor  = 195
	controlMinor = 255
)

// gpuFile is a GPU's on the host and in the guest: nvproxy cannot rename one.
func gpuFile(minor int) string { return fmt.Sprintf("/dev/nvidia%d", minor) }

func checkGPUs(gpus []int) error {
	for _, minor := range gpus {
		if minor < 0 || minor >= controlMinor-1 {
			return fmt.Errorf("%s is not the device file of a GPU", gpuFile(minor))
		}
	}
	return nil
}

// gpuDevices lists all that nvproxy can open. A guest can make the file of another GPU, but not open it.
func gpuDevices(gpus []int) []specs.LinuxDevice {
	if len(gpus) == 0 {
		return nil
	}
	devices := []specs.LinuxDevice{
		{Path: "/dev/nvidiactl", Type: "c", Major: nvidiaMajor, Minor: controlMinor},
		{Path: "/dev/nvidia-uvm", Type: "c"},
	}
	for _, minor := range gpus {
		devices = append(devices, specs.LinuxDevice{Path: gpuFile(minor), Type: "c", Major: nvidiaMajor, Minor: int64(minor)})
	}
	return devices
}

// makeDeviceTargets leaves nothing in the root's /dev but an empty file for each device. runsc's gofer mounts
// the host's devices on those, and serves that directory to nvproxy.
func makeDeviceTargets(root string, gpus []int) error {
	if len(gpus) == 0 {
		return nil
	}
	dev := filepath.Join(root, "dev")
	if err := os.RemoveAll(dev); err != nil {
		return err
	}
	if err := rootfs.MakeDirs(dev); err != nil {
		return err
	}
	for _, device := range gpuDevices(gpus) {
		// Without a descriptor, which a fork could hold while the root is made read-only.
		if err := syscall.Mknod(filepath.Join(root, device.Path), syscall.S_IFREG, 0); err != nil {
			return fmt.Errorf("make %s: %w", device.Path, err)
		}
	}
	return nil
}

// checkDevices looks into the gofer, since runsc starts a sandbox all the same when a device cannot be mounted.
func (b *gvisorSandbox) checkDevices() error {
	for _, device := range gpuDevices(b.record.GPUs) {
		info, err := os.Lstat(fmt.Sprintf("/proc/%d/root%s", b.record.Gofer.PID, device.Path))
		if err != nil {
			return fmt.Errorf("check the sandbox's devices: %w", err)
		}
		if info.Mode()&fs.ModeCharDevice == 0 {
			return fmt.Errorf("the node has no device %s: load NVIDIA's kernel modules, nvidia-uvm too", device.Path)
		}
	}
	return nil
}
