// Package instance joins a sandbox to the channel to its agent, and watches over the pair: it puts the
// sandbox to sleep when it is idle, and decides who is to blame when it stops working.
package instance

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/cpu"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Why an instance is done, other than by a *Failure.
var (
	ErrKilled   = errors.New("the sandbox was ended")
	ErrDetached = errors.New("the driver is stopping")
)

// ErrUnsaveable refuses all that needs a snapshot of a sandbox with a GPU.
var ErrUnsaveable = api.Errorf(api.CodeUnsatisfiable,
	"a sandbox with a GPU can be neither saved nor restored, so it has no snapshots, forks, pauses or checkpoints")

// Instance is a sandbox whose agent answers. It is safe for concurrent use.
type Instance struct {
	ID     string
	Origin Origin

	root     *image.Root
	sandbox  sandbox.Sandbox
	agent    *guest.Client
	power    *power
	watchdog watchdog
	cpu      *cpu.Account
	cpuGuest *cpuGuest
	counters counters

	// life is cancelled, with the cause, once the instance can take no more calls.
	life    context.Context
	end     context.CancelCauseFunc
	workers sync.WaitGroup
	unpin   func()
	// oomKills is how many of the host's kills for memory Victims has seen.
	oomKills atomic.Int64
}

// Config is what the node watches its instances with.
type Config struct {
	// AgentTimeout is how long an agent may take over a call that it should answer at once.
	AgentTimeout time.Duration
	CPU          *cpu.Monitor
}

// Open connects to the agent of sb. The instance takes over sb and root, even when it fails to connect:
// it is then returned done, and Err says why.
func Open(ctx context.Context, id string, origin Origin, root *image.Root, sb sandbox.Sandbox, cfg Config) *Instance {
	inst := &Instance{ID: id, Origin: origin, root: root, sandbox: sb, unpin: sync.OnceFunc(root.Release)}
	inst.life, inst.end = context.WithCancelCause(context.Background())
	inst.power = newPower(inst.life, sb, inst.endUnlessDead)
	inst.cpuGuest = &cpuGuest{Sandbox: sb, power: inst.power, due: make(chan struct{}, 1)}
	inst.cpu = cfg.CPU.Open(inst.cpuGuest, origin.Shape.VCPUs)
	inst.watchdog = watchdog{
		timeout: cfg.AgentTimeout, withheld: inst.cpu.Withheld, examine: sb.Examine, fail: inst.end,
		stopped: func() bool { return inst.power.state().stopped() },
	}
	inst.workers.Go(func() {
		select {
		case <-sb.Done():
			inst.end(failureOf(sb.Death()))
		case <-inst.life.Done():
		}
	})
	if err := inst.connect(ctx); err != nil {
		inst.end(err)
		return inst
	}
	inst.workers.Go(inst.watchChannel)
	inst.workers.Go(func() { inst.power.watchIdle(inst.askBusy) })
	inst.workers.Go(func() { inst.cpuGuest.sendCredit(inst.life, inst.agent) })
	return inst
}

func (inst *Instance) askBusy() (busy bool, err error) {
	err = inst.WithWatchdog(func(ctx context.Context) (err error) {
		busy, err = inst.agent.Busy(ctx)
		return err
	})
	return busy, inst.Explain(err)
}

func (inst *Instance) connect(ctx context.Context) error {
	select {
	case <-inst.sandbox.Done():
		return failureOf(inst.sandbox.Death())
	default:
	}
	stream, err := inst.sandbox.Channel()
	if err != nil {
		return crashed("opening the channel: %v", err)
	}
	err = inst.WithWatchdog(func(watched context.Context) (err error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(watched, cancel)()
		inst.agent, err = guest.Connect(ctx, stream, guest.AwaitEgress)
		return err
	})
	if err != nil {
		return crashed("connecting to the agent: %v", err)
	}
	return nil
}

// Layers are the directories of the instance's template on the host. They last until it is killed.
func (inst *Instance) Layers() []string { return inst.root.Layers }

// Manifest describes the instance's template.
func (inst *Instance) Manifest() image.Manifest { return inst.root.Manifest }

// Life is cancelled once the instance can take no more calls.
func (inst *Instance) Life() context.Context { return inst.life }

// Err is nil while the instance lives. Then it is a *Failure, ErrKilled or ErrDetached.
func (inst *Instance) Err() error { return context.Cause(inst.life) }

