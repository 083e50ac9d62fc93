// Package sentry runs gVisor's kernel as a library, in one process for each sandbox.
//
// runsc needs a command, a gofer, a sentry and their helpers to do the same. Here one process does it all:
//
//  1. It opens everything that it will ever need from the host (host.go).
//  2. It moves into an empty root and gives up its capabilities (confine.go).
//  3. It builds gVisor's kernel, and loads the seccomp filter that the driver has passed it (filter.go).
//  4. Only then does it load the guest's first program, or read a snapshot.
//
// From then on it answers the driver's calls (control.go) until the guest's PID 1 has ended.
package sentry

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"time"

	"gvisor.dev/gvisor/pkg/cpuid"
	"gvisor.dev/gvisor/pkg/log"
	"gvisor.dev/gvisor/pkg/metric"
	"gvisor.dev/gvisor/pkg/ring0"
	"gvisor.dev/gvisor/pkg/urpc"
	"gvisor.dev/gvisor/runsc/boot"
	"gvisor.dev/gvisor/runsc/boot/sentryapi"
	"gvisor.dev/gvisor/runsc/config"
	"gvisor.dev/gvisor/runsc/flag"
	"gvisor.dev/gvisor/runsc/starttime"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/imagefs"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
)

// GVisorVersion is the version of the module that this program was built with.
func GVisorVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, module := range info.Deps {
			if module.Path == "gvisor.dev/gvisor" {
				return module.Version
			}
		}
	}
	return "unknown"
}

// Run is protocol.CommandRun. It returns when the guest has ended, and the process must then exit.
// nvidiaDriver replaces the version that the host's driver reports, for tests that have no GPU.
func Run(nvidiaDriver string) error {
	// Anywhere else, confining this process would change mounts that others use.
	if os.Getpid() != 1 {
		return errors.New("a sandbox must be started by the driver, as PID 1 of new namespaces")
	}
	var cfg protocol.Config
	driver := os.NewFile(protocol.DriverFD, "driver")
	if err := json.NewDecoder(driver).Decode(&cfg); err != nil {
		return fmt.Errorf("read the driver's request: %w", err)
	}
	counted, err := openCounters()
	if err != nil {
		return err
	}
	log.SetLevel(log.Warning)
	log.SetTarget(&stubWatch{killed: &counted.killedStubs, judged: map[int]bool{}})
	// Each of these would read a file at its first use, and under the filter that is fatal.
	time.Local = time.UTC
	starttime.Get()
	cpuid.Initialize()
	ring0.InitDefault()
	disk := &diskWatch{errors: &counted.diskErrors, limit: uint64(cfg.DiskMB) << 20}
	if err := errors.Join(adjustSyscalls(cfg, disk), disk.watchFaults()); err != nil {
		return err
	}

	h, err := openHost(cfg, nvidiaDriver)
	if err != nil {
		return err
	}
	loader, err := newLoader(cfg, h)
	if err != nil {
		return err
	}
	disk.disks = h.writable()
	if err := start(loader, h); err != nil {
		return err
	}
	calibrateClocks(kernelOf(loader))
	debug.SetGCPercent(100) // The driver starts us with the collector off, since nearly all of a start's heap stays.
	if err := serveControl(loader, cfg.ID); err != nil {
		return err
	}
	if _, err := driver.Write([]byte{1}); err != nil {
		return fmt.Errorf("the driver has gone: %w", err)
	}
	_ = driver.Close()

	loader.WaitExit()
	_, err = h.exitMark.WriteString("the guest has ended\n")
	return err
}

// settings returns runsc's configuration, with its defaults for all that is not set here.
func settings(profile protocol.Profile) (*config.Config, error) {
	flags := flag.NewFlagSet("runsc", flag.ContinueOnError)
	config.RegisterFlags(flags)
	conf, err := config.NewFromFlags(flags)
	if err != nil {
		return nil, err
	}
	conf.Platform = profile.Platform
	conf.Network = config.NetworkNone
	conf.NVProxy = profile.GPUs
	conf.AllowSUID = true
	conf.SystrapDisableFastPath = true // See spinning.
	conf.TarTimestampResolution = config.TarTimestampNanoseconds
	// The driver has compared what matters. The sources of mounts differ by design.
	conf.RestoreSpecValidation = config.RestoreSpecValidationIgnore
	// gVisor would compile its filter again. Ours is the same one, and is loaded at the same moment.
	conf.DisableSeccomp = true
	return conf, nil
}

// guestCPUs is at least two where the node has them, as under runsc, since some programs do not work with one.
func guestCPUs(cfg protocol.Config) int { return min(max(cfg.VCPUs, 2), runtime.NumCPU()) }

// newLoader confines the process, and builds a kernel that has no guest yet.
func newLoader(cfg protocol.Config, h *host) (*boot.Loader, error) {
	conf, err := settings(cfg.Profile)
	if err != nil {
		return nil, err
	}
	jail, err := enterJail(cfg.Profile, h.directories())
	if err != nil {
		return nil, fmt.Errorf("confine the sentry: %w", err)
	}
	args := boot.Args{
		ID: cfg.ID, Spec: cfg.Spec, Conf: conf,
		NumCPU:   guestCPUs(cfg),
		TotalMem: uint64(cfg.MemoryMB) << 20,
		StdioFDs: []int{protocol.StdinFD, protocol.StdoutFD, protocol.StderrFD},

		PinRingFD: -1, CPUDMALatencyFD: -1, DevGoferFD: -1, ExecFD: -1, PodInitConfigFD: -1, RootfsUpperTarFD: -1,
	}
	if err := h.lend(&args, cfg); err != nil {
		return nil, err
	}
	loader, err := boot.New(args)
	if err != nil {
		return nil, fmt.Errorf("build gVisor's kernel: %w", err)
	}
	imagefs.Install(kernelOf(loader).VFS())
	loader.PreSeccompCallback = func(int) {
		// gVisor gives this call no way to fail, and would go on to run the guest.
		if err := errors.Join(jail.seal(), loadFilter(cfg.Profile, cfg.Filter)); err != nil {
			fmt.Fprintln(os.Stderr, "paddock-sentry: confine the sentry:", err)
			os.Exit(1)
		}
	}
	return loader, metric.Initialize()
}

// start boots the guest, or restores it from the host's snapshot.
func start(loader *boot.Loader, h *host) error {
	go func() {
		loader.WaitForStartSignal()
		_ = loader.Run() // The call below returns the same error.
	}()
	manager, restoring := managerOf(loader), h.snapshot != nil
	network := sentryapi.CreateLinksAndRoutesArgs{LoopbackLinks: []sentryapi.LoopbackLink{sentryapi.DefaultLoopbackLink}, IsRestore: restoring}
	if err := manager.SetNetworkArgs(&network, nil); err != nil {
		return fmt.Errorf("add the loopback device: %w", err)
	}
	if !restoring {
		return manager.StartRoot(new(string), nil)
	}
	options := sentryapi.RestoreOpts{FilePayload: urpc.FilePayload{Files: h.snapshot}, HavePagesFile: true}
	if h.restoreDevice != nil {
		options.Files, options.HaveDeviceFile = append(options.Files, h.restoreDevice), true
	}
	defer options.Close()
	return manager.Restore(&options, new(sentryapi.RestoreReply))
}
