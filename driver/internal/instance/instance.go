// Package instance joins a sandbox to the channel to its agent, and watches over the pair: it puts the
// sandbox to sleep when it is idle, and decides who is to blame when it stops working.
package instance

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/cpu"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Why a box is done, other than by a *Failure.
var (
	ErrKilled   = errors.New("the sandbox was ended")
	ErrDetached = errors.New("the driver is stopping")
)

// Instance is a sandbox whose agent answers. It is safe for concurrent use.
type Instance struct {
	ID     string
	Origin Origin

	root    *image.Root
	sandbox sandbox.Sandbox
	agent   *guest.Client
	cpu     *cpu.Account
	debt    debt
	// patience is how long the agent may take over a call that it should answer at once.
	patience time.Duration

	// life is cancelled, with the cause, once the box can take no more calls.
	life    context.Context
	end     context.CancelCauseFunc
	workers sync.WaitGroup
	unpin   func()
	// oomKills is how many of the host's kills for memory Victims has seen.
	oomKills atomic.Int64
	// stirred tells the keeper that the box was woken or let go.
	stirred chan struct{}

	// power is held while the sandbox wakes or goes to sleep, which can take long. It is taken before mu.
	power sync.Mutex

	// mu is never held across a call to the runtime.
	mu     sync.Mutex
	users  int
	uses   uint64 // rises with every Use, so that the keeper can tell that its answer is stale
	asleep bool
	stills stills
	naps   naps
	// standby says that the sandbox was put to sleep with processes in it, which it may be once it has
	// gone unused for standbyAfter.
	standby      bool
	standbyAfter *time.Duration
	usedAt       time.Time
}

// Config is what the node watches its boxes with.
type Config struct {
	// AgentTimeout is how long an agent may take over a call that it should answer at once.
	AgentTimeout time.Duration
	CPU          *cpu.Monitor
}

// Open connects to the agent of sb. The box takes over sb and root, even when it fails to connect:
// it is then returned done, and Err says why.
func Open(ctx context.Context, id string, origin Origin, root *image.Root, sb sandbox.Sandbox, watch Config) *Instance {
	b := &Instance{
		ID: id, Origin: origin, root: root, sandbox: sb, patience: watch.AgentTimeout,
		unpin: sync.OnceFunc(root.Release), stirred: make(chan struct{}, 1), usedAt: time.Now(),
	}
	b.debt.due = make(chan struct{}, 1)
	b.cpu = watch.CPU.Open(cpuGuest{b}, origin.Shape.VCPUs)
	b.life, b.end = context.WithCancelCause(context.Background())
	b.workers.Go(func() {
		select {
		case <-sb.Done():
			b.end(failureOf(sb.Death()))
		case <-b.life.Done():
		}
	})
	if err := b.connect(ctx); err != nil {
		b.end(err)
		return b
	}
	b.workers.Go(b.watchChannel)
	b.workers.Go(b.keep)
	b.workers.Go(b.repay)
	return b
}

func (b *Instance) connect(ctx context.Context) error {
	select {
	case <-b.sandbox.Done():
		return failureOf(b.sandbox.Death())
	default:
	}
	stream, err := b.sandbox.Channel()
	if err != nil {
		return crashed("opening the channel: %v", err)
	}
	err = b.WithWatchdog(func(patient context.Context) (err error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(patient, cancel)()
		b.agent, err = guest.Connect(ctx, stream, guest.AwaitEgress)
		return err
	})
	if err != nil {
		return crashed("connecting to the agent: %v", err)
	}
	return nil
}

// Manifest describes the box's template.
func (b *Instance) Manifest() image.Manifest { return b.root.Manifest }

// Life is cancelled once the box can take no more calls.
func (b *Instance) Life() context.Context { return b.life }

// Err is nil while the box lives. Then it is a *Failure, ErrKilled or ErrDetached.
func (b *Instance) Err() error { return context.Cause(b.life) }

// Usage returns the host's counters, or zeros once they are gone.
func (b *Instance) Usage() sandbox.Usage {
	usage, err := b.sandbox.Usage()
	if err != nil {
		return sandbox.Usage{}
	}
	return usage
}

// ServeEgress hands the guest's lookups and connections to e, or refuses them if e is nil.
// Until the first call they wait.
func (b *Instance) ServeEgress(e guest.Egress) {
	if b.agent != nil {
		b.agent.ServeEgress(e)
	}
}

// Use wakes the sandbox and keeps it awake until done is called.
func (b *Instance) Use() (agent *guest.Client, done func(), err error) {
	b.power.Lock()
	defer b.power.Unlock()
	b.wake()
	if err := b.Err(); err != nil {
		return nil, nil, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.users++
	b.uses++
	return b.agent, sync.OnceFunc(func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.users--
		b.usedAt = time.Now()
		b.stir()
	}), nil
}

// Explain turns the error of a call to the agent into the cause of the box's end, if the call failed
// because of that or brought it about. Other errors are returned as they are.
func (b *Instance) Explain(err error) error {
	switch {
	case errors.Is(err, guest.ErrProtocol):
		b.blameChannel(err)
	case errors.Is(err, guest.ErrBroken):
		select {
		case <-b.agent.Done():
			<-b.life.Done() // watchChannel is deciding
		default:
		}
	}
	if cause := b.Err(); err != nil && cause != nil {
		return cause
	}
	return err
}

// Kill ends the sandbox and removes it from the host. It is safe to repeat.
func (b *Instance) Kill(ctx context.Context) error {
	b.end(ErrKilled)
	err := b.sandbox.Kill(ctx)
	b.close()
	if err != nil {
		return fmt.Errorf("killing sandbox %s: %w", b.ID, err)
	}
	return nil
}

// End makes the box refuse calls at once, ahead of a Kill.
func (b *Instance) End() { b.end(ErrKilled) }

// Detach lets go of the sandbox and leaves it running, for the next driver to adopt.
func (b *Instance) Detach() {
	b.end(ErrDetached)
	b.close()
	b.sandbox.Detach()
}

func (b *Instance) close() {
	b.workers.Wait()
	b.cpu.Close()
	b.unpin()
}
