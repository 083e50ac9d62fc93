package instance

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// ErrUnsaveable refuses all that needs a snapshot of a sandbox with a GPU.
var ErrUnsaveable = api.Errorf(api.CodeUnsatisfiable,
	"a sandbox with a GPU can be neither saved nor restored, so it has no snapshots, forks, pauses or checkpoints")

// stills adds up the time for which we held a sandbox still while it was in use.
type stills struct {
	open  int
	since time.Time
	total time.Duration
}

// Snapshot writes the sandbox into the empty directory dir, and lets it go on.
func (b *Instance) Snapshot(ctx context.Context, dir string) error {
	if b.Origin.HasGPUs() {
		return ErrUnsaveable
	}
	return b.holdStill(func() error {
		if err := b.sandbox.Snapshot(ctx, dir); err != nil {
			return fmt.Errorf("taking a snapshot: %w", err)
		}
		return nil
	})
}

// Diff writes what the guest has changed in its root as an OCI layer.
func (b *Instance) Diff(ctx context.Context, w io.Writer) error {
	return b.holdStill(func() error { return b.sandbox.Diff(ctx, w) })
}

// FrozenTime returns how long the sandbox has been held still while in use. No timeout counts that time.
func (b *Instance) FrozenTime() time.Duration {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.stills.open > 0 {
		return b.stills.total + time.Since(b.stills.since)
	}
	return b.stills.total
}

func (b *Instance) still() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.asleep || b.stills.open > 0
}

// Freeze stops the guest, even in the middle of calls, until release is called or the box is killed.
func (b *Instance) Freeze() (release func()) {
	end, err := b.beginStill()
	if err != nil {
		return func() {}
	}
	if err := b.sandbox.Sleep(true); err != nil {
		b.endUnlessDead(crashed("holding the sandbox still: %v", err))
	}
	return func() {
		defer end()
		if b.Err() != nil {
			return
		}
		if err := b.sandbox.Wake(); err != nil {
			b.endUnlessDead(crashed("waking the sandbox: %v", err))
		}
	}
}

func (b *Instance) holdStill(during func() error) error {
	end, err := b.beginStill()
	if err != nil {
		return err
	}
	defer end()
	return during()
}

func (b *Instance) beginStill() (end func(), err error) {
	_, done, err := b.Use()
	if err != nil {
		return nil, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.stills.open++; b.stills.open == 1 {
		b.stills.since = time.Now()
	}
	return func() {
		defer done()
		b.mu.Lock()
		defer b.mu.Unlock()
		if b.stills.open--; b.stills.open == 0 {
			b.stills.total += time.Since(b.stills.since)
		}
	}, nil
}
