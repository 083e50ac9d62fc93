package lease

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/internal/guest"
)

var (
	// ErrInterrupted is the error of a call that a move cut into. Its effect may or may not have moved too.
	ErrInterrupted error = api.Errorf(api.CodeUnavailable, "the lease moved to another slot during the call, which may have had its effect")

	errRestarting error = api.Errorf(api.CodeUnavailable, "the node's driver is restarting; repeat the call")
	errEvicted    error = api.Errorf(api.CodeUnavailable, "Nomad stopped the lease's slot; repeat the call")
	errReset      error = api.Errorf(api.CodeConflict, "the lease was reset during the call")
)

// caller makes calls on behalf of the lease's holder, and decides whom their errors blame.
type caller struct {
	*scope
	state *state
}

// call is a use of the lease's sandbox. Until done, the sandbox is awake and the TTL stands still.
type call struct {
	instance *instance.Instance
	agent    *guest.Client
	ticket   *ticket
	done     func()
}

// admit waits at the gate with a ticket, which it takes over. The TTL stands still from now until done.
func (c *caller) admit(ctx context.Context, t *ticket) (done func(), err error) {
	release := c.ttl.hold()
	done = func() {
		t.leave()
		release()
	}
	if err := t.wait(ctx); err != nil {
		done()
		return nil, err
	}
	return done, nil
}

// exclusive admits an exclusive call. The context that it returns also ends with the lease.
func (c *caller) exclusive(ctx context.Context) (_ context.Context, turn *ticket, done func(), err error) {
	turn = c.gate.queue(exclusiveCall)
	leave, err := c.admit(ctx, turn)
	if err != nil {
		return nil, nil, nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	unhook := context.AfterFunc(c.life, cancel)
	return ctx, turn, func() {
		unhook()
		cancel()
		leave()
	}, nil
}

// enter admits a call into the sandbox, or says why the lease has no sandbox to take it.
func (c *caller) enter(ctx context.Context, t *ticket) (*call, error) {
	leave, err := c.admit(ctx, t)
	if err != nil {
		return nil, err
	}
	inst, err := c.state.sandbox()
	if err != nil {
		leave()
		return nil, err
	}
	if c.host.DiskLow() { // there may be room again by the time that the call ends
		c.state.disturb(api.DisturbedNodeOutOfDisk)
	}
	agent, release, err := inst.Use()
	if err != nil {
		defer leave()
		return nil, c.explain(inst, err)
	}
	return &call{instance: inst, agent: agent, ticket: t, done: func() {
		release()
		leave()
	}}, nil
}

// do runs f as one call into the sandbox, and turns its error into the one that the caller should see.
func (c *caller) do(ctx context.Context, kind callKind, f func(*instance.Instance, *guest.Client) error) error {
	call, err := c.enter(ctx, c.gate.queue(kind))
	if err != nil {
		return err
	}
	defer call.done()
	err = f(call.instance, call.agent)
	if lost := c.gate.awaitResult(); lost != nil {
		if stored, _ := c.state.read(); stored.View.Moving() {
			return ErrInterrupted
		}
		return lost
	}
	return c.explain(call.instance, err)
}

// withWatchdog is do for a call that a sound agent answers at once. f gets the watchdog's context.
func (c *caller) withWatchdog(ctx context.Context, f func(context.Context, *instance.Instance, *guest.Client) error) error {
	return c.do(ctx, plainCall, func(inst *instance.Instance, agent *guest.Client) error {
		return inst.WithWatchdog(func(ctx context.Context) error { return f(ctx, inst, agent) })
	})
}

// explain turns the error of a call into inst into what the caller should see. Nothing that the guest
// can bring about may come out as the platform's fault, which is what any other error becomes.
func (c *caller) explain(inst *instance.Instance, err error) error {
	if err == nil {
		return nil
	}
	err = inst.Explain(err)
	if cause := inst.Err(); cause != nil {
		c.state.fail(inst, cause)
		_, err := c.state.sandbox()
		return cmp.Or(err, errReset)
	}
	var refusal *api.Error
	if refused, ok := errors.AsType[*guest.Error](err); ok {
		refusal = c.refusalOf(refused)
	} else if errors.Is(err, guest.ErrBroken) { // the channel stands, so the agent dropped this one call
		refusal = &api.Error{Code: api.CodeConflict, Message: "the sandbox's agent broke off the call", Fault: api.FaultGuest}
	} else {
		return err
	}
	// The guest is blamed only while the platform has not disturbed the episode.
	if refusal.Fault == api.FaultGuest {
		c.state.observe(inst)
		if codes := c.state.disturbedSince(time.Time{}); len(codes) > 0 {
			refusal.Fault = api.FaultPlatform
			refusal.Message += ", after the platform disturbed the episode: " + strings.Join(codes, ", ")
		}
	}
	return refusal
}

func (c *caller) refusalOf(refused *guest.Error) *api.Error {
	code, fault := api.CodeInvalid, api.Fault("")
	switch refused.Kind {
	case guest.KindNotFound:
		code = api.CodeNotFound
	case guest.KindConflict:
		code = api.CodeConflict
	case guest.KindTooLarge:
		code = api.CodeTooLarge
	case guest.KindNoSpace:
		if c.host.DiskLow() {
			c.state.disturb(api.DisturbedNodeOutOfDisk)
			return api.Errorf(api.CodeUnavailable, "the node is out of disk: %s", refused.Message)
		}
		code, fault = api.CodeTooLarge, api.FaultGuest
	case guest.KindInvalid, guest.KindDenied:
	default:
		code, fault = api.CodeConflict, api.FaultGuest
	}
	return &api.Error{Code: code, Message: refused.Message, Fault: fault}
}

// StartError says whose fault it is that a sandbox could not be made.
func StartError(err error) error {
	switch {
	case errors.Is(err, snapshots.ErrUnusable):
		return &api.Error{Code: api.CodeUnsatisfiable, Message: err.Error(), Fault: api.FaultPlatform}
	case errors.Is(err, spares.ErrVolumes):
		return api.Errorf(api.CodeUnsatisfiable, "%v", err)
	case errors.Is(err, spares.ErrTemplate):
		return api.Errorf(api.CodeTemplateFailed, "%v", err)
	default:
		return api.Errorf(api.CodeUnavailable, "%v", err)
	}
}
