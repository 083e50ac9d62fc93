package state

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
)

// ErrDetached says that a handle was used after Detach.
var ErrDetached = errors.New("the sandbox was detached: adopt it again")

// Steps are the parts of a Life that differ between runtimes.
type Steps struct {
	// Wake undoes a sleep, and clears Asleep. It is called with Still held.
	Wake func() error
	// Remove ends the guest, and removes every trace of it.
	Remove func(context.Context) error
	// Close closes the handle's files, once its watchers have ended.
	Close func()
	// Forget takes the handle off its Roster.
	Forget func()
	// Cgroup returns the sandbox's cgroup.
	Cgroup func() *cgroup.Group
}

// Life is what every runtime's handle embeds. It has the methods of sandbox.Sandbox that are the same in all.
type Life struct {
	ID, Dir string
	steps   Steps

	// Attached ends at Detach or after Kill, and must stop the Watchers.
	Attached context.Context
	detach   context.CancelFunc
	Watchers sync.WaitGroup

	// death is set before done is closed.
	done  chan struct{}
	death sandbox.Death

	// Still is held by what holds the guest still or needs it awake: Sleep, Wake, Snapshot and Diff.
	Still  sync.Mutex
	Asleep atomic.Bool

	// ending is held by Kill and Detach.
	ending  sync.Mutex
	removed bool
}

// NewLife returns the life of a sandbox that is attached, awake and not yet dead.
func NewLife(id, dir string, steps Steps) *Life {
	l := &Life{ID: id, Dir: dir, steps: steps, done: make(chan struct{})}
	l.Attached, l.detach = context.WithCancel(context.Background())
	return l
}

// Path is that of a file in the sandbox's directory.
func (l *Life) Path(name string) string { return filepath.Join(l.Dir, name) }

// Wake implements sandbox.Sandbox.
func (l *Life) Wake() error {
	if !l.Asleep.Load() {
		return nil
	}
	l.Still.Lock()
	defer l.Still.Unlock()
	if err := l.steps.Wake(); err != nil {
		return fmt.Errorf("wake sandbox %s: %w", l.ID, err)
	}
	return nil
}

// SetWeight implements sandbox.Sandbox.
func (l *Life) SetWeight(weight int) error {
	if err := l.steps.Cgroup().SetWeight(weight); err != nil {
		return fmt.Errorf("set the weight of sandbox %s: %w", l.ID, err)
	}
	return nil
}

// Demand implements sandbox.Sandbox.
func (l *Life) Demand() (sandbox.Demand, error) { return l.steps.Cgroup().Demand() }

// Done implements sandbox.Sandbox.
func (l *Life) Done() <-chan struct{} { return l.done }

// Death implements sandbox.Sandbox.
func (l *Life) Death() sandbox.Death {
	select {
	case <-l.done:
		return l.death
	default:
		return sandbox.Death{}
	}
}

// Settle closes Done. It is called at most once.
func (l *Life) Settle(death sandbox.Death) {
	l.death = death
	close(l.done)
}

// Over returns ErrDead after Settle, and otherwise ErrDetached after Detach.
func (l *Life) Over() error {
	select {
	case <-l.done:
		return ErrDead
	default:
	}
	if l.Attached.Err() != nil {
		return ErrDetached
	}
	return nil
}

// Kill implements sandbox.Sandbox.
func (l *Life) Kill(ctx context.Context) error {
	l.ending.Lock()
	defer l.ending.Unlock()
	if l.removed {
		return nil
	}
	err := ErrDetached
	if l.Attached.Err() == nil {
		err = l.steps.Remove(ctx)
	}
	if err != nil {
		return fmt.Errorf("kill sandbox %s: %w", l.ID, err)
	}
	l.removed = true
	l.Release()
	l.steps.Forget()
	return nil
}

// Detach implements sandbox.Sandbox.
func (l *Life) Detach() {
	l.ending.Lock()
	defer l.ending.Unlock()
	if l.Attached.Err() == nil {
		l.Release()
		l.steps.Forget()
	}
}

// Release is Detach for a handle that is on no Roster. Unlike Detach, it may be called within Roster.Attach.
func (l *Life) Release() {
	l.detach()
	l.Watchers.Wait()
	l.steps.Close()
}

// Signal signals the process that runs a guest, or returns ErrDead.
func Signal(p *pidfd.Process, signal unix.Signal) error {
	err := p.Signal(signal)
	if errors.Is(err, pidfd.ErrGone) {
		return ErrDead
	}
	return err
}
