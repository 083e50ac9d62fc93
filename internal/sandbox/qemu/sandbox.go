package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/machine/control"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/qmp"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/share"
)

// qemuSandbox implements sandbox.Sandbox.
type qemuSandbox struct {
	*state.Life
	runtime *Runtime
	log     hclog.Logger

	// These are set before the sandbox is shared. Each is nil if the sandbox was adopted without it.
	record  record
	links   *links
	qemu    *pidfd.Process
	stderr  *os.File
	monitor *qmp.Client
	init    *control.Client
	volumes *share.Server
	// handles are what Detach closes, last first.
	handles []func()
	// watched says that a watcher was started, which will close Done.
	watched bool

	// stalled has a value when the machine waits for room on the node's disk.
	stalled    chan struct{}
	diskErrors diskErrors

	verdict atomic.Pointer[verdict]
	// killing says that Kill came before any other death.
	killing atomic.Bool
}

func (r *Runtime) newSandbox(id string) *qemuSandbox {
	b := &qemuSandbox{runtime: r, log: r.config.Logger.With("sandbox", id), stalled: make(chan struct{}, 1)}
	b.Life = state.NewLife(id, r.roster.Dir(id), state.Steps{
		Wake: b.wake, Remove: b.remove, Close: b.closeHandles, Forget: func() { r.roster.Forget(id, b) },
		Cgroup: func() *cgroup.Group { return b.record.Cgroup },
	})
	b.diskErrors.path, b.diskErrors.log = b.Path(diskErrorsFile), b.log
	return b
}

func (b *qemuSandbox) own(c io.Closer) { b.handles = append(b.handles, func() { _ = c.Close() }) }

// find takes hold of what is left of a sandbox that another Runtime made. It does not wait for QEMU.
func (r *Runtime) find(id string) (*qemuSandbox, error) {
	b := r.newSandbox(id)
	if err := b.recover(); err != nil {
		b.Release()
		return nil, err
	}
	return b, nil
}

func (b *qemuSandbox) recover() (err error) {
	b.record, err = state.LoadRecord[record](b.Dir, recordVersion)
	if errors.Is(err, state.ErrTorn) {
		b.record.Cgroup, err = cgroup.Locate(b.runtime.roster.Cgroup(b.ID))
	}
	if err != nil {
		return err
	}
	b.links = newLinks(b.Dir, len(b.record.Mounts) > 0)
	_ = b.SetWeight(sandbox.MaxWeight) // Its cgroup may be gone, or not yet made.
	if b.record.QEMU.PID == 0 {
		b.Settle(sandbox.Death{Cause: sandbox.CauseCrash, Detail: "the process that was starting the sandbox died"})
		return nil
	}
	b.diskErrors.load()
	if b.qemu, err = pidfd.Find(b.record.QEMU); errors.Is(err, pidfd.ErrGone) {
		b.Settle(b.judge())
		return nil
	} else if err != nil {
		return err
	}
	b.handles = append(b.handles, b.qemu.Close)
	b.Asleep.Store(true) // It may be, and waking one that is not does no harm.
	return b.connect()
}

// connect reaches the monitor and the ports, and starts the watcher. A sandbox that cannot be reached
// because it is dying is no error here: the watcher will tell.
func (b *qemuSandbox) connect() error {
	err := b.openLinks()
	if errors.Is(err, state.ErrDead) {
		b.monitor, b.init, err = nil, nil, b.qemu.Kill()
	}
	if err == nil {
		b.watch()
	}
	return err
}

func (b *qemuSandbox) openLinks() error {
	conn, err := b.links.dialMonitor()
	if err != nil {
		return err
	}
	b.monitor = qmp.New(conn)
	b.handles = append(b.handles, b.monitor.Close)
	controlPort, err := b.links.openPort(control.PortControl)
	if err != nil {
		return err
	}
	b.own(controlPort)
	b.init = control.NewClient(controlPort)
	if len(b.record.Mounts) == 0 {
		return nil
	}
	sharePort, err := b.links.openPort(control.PortShare)
	if err != nil {
		return err
	}
	volumes, err := share.Start(sharePort, b.record.Mounts, b.volumeIsFull)
	if err != nil {
		// As an error, a volume that has gone would keep the sandbox from being adopted and killed.
		b.killFor(sandbox.CauseCrash, "its volumes cannot be served: "+state.OneLine(err.Error()))
		return state.ErrDead
	}
	b.volumes = volumes
	b.own(volumes)
	return nil
}

func (b *qemuSandbox) Channel() (io.ReadWriteCloser, error) {
	p, err := b.links.openPort(control.PortAgent)
	if err != nil {
		return nil, fmt.Errorf("open the channel of sandbox %s: %w", b.ID, err)
	}
	return p, nil
}

func (b *qemuSandbox) Usage() (sandbox.Usage, error) {
	usage, err := b.record.Cgroup.Usage()
	if err != nil {
		return usage, fmt.Errorf("read the usage of sandbox %s: %w", b.ID, err)
	}
	usage.NodeDiskErrors = int(b.diskErrors.count.Load())
	return usage, nil
}

