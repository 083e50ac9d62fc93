package gvisor

import (
	"context"
	"fmt"
)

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
