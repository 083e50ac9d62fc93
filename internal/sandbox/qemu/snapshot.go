package qemu

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"

	"github.com/paddock-rl/paddock/internal/guest/machine/control"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/disk"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/jail"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/memory"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/qmp"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/sparse"
)

const (
	manifestFile    = "paddock.json"
	manifestVersion = 1
	changesFile     = "changes"

	// maxChanges is how much memory may differ from a base before a snapshot makes a new one. Each
	// copy holds that much for itself.
	maxChanges = 32 << 20
	// maxSaves is far more than it takes for the ports of a stopped machine to come to rest.
	maxSaves = 200
)

// manifest is written last, so that it also says that the snapshot is whole.
type manifest struct {
	Version int    `json:"version"`
	Runtime string `json:"runtime"`
	machineSpec
	// Base is the same in all snapshots that have the same memory file.
	Base         string `json:"base"`
	DevicesBytes int64  `json:"devices_bytes"`
	// ChangesBytes is zero if the base is all of the memory.
	ChangesBytes int64 `json:"changes_bytes,omitempty"`
}

func (m manifest) sizes() map[string]int64 {
	sizes := map[string]int64{diskFile: m.diskBytes(), memoryFile: m.ramBytes(), devicesFile: m.DevicesBytes}
	if m.ChangesBytes != 0 {
		sizes[changesFile] = m.ChangesBytes
	}
	return sizes
}

// Snapshot wakes a guest that sleeps.
func (b *qemuSandbox) Snapshot(ctx context.Context, dir string) error {
	b.Still.Lock()
	defer b.Still.Unlock()
	if err := state.FillDir(dir, func(dir string) error { return b.explain(ctx, b.snapshot(ctx, dir)) }); err != nil {
		return fmt.Errorf("snapshot sandbox %s: %w", b.ID, err)
	}
	return nil
}

// draft is a snapshot that is being taken.
type draft struct {
	manifest
	sandbox *qemuSandbox
	dir     string
	ram     *memory.RAM
	// dirty is the pages that differ from the sandbox's base, and newBase the file that has them if they are many.
	dirty   memory.Pages
	newBase *os.File
}

func (d *draft) path(name string) string { return filepath.Join(d.dir, name) }

func (b *qemuSandbox) snapshot(ctx context.Context, dir string) (err error) {
	if err := errors.Join(ctx.Err(), b.wake()); err != nil {
		return err
	}
	d := &draft{sandbox: b, dir: dir, manifest: manifest{Version: manifestVersion, Runtime: Name, machineSpec: b.record.Machine, Base: b.record.Base}}
	if d.ram, err = b.openRAM(); err != nil {
		return err
	}
	defer d.ram.Close()
	defer func() {
		if d.newBase != nil {
			err = errors.Join(err, d.newBase.Close())
		}
	}()
	if err := b.whileStopped(ctx, d.capture); err != nil {
		return err
	}
	if err := d.finishMemory(ctx); err != nil {
		return err
	}
	return state.WriteJSON(d.path(manifestFile), d.manifest)
}

// whileStopped freezes the guest's processes before it stops the machine. A copy therefore wakes with
// only init running, which sets the clock and reseeds the kernel's generator before it thaws them.
func (b *qemuSandbox) whileStopped(ctx context.Context, do func(context.Context) error) (err error) {
	if err := os.WriteFile(b.Path(frozenMark), nil, 0o600); err != nil {
		return err
	}
	defer func() {
		// A guest that we left frozen would be blamed for its silence, so the caller cannot give this up.
		if resumeErr := b.resume(context.WithoutCancel(ctx)); err == nil {
			err = resumeErr
		}
	}()
	if err := b.callInit(ctx, "freeze", b.init.Freeze); err != nil {
		return err
	}
	b.links.gate.Lock()
	defer b.links.gate.Unlock()
	if err := b.command(ctx, "stop", nil, nil); err != nil {
		return err
	}
	return do(ctx)
}

// resume undoes whileStopped, however far that got.
func (b *qemuSandbox) resume(ctx context.Context) error {
	if err := b.command(ctx, "cont", nil, nil); err != nil {
		return err
	}
	if err := b.callInit(ctx, "thaw", b.init.Thaw); err != nil {
		return err
	}
	return os.Remove(b.Path(frozenMark))
}

// capture does all that needs the machine to be stopped.
func (d *draft) capture(ctx context.Context) (err error) {
	if err := d.saveDevices(ctx); err != nil {
		return err
	}
	if d.dirty, err = d.ram.Dirty(); err != nil {
		return err
	}
	if d.Base != "" && d.dirty.Bytes() <= maxChanges {
		err = d.saveChanges(ctx)
	} else if d.newBase, err = os.OpenFile(d.path(memoryFile), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
		err = d.ram.BeginBase(ctx, d.newBase, d.dirty)
	}
	if err != nil {
		return err
	}
	return sparse.CopyFile(ctx, d.path(diskFile), d.sandbox.Path(diskFile), d.diskBytes())
}