// Diff wakes a guest that sleeps. The layer is the guest's word, like any file that is read from it.
func (b *qemuSandbox) Diff(ctx context.Context, w io.Writer) error {
	b.Still.Lock()
	defer b.Still.Unlock()
	err := b.wake()
	if err == nil {
		// A tar adds headers, and fills in the holes of sparse files.
		err = b.explain(ctx, b.blame(ctx, "list its changes", b.init.Diff(ctx, w, 2*b.record.Machine.diskBytes()+1<<30)))
	}
	if err != nil {
		return fmt.Errorf("diff sandbox %s: %w", b.ID, err)
	}
	return nil
}

// Changes wakes a guest that sleeps. The list comes from the machine's init, which no command can reach.
func (b *qemuSandbox) Changes(ctx context.Context) (list []sandbox.Change, err error) {
	b.Still.Lock()
	defer b.Still.Unlock()
	if err = b.wake(); err == nil {
		list, err = b.init.Changes(ctx)
		err = b.explain(ctx, b.blame(ctx, "list its changes", err))
	}
	if err != nil {
		return nil, fmt.Errorf("list the changes of sandbox %s: %w", b.ID, err)
	}
	return list, nil
}

// remove deletes the directory last, so that whatever a crash leaves is still listed.
func (b *qemuSandbox) remove(ctx context.Context) error {
	// A death that came first keeps its cause.
	if b.qemu != nil && !b.qemu.Exited() {
		b.killing.Store(true)
		if err := b.qemu.Kill(); err != nil {
			return err
		}
	}
	if b.watched {
		select {
		case <-b.Done():
			b.Watchers.Wait() // It may be storing a verdict in the directory.
		case <-ctx.Done():
			return ctx.Err()
		}
	} else if b.qemu != nil {
		if err := b.qemu.Wait(ctx); err != nil {
			return err
		}
	}
	if err := b.record.Cgroup.Destroy(ctx); err != nil {
		return err
	}
	return os.RemoveAll(b.Dir)
}

func (b *qemuSandbox) closeHandles() {
	for _, release := range slices.Backward(b.handles) {
		release()
	}
}

// alive returns the reason why the guest cannot be reached, if there is one.
func (b *qemuSandbox) alive() error {
	if err := b.Over(); err != nil {
		return err
	}
	if b.init == nil || b.qemu.Exited() {
		return state.ErrDead
	}
	return nil
}

// The files in a sandbox's directory. A snapshot has the last three too.
const (
	deathFile     = "death.json"
	monitorSocket = "monitor"
	// diskErrorsFile has Usage.NodeDiskErrors as its size.
	diskErrorsFile = "disk-errors"
	// frozenMark is there while the guest may be frozen for a snapshot.
	frozenMark  = "frozen"
	diskFile    = "disk"
	memoryFile  = "memory"
	devicesFile = "devices"
)

// recordVersion covers every file in a sandbox's directory.
const recordVersion = 1

// record is the content of state.RecordFile.
type record struct {
	Version int             `json:"version"`
	Cgroup  *cgroup.Group   `json:"cgroup"`
	Mounts  []sandbox.Mount `json:"mounts,omitempty"`
	Machine machineSpec     `json:"mould"`
	// Base identifies the memory that the machine maps. One that was booted has none.
	Base string `json:"base,omitempty"`
	// QEMU and RAM, which is an address in it, are set once the sandbox has started.
	QEMU pidfd.Identity `json:"qemu,omitzero"`
	RAM  uint64         `json:"ram,omitempty"`
}

// Sleep stops QEMU's process and not its machine, so that the guest's clock goes on and is right when it wakes.
func (b *qemuSandbox) Sleep(bool) error {
	b.Still.Lock()
	defer b.Still.Unlock()
	err := b.alive()
	if err == nil {
		b.Asleep.Store(true)
		err = state.Signal(b.qemu, unix.SIGSTOP)
	}
	if err != nil {
		return fmt.Errorf("put sandbox %s to sleep: %w", b.ID, err)
	}
	return nil
}

// wake requires b.Still.
func (b *qemuSandbox) wake() error {
	if err := b.alive(); err != nil || !b.Asleep.Load() {
		return err
	}
	if err := state.Signal(b.qemu, unix.SIGCONT); err != nil {
		return err
	}
	b.Asleep.Store(false)
	return nil
}

// continueAdopted has an adopted guest run, also if its last owner died while taking a snapshot. If the guest
// has stopped for good, it returns once Done is closed.
func (b *qemuSandbox) continueAdopted(ctx context.Context) error {
	b.Still.Lock()
	defer b.Still.Unlock()
	err := b.wake()
	var status string
	if err == nil {
		status, err = b.checkStatus(ctx)
	}
	if status == statusDiskFull {
		b.diskErrors.add() // Nothing says how long it has waited.
	}
	if _, unmarked := os.Stat(b.Path(frozenMark)); err == nil && unmarked == nil {
		err = b.resume(ctx)
	}
	// As an error, this would keep the sandbox from ever being killed.
	if errors.Is(err, errSilent) {
		b.killFor(sandbox.CauseCrash, err.Error())
		err = state.ErrDead
	}
	if err = b.explain(ctx, err); errors.Is(err, state.ErrDead) {
		return nil
	}
	return err
}
