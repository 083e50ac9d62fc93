package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/internal/guest/machine/control"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/disk"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/qmp"
)

// origin is what a machine's first state comes from: a kernel or a snapshot.
type origin interface {
	// prepare makes the writable disk, and gives the machine its memory.
	prepare(ctx context.Context, b *qemuSandbox, m *machine) error
	// begin returns once the agent runs.
	begin(ctx context.Context, b *qemuSandbox) error
}

// Boot implements sandbox.Runtime.
func (r *Runtime) Boot(ctx context.Context, spec sandbox.Spec) (sandbox.Sandbox, error) {
	b, err := r.start(ctx, spec, func(machineSpec) (origin, error) { return boot{}, nil })
	if err != nil {
		return nil, fmt.Errorf("boot sandbox %q: %w", spec.ID, err)
	}
	return b, nil
}

type boot struct{}

func (boot) prepare(ctx context.Context, b *qemuSandbox, m *machine) error {
	if err := disk.Blank(ctx, b.Path(diskFile), b.record.Machine.Shape.DiskMB); err != nil {
		return err
	}
	kernel, err := os.Open(b.runtime.bootFile(kernelFile))
	if err != nil {
		return err
	}
	initramfs, err := os.Open(b.runtime.bootFile(initramfsFile))
	if err != nil {
		return errors.Join(err, kernel.Close())
	}
	m.addKernel(b.record.Machine, kernel, initramfs)
	return nil
}

func (boot) begin(ctx context.Context, b *qemuSandbox) error {
	spec := b.record.Machine
	config := control.Config{MemoryMB: spec.Shape.MemoryMB, Processes: spec.Shape.Processes, LayerDisks: len(spec.Disks)}
	for _, m := range spec.Mounts {
		config.Mounts = append(config.Mounts, control.Mount{Target: m.Target, ReadOnly: m.ReadOnly})
	}
	return b.init.Start(ctx, config)
}

// start makes a sandbox from the origin that choose returns for its spec.
func (r *Runtime) start(ctx context.Context, spec sandbox.Spec, choose func(machineSpec) (origin, error)) (*qemuSandbox, error) {
	spec, err := checkSpec(spec)
	if err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	images, err := r.disks.Open(ctx, spec.Layers)
	if err != nil {
		return nil, err
	}
	m := r.newMachine(spec.Shape, r.roster.Dir(spec.ID))
	defer m.Close()
	m.addLayers(images)
	rec := record{Version: recordVersion, Mounts: spec.Mounts, Machine: r.machineSpec(spec, images)}
	from, err := choose(rec.Machine)
	if err != nil {
		return nil, err
	}
	if rec.Cgroup, err = cgroup.Locate(r.roster.Cgroup(spec.ID)); err != nil {
		return nil, err
	}
	if err := r.roster.Reserve(spec.ID); err != nil {
		return nil, err
	}
	b := r.newSandbox(spec.ID)
	b.record, b.links = rec, newLinks(b.Dir, len(rec.Mounts) > 0)
	if err = b.launch(ctx, m, spec.Weight, from); err == nil {
		err = b.explain(ctx, b.begin(ctx, from))
	}
	if err != nil {
		cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), answerLimit)
		defer cancel()
		err = errors.Join(err, b.Kill(cleanup))
		b.Detach()
		return nil, err
	}
	r.roster.Hold(b.ID, b)
	return b, nil
}

// launch starts QEMU, and connects to it.
func (b *qemuSandbox) launch(ctx context.Context, m *machine, weight int, from origin) (err error) {
	defer cgroup.EaseMoves()()
	if err := state.WriteJSON(b.Path(state.RecordFile), b.record); err != nil {
		return err
	}
	b.diskErrors.load()
	if err := from.prepare(ctx, b, m); err != nil {
		return err
	}
	if err := b.record.Cgroup.Create(b.runtime.limits(b.record.Machine, weight)); err != nil {
		return err
	}
	if err := b.attachFiles(m); err != nil {
		return err
	}
	b.qemu, err = m.Start(func(p *pidfd.Process) error { return b.record.Cgroup.Add(p.Identity().PID) })
	if b.qemu != nil {
		b.handles = append(b.handles, b.qemu.Close)
	}
	if err != nil {
		return err
	}
	m.Close() // While we hold QEMU's ends of the ports and the monitor, its death would not close them.
	return b.connect()
}

// attachFiles adds what every machine has in its sandbox's directory.
func (b *qemuSandbox) attachFiles(m *machine) (err error) {
	if b.stderr, err = state.MakeStderr(); err != nil {
		return err
	}
	b.own(b.stderr)
	m.Output = b.stderr

	writable, err := os.OpenFile(b.Path(diskFile), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	m.addWritable(writable)
	devices, err := os.OpenFile(b.Path(devicesFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	m.Give(devicesFile, devices)
	return b.links.create(m)
}

// begin brings the guest up, and then records the sandbox as whole.
func (b *qemuSandbox) begin(ctx context.Context, from origin) (err error) {
	if err := b.alive(); err != nil {
		return err
	}
	if b.record.RAM, err = b.locateRAM(ctx); err != nil {
		return err
	}
	if err := from.begin(ctx, b); err != nil {
		return err
	}
	b.record.QEMU = b.qemu.Identity()
	return state.WriteJSON(b.Path(state.RecordFile), b.record)
}

// locateRAM asks while QEMU can still be believed: no code of an image or a lease has run.
func (b *qemuSandbox) locateRAM(ctx context.Context) (uint64, error) {
	var answer string
	if err := b.monitor.Call(ctx, "human-monitor-command", qmp.Args{"command-line": "gpa2hva 0"}, &answer); err != nil {
		return 0, err
	}
	_, number, _ := strings.Cut(answer, " is ")
	address, err := strconv.ParseUint(strings.TrimSpace(number), 0, 64)
	if err != nil {
		return 0, fmt.Errorf("find the guest's memory: QEMU said %q", state.OneLine(answer))
	}
	return address, nil
}
