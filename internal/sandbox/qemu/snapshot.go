package qemu

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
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
