package machine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/machine/control"
)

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
