// Package qemu runs sandboxes as microVMs, each with a kernel of its own.
//
// A sandbox is one QEMU process, in a jail and a cgroup of its own. It has disks and serial ports, and
// no network device. All else is kept in the state directory, so that a later process can adopt it:
//
//	boot/           the kernel and the initramfs
//	disks/          read-only images of layers, unless Config.Disks is set
//	sandboxes/ID/   the record, the writable disk, the memory's base, the ports' FIFOs and the monitor's socket
package qemu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/disk"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/memory"
)

// Name is what a job's config calls this runtime.
const Name = "qemu"

// Config says where a Runtime finds its programs and keeps its state.
type Config struct {
	// Cgroup names the parent of the sandboxes' cgroups, for Runtimes that share one. By default each Dir has its own.
	Cgroup string
	// Root is the system in which QEMU is installed, with its libraries and firmware. It defaults to "/".
	Root string
	// QEMU is the path, inside Root, of qemu-system-x86_64 7.2 or later. It cannot be a script.
	QEMU string
	// Kernel is a kernel directory; see package kernel.
	Kernel string
	// Init and Agent are the paths of a static paddock-init and paddock-guest.
	Init, Agent string
	// Accelerator has no default. Probe finds one.
	Accelerator Accelerator
	// Dir is used by one Runtime at a time. Writable disks take their space from its file system.
	Dir string
	// Disks holds the images of layers, and may be shared with other Runtimes. It defaults to one in Dir.
	Disks  string
	Logger hclog.Logger
}

// Runtime implements sandbox.Runtime.
type Runtime struct {
	config Config
	roster *state.Roster[*qemuSandbox]
	sealed memory.Sealed

	// A Runtime from open lacks these.
	info    sandbox.Info
	version version
	disks   *disk.Cache
}

var _ sandbox.Runtime = (*Runtime)(nil)

// New returns a Runtime. It starts no sandbox, and adopts none.
func New(config Config) (*Runtime, error) {
	if config.QEMU == "" || config.Kernel == "" || config.Init == "" || config.Agent == "" {
		return nil, errors.New("qemu: the paths of QEMU, the kernel, init and the agent must all be set")
	}
	if err := config.Accelerator.check(); err != nil {
		return nil, fmt.Errorf("qemu: %w", err)
	}
	if _, err := disk.FindMkfs(); err != nil {
		return nil, err
	}
	r, err := open(config)
	if err != nil {
		return nil, err
	}
	if err := r.identify(); err != nil {
		return nil, err
	}
	if r.disks, err = disk.OpenCache(cmp.Or(config.Disks, filepath.Join(r.config.Dir, "disks"))); err != nil {
		return nil, fmt.Errorf("open the cache of disks: %w", err)
	}
	return r, nil
}

// open makes a Runtime that can adopt and kill, which needs no program.
func open(config Config) (*Runtime, error) {
	if config.Dir == "" {
		return nil, errors.New("qemu: the state directory must be set")
	}
	if config.Logger == nil {
		config.Logger = hclog.NewNullLogger()
	}
	r := &Runtime{config: config}
	err := os.MkdirAll(config.Dir, 0o700)
	if err == nil {
		r.config.Dir, err = state.RealPath(config.Dir)
	}
	if err == nil {
		r.roster, err = state.OpenRoster[*qemuSandbox](r.config.Dir, r.config.Cgroup)
	}
	if err != nil {
		return nil, fmt.Errorf("make QEMU's state directory: %w", err)
	}
	return r, nil
}

// Info implements sandbox.Runtime.
func (r *Runtime) Info() sandbox.Info { return r.info }

// Accelerator is what runs the guests' code.
func (r *Runtime) Accelerator() Accelerator { return r.config.Accelerator }

// List implements sandbox.Runtime.
func (r *Runtime) List() ([]string, error) { return r.roster.List() }

// Adopt implements sandbox.Runtime. A sandbox that this Runtime already holds is returned as it is.
func (r *Runtime) Adopt(ctx context.Context, id string) (sandbox.Sandbox, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	b, err := r.roster.Attach(id, r.find)
	if err == nil {
		if err = b.continueAdopted(ctx); err != nil {
			b.Detach()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("adopt sandbox %q: %w", id, err)
	}
	return b, nil
}

// Close detaches from every sandbox.
func (r *Runtime) Close() error {
	r.roster.DetachAll()
	r.sealed.Flush()
	return nil
}

// Purge kills every sandbox under config.Dir, and so removes all their cgroups.
// No Runtime may be using the directory. Only config.Dir is needed.
func Purge(ctx context.Context, config Config) error {
	if _, err := os.Stat(config.Dir); errors.Is(err, os.ErrNotExist) {
		return nil
	}
	r, err := open(config)
	if err != nil {
		return err
	}
	return errors.Join(Purge(ctx, Config{Dir: filepath.Join(config.Dir, probeDir)}), r.roster.KillAll(ctx, r.find), r.Close())
}
