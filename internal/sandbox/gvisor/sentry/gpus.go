package sentry

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/sentry/devices/nvproxy"
	"gvisor.dev/gvisor/pkg/sentry/devices/nvproxy/nvconf"
	"gvisor.dev/gvisor/runsc/boot"
)

// gpus is what gVisor's nvproxy needs of the host.
type gpus struct {
	// devices holds the sandbox's own device files, and no others. nvproxy opens only what is in there.
	devices  *directory
	driver   nvconf.DriverVersion
	settings *nvconf.HostSettings
}

// GPUDrivers lists the versions of NVIDIA's driver that nvproxy supports.
func GPUDrivers() []nvconf.DriverVersion {
	nvproxy.Init()
	return nvproxy.SupportedDrivers()
}

// findGPUs asks the host's driver for its version and settings, unless version is given.
func findGPUs(devices []specs.LinuxDevice, version string) (g *gpus, err error) {
	for _, device := range devices {
		var info unix.Stat_t
		if unix.Stat(device.Path, &info) != nil || info.Mode&unix.S_IFMT != unix.S_IFCHR {
			return nil, fmt.Errorf("the node has no device %s: load NVIDIA's kernel modules, nvidia-uvm too", device.Path)
		}
	}
	g = &gpus{
		devices: &directory{
			flags: unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NOEXEC, hasMounts: true,
			mount: func(at string) error { return mountDevices(at, devices) },
		},
		settings: new(nvconf.HostSettings),
	}
	if version == "" {
		if version, err = nvconf.HostDriverVersion(); err == nil {
			g.settings, err = nvconf.GetHostSettings(nvconf.HostSettingsOptions{})
		}
		if err != nil {
			return nil, fmt.Errorf("ask NVIDIA's driver about itself: %w", err)
		}
	}
	g.driver, err = nvconf.DriverVersionFrom(version)
	return g, err
}

func mountDevices(at string, devices []specs.LinuxDevice) error {
	if err := unix.Mount("devices", at, "tmpfs", 0, "mode=755"); err != nil {
		return fmt.Errorf("mount a directory for the GPUs: %w", err)
	}
	for _, device := range devices {
		target := filepath.Join(at, filepath.Base(device.Path))
		if err := errors.Join(os.WriteFile(target, nil, 0o600), unix.Mount(device.Path, target, "", unix.MS_BIND, "")); err != nil {
			return fmt.Errorf("mount the device %s: %w", device.Path, err)
		}
	}
	return nil
}

func (g *gpus) lend(args *boot.Args) (err error) {
	args.NvidiaDriverVersion, args.NvidiaHostSettings = g.driver, g.settings
	args.DevGoferFD, err = serveDirectory(g.devices.fd)
	return err
}
