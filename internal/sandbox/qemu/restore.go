package qemu

import (
	"context"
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
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/memory"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/qmp"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/sparse"
)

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