// saveDevices saves again until QEMU has moved no byte of a port meanwhile. It then has none that it
// can move, since the guest is stopped and the gate is shut.
func (d *draft) saveDevices(ctx context.Context) error {
	b := d.sandbox
	before, err := b.links.backlog()
	if err != nil {
		return err
	}
	for range maxSaves {
		// Despite its name this needs no Xen. It is QEMU's only way to save a machine without its memory.
		if err := b.command(ctx, "xen-save-devices-state", qmp.Args{"filename": jail.Path(devicesFile), "live": false}, nil); err != nil {
			return err
		}
		after, err := b.links.backlog()
		if err != nil {
			return err
		}
		if slices.Equal(before, after) {
			return d.copyDevices(ctx)
		}
		before = after
	}
	return errors.New("the machine's ports do not come to rest")
}

// copyDevices keeps QEMU from ever holding a file of a snapshot that it can write.
func (d *draft) copyDevices(ctx context.Context) error {
	info, err := os.Stat(d.sandbox.Path(devicesFile))
	if err != nil {
		return err
	}
	d.DevicesBytes = info.Size()
	if d.DevicesBytes > maxDevicesBytes {
		return fmt.Errorf("the machine's devices have %d bytes of state, and the limit is %d", d.DevicesBytes, maxDevicesBytes)
	}
	return sparse.CopyFile(ctx, d.path(devicesFile), d.sandbox.Path(devicesFile), d.DevicesBytes)
}

