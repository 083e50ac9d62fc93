package qemu

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/internal/guest/machine/control"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/qmp"
)

// answerLimit bounds a step that should take a moment, so that neither a guest nor a QEMU that it has
// taken over can drag it out.
const answerLimit = time.Minute

var errSilent = errors.New("no answer in time")

// withAnswerLimit fails with errSilent if call takes longer than answerLimit.
func withAnswerLimit(ctx context.Context, call func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	err := call(limited)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return errSilent
	}
	return err
}

// command calls QEMU's monitor.
func (b *qemuSandbox) command(ctx context.Context, name string, args qmp.Args, result any) error {
	err := withAnswerLimit(ctx, func(ctx context.Context) error { return b.monitor.Call(ctx, name, args, result) })
	if errors.Is(err, errSilent) {
		return fmt.Errorf("QEMU's %s: %w", name, err)
	}
	return err
}

// callInit makes a call to init that a sound guest always answers.
func (b *qemuSandbox) callInit(ctx context.Context, verb string, call func(context.Context) error) error {
	return b.blame(ctx, verb, withAnswerLimit(ctx, call))
}

// blame ends a guest that has kept its init from answering. As a mere error that would count as the
// platform's fault, and spare the guest the score of its episode. The host must be well for the guest to be blamed.
func (b *qemuSandbox) blame(ctx context.Context, verb string, err error) error {
	if !errors.Is(err, errSilent) && !errors.Is(err, control.ErrProtocol) {
		return err
	}
	if _, err := b.checkStatus(ctx); err != nil {
		return err
	}
	finding := state.GuestFault(state.OneLine(err.Error()))
	if errors.Is(err, errSilent) {
		finding = b.diagnose(ctx)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	b.killFor(finding.Cause, fmt.Sprintf("the guest did not %s: %s", verb, finding.Detail))
	return state.ErrDead
}

// explain turns the error of a link that broke into the death that broke it.
func (b *qemuSandbox) explain(ctx context.Context, err error) error {
	if !errors.Is(err, state.ErrDead) && !errors.Is(err, qmp.ErrClosed) && !errors.Is(err, control.ErrBroken) {
		return err
	}
	select {
	case <-b.Done():
	case <-b.Attached.Done():
	case <-ctx.Done():
		return ctx.Err()
	}
	if death := b.Death(); death.Cause != "" {
		return fmt.Errorf("%w: %s", state.ErrDead, death.Detail)
	}
	return state.ErrDetached
}
