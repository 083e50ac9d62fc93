package rollout

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// stallLimit is how long a call that runs no command may take. It is longer than the client's
// patience, so that a plain outage is reported as one.
const stallLimit = api.DefaultRetryFor + 30*time.Second

var errStalled = errors.New("the cluster does not answer")

func withStallLimit(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, stallLimit, errStalled)
}

// refused reports whether the sandbox or the request made a call fail. Whatever is not known to
// be of that kind counts as the platform's, since a masked episode does less harm than a wrong reward.
func refused(err error) bool {
	e, ok := errors.AsType[*api.Error](err)
	if !ok {
		return false
	}
	if e.Fault != "" {
		return e.Fault == api.FaultGuest
	}
	return slices.Contains([]api.Code{
		api.CodeInvalid, api.CodeForbidden, api.CodeNotFound, api.CodeConflict,
		api.CodeTooLarge, api.CodeTemplateFailed, api.CodeUnsatisfiable,
	}, e.Code)
}

func platformFault(err error) verdict { return verdict{status: StatusPlatformFault, err: err} }

// blameTask judges a failure in a sandbox that no step has touched.
func blameTask(err error) verdict {
	if refused(err) {
		return verdict{status: StatusInvalidTask, err: err}
	}
	return platformFault(err)
}

// blameSteps judges a failure in a sandbox that the steps have had their way with.
func blameSteps(err error) verdict {
	if refused(err) {
		return verdict{status: StatusSandboxBroken, err: err}
	}
	return platformFault(err)
}

// blameCommand judges a step or a verifier that gave no result. If the very first is turned
// down while the sandbox is sound, the task asks for something that this cluster does not allow.
func (e *episode) blameCommand(err error) verdict {
	if refusal, ok := errors.AsType[*api.Error](err); ok && refusal.Fault == "" && !e.touched {
		return blameTask(err)
	}
	return blameSteps(err)
}

func disturbance(codes []string) error {
	codes = slices.Compact(slices.Sorted(slices.Values(codes)))
	return fmt.Errorf("the platform disturbed the episode: %s", strings.Join(codes, ", "))
}

// confirm lets a verdict stand only if the lease vouches for it: nothing of ours went wrong
// at any time that it was held. Success needs that as much as failure does.
func (e *episode) confirm(ctx context.Context, v verdict) verdict {
	if v.status == StatusPlatformFault {
		return v
	}
	lease, err := e.readLease(ctx)
	if err != nil {
		return platformFault(fmt.Errorf("reading the lease: %w", err))
	}
	codes := slices.DeleteFunc(slices.Concat(e.disturbed, lease.Disturbed), func(code string) bool {
		return e.bornCut && code == api.DisturbedConnectionCut
	})
	switch {
	case len(codes) > 0:
		return platformFault(disturbance(codes))
	case v.status == StatusInvalidTask && api.CodeOf(v.err) == api.CodeSandboxFailed && lease.Reason != api.ReasonOOM:
		return platformFault(v.err) // a task's files can fill the memory, but cannot kill or hang the agent
	case lease.State == api.StateRunning, lease.Moving():
		return v
	case lease.Fault != api.FaultGuest: // which outlasts the lease, as when its slot was stopped
		return platformFault(fmt.Errorf("the lease was lost: %w", lease.Err()))
	case v.status == StatusInvalidTask, v.status == StatusSandboxBroken:
		return v
	default:
		return verdict{status: StatusSandboxBroken, err: lease.Err()}
	}
}

// control decides whether the steps or the task made grading impossible, by trying
// again in a new sandbox without the steps. The policy has no say in how that goes.
func (e *episode) control(ctx context.Context, broken verdict) verdict {
	resetCtx, cancel := withStallLimit(ctx)
	defer cancel()
	if _, err := e.client.Reset(resetCtx, e.lease, api.ResetRequest{}); err != nil {
		return platformFault(fmt.Errorf("resetting the lease to learn why grading failed: %w", err))
	}
	err := e.setUp(ctx)
	if err == nil {
		err = e.prepareGrading(ctx)
	}
	if err != nil {
		return e.confirm(ctx, blameTask(fmt.Errorf(`even without the steps, "verify_files" and %s cannot be put in place: %w`, verifierDir, err)))
	}
	return broken
}

// watch bounds a call that is safe to repeat. A guest can make one hang, and so can an outage.
// It is the guest's doing only if the call hangs twice while the node answers for the lease.
func (e *episode) watch(ctx context.Context, call func(context.Context) error) error {
	for range 2 {
		callCtx, cancel := withStallLimit(ctx)
		err := call(callCtx)
		stalled := err != nil && errors.Is(context.Cause(callCtx), errStalled)
		cancel()
		if !stalled {
			return err
		}
		// A renewal proves that the node itself answers, and keeps the lease alive for the second try.
		renewCtx, cancel := withStallLimit(ctx)
		lease, err := e.client.Renew(renewCtx, e.lease, api.RenewRequest{})
		cancel()
		if err != nil {
			return err
		} else if lease.Moving() { // it has no node, and the call was waiting for one
			return lease.Err()
		}
	}
	return &api.Error{Code: api.CodeSandboxFailed, Message: "the sandbox hangs", Fault: api.FaultGuest}
}

func (e *episode) readLease(ctx context.Context) (api.Lease, error) {
	ctx, cancel := withStallLimit(ctx)
	defer cancel()
	return e.client.Lease(ctx, e.lease)
}
