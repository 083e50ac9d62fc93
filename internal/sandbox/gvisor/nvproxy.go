package gvisor

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/paddock-rl/paddock/internal/guest/rootfs"
)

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
