package lease

import (
	"context"
	"slices"

	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/guest"
)

// kind says how long a move waits for a call.
type kind int

const (
	// plain calls are lost if a move cuts into them.
	plain kind = iota
	// A command goes on after a move.
	command
	// A follower reads the output of a process, and can attach again.
	follower
	// A watcher waits for something that may never happen.
	watcher
)

// call is a use of the lease's sandbox. Until done, the sandbox is awake and the TTL stands still.
type call struct {
	box   *instance.Instance
	agent *guest.Client
	kind  kind
	done  func()
	over  bool // guarded by the lease's mutex
}

// enter starts a call, or says why the lease has no sandbox to take it.
func (l *Lease) enter(kind kind) (*call, error) {
	for l.lockThawed(); l.awaitOpenLocked(); l.lockThawed() {
		l.mu.Unlock()
	}
	end, err := l.beginLocked()
	c, failed := &call{box: l.box, kind: kind}, l.state.View.Err()
	if err != nil {
		l.mu.Unlock()
		return nil, err
	}
	l.inside = append(l.inside, c)
	if c.box != nil {
		l.inspectDiskLocked() // there may be room again by the time that the call ends
	}
	l.mu.Unlock()
	leave := func() {
		l.mu.Lock()
		l.inside, c.over = slices.DeleteFunc(l.inside, func(other *call) bool { return other == c }), true
		l.mu.Unlock()
		end()
	}
	if c.box == nil {
		leave()
		return nil, failed
	}
	agent, release, err := c.box.Use()
	if err != nil {
		defer leave()
		return nil, l.explain(c.box, err)
	}
	c.agent, c.done = agent, func() { release(); leave() }
	return c, nil
}

// Do runs f as one call into the sandbox, and turns its error into the one that the caller should see.
func (l *Lease) Do(f func(*instance.Instance, *guest.Client) error) error { return l.do(plain, f) }

func (l *Lease) do(kind kind, f func(*instance.Instance, *guest.Client) error) error {
	c, err := l.enter(kind)
	if err != nil {
		return err
	}
	defer c.done()
	err = f(c.box, c.agent)
	if paused := l.overtaken(); paused != nil {
		if l.View().Moving() {
			return ErrInterrupted
		}
		return paused
	}
	return l.explain(c.box, err)
}

// insist is Do for a call that a sound agent answers at once.
func (l *Lease) insist(f func(context.Context, *instance.Instance, *guest.Client) error) error {
	return l.Do(func(b *instance.Instance, agent *guest.Client) error {
		return b.WithWatchdog(func(ctx context.Context) error { return f(ctx, b, agent) })
	})
}