// ServeEgress hands the guest's lookups and connections to e, or refuses them if e is nil.
// Until the first call they wait.
func (inst *Instance) ServeEgress(e guest.Egress) {
	if inst.agent != nil {
		inst.agent.ServeEgress(e)
	}
}

// Use wakes the sandbox and keeps it awake until done is called.
func (inst *Instance) Use() (agent *guest.Client, done func(), err error) {
	if done, err = inst.power.use(); err != nil {
		return nil, nil, err
	}
	return inst.agent, done, nil
}

// Ping wakes the sandbox, and returns once its agent has answered.
func (inst *Instance) Ping() error {
	agent, done, err := inst.Use()
	if err != nil {
		return err
	}
	defer done()
	return inst.Explain(inst.WithWatchdog(func(ctx context.Context) error { return agent.Forget(ctx) }))
}

// Sleep stops the sandbox until its next Use, with whatever runs in it. It does nothing while the instance is in use.
func (inst *Instance) Sleep(busy bool) { inst.power.sleepIf(busy, func() bool { return true }) }

// Asleep reports whether the sandbox is stopped because nobody uses it.
func (inst *Instance) Asleep() bool { return inst.power.state().asleep }

// AllowStandby lets the sandbox sleep with its background processes once it has gone unused for so long.
func (inst *Instance) AllowStandby(after time.Duration) { inst.power.allowStandby(after) }

// Standby reports whether the sandbox sleeps with processes in it.
func (inst *Instance) Standby() bool { return inst.power.state().standby }

// Freeze stops the guest, even in the middle of calls, until thaw is called or the instance is killed.
func (inst *Instance) Freeze() (thaw func()) { return inst.power.freeze() }

// FrozenTime returns for how long Freeze, Snapshot and Diff have stopped the guest. No timeout counts that time.
func (inst *Instance) FrozenTime() time.Duration { return inst.power.state().frozenFor }

// Snapshot writes the sandbox into the empty directory dir, and lets it go on.
func (inst *Instance) Snapshot(ctx context.Context, dir string) error {
	if inst.Origin.HasGPUs() {
		return ErrUnsaveable
	}
	done, err := inst.power.useFrozen()
	if err != nil {
		return err
	}
	defer done()
	if err := inst.sandbox.Snapshot(ctx, dir); err != nil {
		return fmt.Errorf("taking a snapshot: %w", err)
	}
	return nil
}

// Diff writes what the guest has changed in its root as an OCI layer.
func (inst *Instance) Diff(ctx context.Context, w io.Writer) error {
	done, err := inst.power.useFrozen()
	if err != nil {
		return err
	}
	defer done()
	return inst.sandbox.Diff(ctx, w)
}

// Changes lists the paths at which the guest's root differs from its template.
func (inst *Instance) Changes(ctx context.Context) ([]sandbox.Change, error) {
	done, err := inst.power.useFrozen()
	if err != nil {
		return nil, err
	}
	defer done()
	changes, err := inst.sandbox.Changes(ctx)
	return changes, inst.Explain(err)
}

// Explain turns the error of a call to the agent into the cause of the instance's end, if the call failed
// because of that or brought it about. Other errors are returned as they are.
func (inst *Instance) Explain(err error) error {
	switch {
	case errors.Is(err, guest.ErrProtocol):
		inst.blameChannel(err)
	case errors.Is(err, guest.ErrBroken):
		select {
		case <-inst.agent.Done():
			<-inst.life.Done() // watchChannel is deciding
		default:
		}
	}
	if cause := inst.Err(); err != nil && cause != nil {
		return cause
	}
	return err
}

// Kill ends the sandbox and removes it from the host. It is safe to repeat.
func (inst *Instance) Kill(ctx context.Context) error {
	inst.end(ErrKilled)
	err := inst.sandbox.Kill(ctx)
	inst.close()
	if err != nil {
		return fmt.Errorf("killing sandbox %s: %w", inst.ID, err)
	}
	return nil
}

// End makes the instance refuse calls at once, ahead of a Kill.
func (inst *Instance) End() { inst.end(ErrKilled) }

// Detach lets go of the sandbox and leaves it running, for the next driver to adopt.
func (inst *Instance) Detach() {
	inst.end(ErrDetached)
	inst.close()
	inst.sandbox.Detach()
}

func (inst *Instance) close() {
	inst.workers.Wait()
	inst.cpu.Close()
	inst.unpin()
}
