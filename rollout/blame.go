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
// time for retries, so that a plain outage is reported as one.
const stallLimit = api.DefaultRetryFor + 30*time.Second

var (
	errStalled = errors.New("the cluster does not answer")
	// errHangs counts against the guest only if it comes back in each new sandbox that has the same steps.
	errHangs = errors.New("the call hangs, though the sandbox's agent answers")
)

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

// quotaUnreachable reports a quota that no waiting can meet.
func quotaUnreachable(err error) bool {
	e, ok := errors.AsType[*api.Error](err)
	return ok && e.Code == api.CodeQuota && !e.Retryable
}

func platformFault(err error) verdict { return verdict{status: StatusPlatformFault, err: err} }

// blameTask judges a failure in a sandbox that no step has touched.
func blameTask(err error) verdict {
	if refused(err) {
		return verdict{status: StatusInvalidTask, err: err}
	}
	return platformFault(err)
}

// blameSteps judges a failure in a sandbox in which steps have run.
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
	return fmt.Errorf("the platform disturbed the episode: %s", strings.Join(codes, ", "))
}

// lost explains why the platform is to blame for a lease's episode.
func lost(lease api.Lease) error {
	if len(lease.Disturbed) > 0 {
		return disturbance(lease.Disturbed)
	}
	return fmt.Errorf("the lease was lost: %w", lease.Err())
}

// confirm compares v with the node's verdict on the lease, which overrides it. Every outcome is
// checked: the platform may have disturbed a success, and the guest may have caused what looked like an outage.
func (e *episode) confirm(ctx context.Context, v verdict) verdict {
	lease, err := e.readLease(ctx)
	switch {
	case err != nil && v.status == StatusPlatformFault:
		return v
	case err != nil:
		return platformFault(fmt.Errorf("reading the lease: %w", err))
	case lease.Verdict() == api.VerdictPlatform:
		return platformFault(lost(lease))
	case lease.Verdict() == api.VerdictGuest && v.status == StatusSandboxBroken:
		return v
	case lease.Verdict() == api.VerdictGuest:
		return verdict{status: StatusSandboxBroken, err: lease.Err()}
	case lease.State == api.StateRunning, lease.Moving():
		return v
	default: // it expired, or another caller paused or released it
		return platformFault(lost(lease))
	}
}

// confirmSetUp judges a failure before the first step, when all that runs in the sandbox is the task's.
func (e *episode) confirmSetUp(ctx context.Context, err error) verdict {
	v := e.confirm(ctx, blameTask(err))
	if v.status == StatusSandboxBroken {
		return verdict{status: StatusInvalidTask, err: err}
	}
	return v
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
		return e.confirmSetUp(ctx, fmt.Errorf(`even without the steps, "verify_files" and %s cannot be put in place: %w`, verifierDir, err))
	}
	return broken
}

// watch puts a time limit on a call that is safe to repeat. Both a guest and an outage can make a call
// hang, so a hang alone blames nobody. Only the node can tell whether the guest has stopped its agent.
func (e *episode) watch(ctx context.Context, call func(context.Context) error) error {
	for range 2 {
		callCtx, cancel := withStallLimit(ctx)
		err := call(callCtx)
		stalled := err != nil && errors.Is(context.Cause(callCtx), errStalled)
		cancel()
		if !stalled {
			return err
		}
		if err := e.pingAgent(ctx); err != nil {
			return err
		}
	}
	return errHangs
}

// pingAgent makes a call that the node's watchdog covers: either the agent answers, or the node fails
// the lease and gives its verdict.
func (e *episode) pingAgent(ctx context.Context) error {
	ctx, cancel := withStallLimit(ctx)
	defer cancel()
	_, err := e.client.Processes(ctx, e.lease)
	return err
}

func (e *episode) readLease(ctx context.Context) (api.Lease, error) {
	ctx, cancel := withStallLimit(ctx)
	defer cancel()
	return e.client.Lease(ctx, e.lease)
}
