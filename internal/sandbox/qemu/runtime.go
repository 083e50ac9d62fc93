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
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/internal/atomicfile"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/disk"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/jail"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/kernel"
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

// layout is raised whenever this package builds a machine in a way that older snapshots do not fit.
const layout = 1

// The files in boot/.
const (
	kernelFile    = "kernel"
	initramfsFile = "initramfs"
)

// version is a series of QEMU's releases. A snapshot loads in any release of the series that took it,
// so a distribution's security updates change no Build.
type version struct{ major, minor int }

var (
	oldestQEMU = version{7, 2}
	// mapsReadOnly is the first series that can map a file that it may not write.
	mapsReadOnly = version{8, 2}
)

func (v version) before(w version) bool {
	return cmp.Or(cmp.Compare(v.major, w.major), cmp.Compare(v.minor, w.minor)) < 0
}

// identify works out Info, and installs what a machine boots from.
func (r *Runtime) identify() error {
	if err := r.locateQEMU(); err != nil {
		return fmt.Errorf("find QEMU: %w", err)
	}
	release, err := r.askVersion()
	if err != nil {
		return fmt.Errorf("run %s --version: %w", filepath.Join(r.config.Root, r.config.QEMU), err)
	}
	if _, err := fmt.Sscanf(release, "%d.%d", &r.version.major, &r.version.minor); err != nil || r.version.before(oldestQEMU) {
		return fmt.Errorf("QEMU is version %q, and microVMs need %d.%d or later", release, oldestQEMU.major, oldestQEMU.minor)
	}
	boot, err := r.installBoot()
	if err != nil {
		return err
	}
	// An emulated CPU is the same on every host.
	var cpu hostCPU
	if r.config.Accelerator == KVM {
		if cpu, err = readCPU(); err != nil {
			return err
		}
	}
	build := sha256.Sum256(fmt.Appendln(nil, Name, layout, disk.Format, r.version, r.config.Accelerator, cpu, boot))
	r.info = sandbox.Info{Name: Name, Version: release, Build: hex.EncodeToString(build[:16]), OwnKernel: true, Emulated: r.config.Accelerator == Emulation}
	return nil
}

func (r *Runtime) locateQEMU() (err error) {
	c := &r.config
	if c.Root, err = state.RealPath(cmp.Or(c.Root, "/")); err != nil {
		return err
	}
	if c.Root != "/" {
		c.QEMU = filepath.Join("/", c.QEMU)
		_, err = os.Stat(filepath.Join(c.Root, c.QEMU))
		return err
	}
	if c.QEMU, err = exec.LookPath(c.QEMU); err == nil {
		c.QEMU, err = state.RealPath(c.QEMU)
	}
	return err
}

// askVersion also proves that this host can make a jail, and that QEMU runs in it.
func (r *Runtime) askVersion() (string, error) {
	output, err := state.MakeStderr()
	if err != nil {
		return "", err
	}
	defer func() { _ = output.Close() }()
	jailed := jail.Jail{Root: r.config.Root, Dir: r.config.Dir, Args: []string{r.config.QEMU, "--version"}, Output: output, MaxFileBytes: 1 << 20}
	process, err := jailed.Start(func(*pidfd.Process) error { return nil })
	if process != nil {
		defer process.Close()
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		if process.Wait(ctx) != nil {
			err = errors.Join(errors.New("it did not end within a minute"), process.Kill(), process.Wait(context.Background()))
		}
	}
	if err != nil {
		return "", err
	}
	line := state.OneLine(state.ReadStderr(output))
	rest, ok := strings.CutPrefix(line, "QEMU emulator version ")
	if !ok {
		return "", fmt.Errorf("it printed %q", line)
	}
	release, _, _ := strings.Cut(rest, " ")
	return release, nil
}

// installBoot makes copies, so that replacing the originals cannot change what this Runtime boots.
// It returns their digest.
func (r *Runtime) installBoot() (string, error) {
	k, err := kernel.Open(r.config.Kernel)
	if err != nil {
		return "", err
	}
	image, err := os.ReadFile(k.Image)
	if err != nil {
		return "", err
	}
	var initramfs bytes.Buffer
	if err := k.WriteInitramfs(&initramfs, r.config.Init, r.config.Agent); err != nil {
		return "", err
	}
	if err := errors.Join(install(r.bootFile(kernelFile), image), install(r.bootFile(initramfsFile), initramfs.Bytes())); err != nil {
		return "", fmt.Errorf("install the kernel: %w", err)
	}
	return fmt.Sprintf("%x %x", sha256.Sum256(image), sha256.Sum256(initramfs.Bytes())), nil
}

func (r *Runtime) bootFile(name string) string { return filepath.Join(r.config.Dir, "boot", name) }

// install replaces a file by a new one, since a machine that is booting may have the old one open.
func install(path string, data []byte) error {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return atomicfile.Write(path, data, 0o644)
}
