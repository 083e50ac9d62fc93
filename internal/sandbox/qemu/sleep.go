package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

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