func (d *draft) saveChanges(ctx context.Context) error {
	f, err := os.OpenFile(d.path(changesFile), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	d.ChangesBytes = int64(len(d.dirty)) + d.dirty.Bytes()
	return errors.Join(d.ram.SaveChanges(ctx, f, d.dirty), f.Close())
}

// finishMemory adds the pages that did not change, while the guest runs again.
func (d *draft) finishMemory(ctx context.Context) error {
	oldPath := d.sandbox.Path(memoryFile)
	if d.newBase == nil {
		return sparse.Share(ctx, d.path(memoryFile), oldPath, d.ramBytes())
	}
	d.Base = rand.Text()
	if d.sandbox.record.Base == "" {
		return nil
	}
	old, err := os.Open(oldPath)
	if err != nil {
		return err
	}
	defer func() { _ = old.Close() }()
	return d.ram.FinishBase(ctx, d.newBase, old, d.dirty)
}

// machineSpec describes a machine, and passes through its snapshots to their copies.
type machineSpec struct {
	Build string        `json:"build"`
	Shape sandbox.Shape `json:"shape"`
	// RAMMB is the machine's own, since a later release may give the same shape another amount.
	RAMMB int `json:"ram_mb"`
	// Mounts have no sources.
	Mounts []sandbox.Mount `json:"mounts,omitempty"`
	// Disks are the digests of the layers' images, whose blocks the guest has cached.
	Disks []string `json:"disks,omitempty"`
	// TSCKHz is the rate at which an emulated guest takes its clock to run. It is zero under KVM.
	TSCKHz int `json:"tsc_khz,omitempty"`
}

func (r *Runtime) machineSpec(spec sandbox.Spec, images disk.Images) machineSpec {
	m := machineSpec{
		Build: r.info.Build, Shape: spec.Shape, RAMMB: control.RAM(spec.Shape.MemoryMB),
		Mounts: state.WithoutSources(spec.Mounts), Disks: images.Digests(),
	}
	if r.config.Accelerator == Emulation {
		m.TSCKHz = tscKHz()
	}
	return m
}

func (m machineSpec) ramBytes() int64  { return int64(m.RAMMB) << 20 }
func (m machineSpec) diskBytes() int64 { return int64(m.Shape.DiskMB) << 20 }

// fits says why a snapshot of this machine cannot be restored into the other, if it cannot.
func (m machineSpec) fits(other machineSpec) error {
	switch {
	case m.Build != other.Build:
		return fmt.Errorf("the snapshot is of build %q, and this is %q: the runtime, the kernel, the agent or the CPU differs", m.Build, other.Build)
	case m.Shape != other.Shape:
		return fmt.Errorf("the snapshot has the shape %+v, and cannot be restored into %+v", m.Shape, other.Shape)
	case !slices.Equal(m.Mounts, other.Mounts):
		return fmt.Errorf("the snapshot has the mounts %+v, and cannot be restored with %+v: only their sources may change", m.Mounts, other.Mounts)
	case !slices.Equal(m.Disks, other.Disks):
		return errors.New("the snapshot was taken on other layers")
	case math.Abs(float64(m.TSCKHz-other.TSCKHz)) > float64(m.TSCKHz)/200:
		return fmt.Errorf("the snapshot was taken under emulation with a clock of %d kHz, and this host's is %d", m.TSCKHz, other.TSCKHz)
	}
	return nil
}

// Restore implements sandbox.Runtime. The guest's table of mounts is part of a snapshot, so spec must have
// the same targets, each as writable as it was. Their sources may differ. The copy links to files in dir,
// so those may be removed but never changed.
func (r *Runtime) Restore(ctx context.Context, spec sandbox.Spec, dir string) (sandbox.Sandbox, error) {
	b, err := r.start(ctx, spec, func(into machineSpec) (origin, error) { return openSnapshot(dir, into) })
	if err != nil {
		return nil, fmt.Errorf("restore sandbox %q: %w", spec.ID, err)
	}
	return b, nil
}

type snapshot struct {
	manifest
	dir string
	// devicesFD is where QEMU has the devices' state.
	devicesFD int
}

func openSnapshot(dir string, into machineSpec) (*snapshot, error) {
	s := &snapshot{dir: dir}
	data, err := os.ReadFile(s.path(manifestFile))
	if err == nil {
		err = json.Unmarshal(data, &s.manifest)
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s holds no whole snapshot: %w", dir, err)
	case s.Runtime != Name:
		return nil, errors.New("the snapshot was taken by another runtime than " + Name)
	case s.Version != manifestVersion:
		return nil, fmt.Errorf("the snapshot has format %d, and this release reads only %d", s.Version, manifestVersion)
	}
	if err := s.fits(into); err != nil {
		return nil, err
	}
	for name, size := range s.sizes() {
		info, err := os.Stat(s.path(name))
		if err == nil && info.Size() != size {
			err = fmt.Errorf("%s has %d bytes and not %d", name, info.Size(), size)
		}
		if err != nil {
			return nil, fmt.Errorf("%s holds no whole snapshot: %w", dir, err)
		}
	}
	return s, nil
}

func (s *snapshot) path(name string) string { return filepath.Join(s.dir, name) }

func (s *snapshot) prepare(ctx context.Context, b *qemuSandbox, m *machine) error {
	b.record.Machine, b.record.Base = s.machineSpec, s.Base
	if err := errors.Join(
		sparse.CopyFile(ctx, b.Path(diskFile), s.path(diskFile), s.diskBytes()),
		sparse.CopyFile(ctx, b.Path(devicesFile), s.path(devicesFile), s.DevicesBytes),
		sparse.Share(ctx, b.Path(memoryFile), s.path(memoryFile), s.ramBytes()),
	); err != nil {
		return err
	}
	devices, err := os.Open(b.Path(devicesFile))
	if err != nil {
		return err
	}
	s.devicesFD = m.Pass("incoming", devices)

	if b.runtime.version.before(mapsReadOnly) {
		base, release, err := b.runtime.sealed.Open(ctx, s.Base, b.Path(memoryFile), s.ramBytes())
		if err != nil {
			return err
		}
		b.handles = append(b.handles, release)
		m.addBase(s.machineSpec, base, true)
		return nil
	}
	base, err := os.Open(b.Path(memoryFile))
	if err != nil {
		return err
	}
	m.addBase(s.machineSpec, base, false)
	return base.Chmod(0o644) // QEMU must be able to read it. The directories keep other users out.
}

func (s *snapshot) begin(ctx context.Context, b *qemuSandbox) error {
	// Devices look at their queues in memory as they load.
	if err := s.loadChanges(ctx, b); err != nil {
		return err
	}
	if err := b.monitor.Call(ctx, "migrate-incoming", qmp.Args{"uri": fmt.Sprint("fd:", s.devicesFD)}, nil); err != nil {
		return err
	}
	// The machine starts by itself once it has loaded, and QEMU reads no port until then.
	return b.init.Thaw(ctx)
}

func (s *snapshot) loadChanges(ctx context.Context, b *qemuSandbox) error {
	if s.ChangesBytes == 0 {
		return nil
	}
	changes, err := os.Open(s.path(changesFile))
	if err != nil {
		return err
	}
	defer func() { _ = changes.Close() }()
	ram, err := b.openRAM()
	if err != nil {
		return err
	}
	defer ram.Close()
	return ram.LoadChanges(ctx, changes)
}

func (b *qemuSandbox) openRAM() (*memory.RAM, error) {
	ram, err := memory.Open(b.qemu.Identity().PID, b.record.RAM, b.record.Machine.ramBytes())
	// If QEMU is still there, the pid was its own.
	if dead := b.alive(); dead != nil {
		if err == nil {
			ram.Close()
		}
		return nil, dead
	}
	return ram, err
}
