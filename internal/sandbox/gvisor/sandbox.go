package gvisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
)

// gvisorSandbox implements sandbox.Sandbox.
type gvisorSandbox struct {
	*state.Life
	runtime *Runtime
	log     hclog.Logger

	// These are set before the sandbox is shared. Each is nil if the sandbox was adopted without it, and only runsc has a gofer.
	sentry, gofer *pidfd.Process
	stderr        *os.File
	// watched says that a watcher was started, which will close Done.
	watched bool
	// After that only the watcher changes the record, and only its SurvivedOOMs.
	record record

	// oomKills passes the count that Usage last read to the watcher.
	oomKills chan int
	// zombies stands in for the counters of a sentry that has none.
	zombies zombies
	// input is the host's end of the latest channel.
	input atomic.Pointer[os.File]
	// killing says that Kill came before any other death.
	killing atomic.Bool
}

func (r *Runtime) newSandbox(id string) *gvisorSandbox {
	b := &gvisorSandbox{runtime: r, log: r.config.Logger.With("sandbox", id), oomKills: make(chan int, 1)}
	b.Life = state.NewLife(id, r.roster.Dir(id), state.Steps{
		Wake: b.wake, Remove: b.remove, Close: b.closeHandles, Forget: func() { r.roster.Forget(id, b) },
		Cgroup: func() *cgroup.Group { return b.record.Cgroup },
	})
	return b
}

// recover finds what is left of a sandbox that another Runtime made.
func (b *gvisorSandbox) recover() (err error) {
	b.record, err = state.LoadRecord[record](b.Dir, recordVersion)
	if errors.Is(err, state.ErrTorn) {
		b.record.Cgroup, err = cgroup.Locate(b.runtime.roster.Cgroup(b.ID))
	}
	if err != nil {
		return err
	}
	_ = b.SetWeight(sandbox.MaxWeight) // Its cgroup may be gone, or not yet made.
	if b.record.Sentry.PID == 0 {
		b.Settle(sandbox.Death{Cause: sandbox.CauseCrash, Detail: "the process that was starting the sandbox died"})
		return nil
	}
	if b.sentry, err = pidfd.Find(b.record.Sentry); err != nil && !errors.Is(err, pidfd.ErrGone) {
		return err
	}
	if b.gofer, err = pidfd.Find(b.record.Gofer); err != nil && !errors.Is(err, pidfd.ErrGone) {
		return err
	}
	if b.sentry == nil || b.sentry.Exited() {
		b.reap()
		return nil
	}
	b.Asleep.Store(true) // It may be, and waking one that is not does no harm.
	b.watch()
	return nil
}

func (b *gvisorSandbox) Usage() (sandbox.Usage, error) {
	counters := b.counters()
	usage, err := b.record.Cgroup.Usage()
	if err != nil {
		return usage, fmt.Errorf("read the usage of sandbox %s: %w", b.ID, err)
	}
	usage.HostKills = hostKills(counters, usage.OOMKills+usage.NodeOOMKills)
	usage.NodeDiskErrors = int(counters.DiskErrors)
	if usage.OOMKills > 0 {
		select {
		case b.oomKills <- usage.OOMKills:
		default:
		}
	}
	return usage, nil
}

// remove deletes the directory last, so that whatever a crash leaves is still listed.
func (b *gvisorSandbox) remove(ctx context.Context) error {
	if b.watched {
		// A death that came first keeps its cause.
		if !b.sentry.Exited() {
			b.killing.Store(true)
			if err := errors.Join(kill(b.sentry), kill(b.gofer)); err != nil {
				return err
			}
		}
		select {
		case <-b.Done():
		case <-ctx.Done():
			return ctx.Err()
		}
	} else if b.sentry != nil { // It is our child, whose start has failed.
		if err := errors.Join(b.sentry.Kill(), b.sentry.Wait(ctx)); err != nil {
			return err
		}
	}
	if err := b.record.Cgroup.Destroy(ctx); err != nil {
		return err
	}
	if err := b.runtime.roots.release(b.ID); err != nil {
		return err
	}
	// runsc keeps a network namespace for its gofers mounted there. The name is usually missing.
	_ = unix.Unmount(b.Path(runscNamespace), unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	return os.RemoveAll(b.Dir)
}

// kill takes all the stubs with the sentry, which is PID 1 of their namespace.
func kill(p *pidfd.Process) error {
	if p == nil {
		return nil
	}
	return p.Kill()
}

func (b *gvisorSandbox) closeHandles() {
	for _, p := range []*pidfd.Process{b.sentry, b.gofer} {
		if p != nil {
			p.Close()
		}
	}
	if b.stderr != nil {
		_ = b.stderr.Close()
	}
}

// alive returns the reason why the guest cannot be reached, if there is one.
func (b *gvisorSandbox) alive() error {
	if err := b.Over(); err != nil {
		return err
	}
	if b.sentry.Exited() {
		return state.ErrDead
	}
	return nil
}

// The files in every sandbox's directory. Each engine adds some of its own.
const (
	toGuest   = "stdin"
	fromGuest = "stdout"
	panicLog  = "panic.log"
)

const recordVersion = 1

// record is the content of state.RecordFile.
type record struct {
	Version int             `json:"version"`
	Shape   sandbox.Shape   `json:"shape"`
	Mounts  []sandbox.Mount `json:"mounts,omitempty"`
	GPUs    []int           `json:"gpus,omitempty"`
	Build   string          `json:"build"`
	Root    string          `json:"root"`
	Cgroup  *cgroup.Group   `json:"cgroup"`
	// Sentry and Gofer are set once the sandbox has started. Gofer stays zero under paddock-sentry.
	Sentry pidfd.Identity `json:"sentry,omitzero"`
	Gofer  pidfd.Identity `json:"gofer,omitzero"`
	// SurvivedOOMs counts kills at the sandbox's own limit that it is known to have outlived.
	SurvivedOOMs int `json:"survived_ooms,omitempty"`
}

// Sleep pauses a guest that is busy. One in which only the agent runs uses no CPU as it is.
// The processes are never stopped or frozen: the sentry would take that for the death of its stubs.
func (b *gvisorSandbox) Sleep(busy bool) error {
	b.Still.Lock()
	defer b.Still.Unlock()
	err := b.alive()
	if err == nil && busy {
		b.Asleep.Store(true) // Wake must undo even a pause that timed out.
		err = b.control(b.runtime.engine.pause)
	}
	if err != nil {
		return fmt.Errorf("put sandbox %s to sleep: %w", b.ID, err)
	}
	return nil
}

// wake requires b.Still.
func (b *gvisorSandbox) wake() error {
	if err := b.alive(); err != nil || !b.Asleep.Load() {
		return err
	}
	if err := b.control(b.runtime.engine.resume); err != nil {
		return err
	}
	b.Asleep.Store(false)
	return nil
}

// control makes a call that a sound sentry answers at once. Not even Detach cuts it short, since the next
// process could not tell whether it was made.
func (b *gvisorSandbox) control(call func(context.Context, *gvisorSandbox) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), controlLimit)
	defer cancel()
	return call(ctx, b)
}
