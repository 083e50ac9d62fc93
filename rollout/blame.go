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

// transferLimit takes its place for a directory, which may be large.
const transferLimit = 10 * time.Minute

var (
	errStalled = errors.New("the cluster does not answer")
	// errHangs is the guest's doing once steps have run: the way to the agent was found to work after each hang.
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

func platformFault(err error) verdict { return ungraded(StatusPlatformFault, err) }

// blameTask judges a failure in a sandbox that no step has touched.
func blameTask(err error) verdict {
	if refused(err) {
		return ungraded(StatusInvalidTask, err)
	}
	return platformFault(err)
}

// blameSteps judges a failure in a sandbox in which steps have run.
func blameSteps(err error) verdict {
	if refused(err) || errors.Is(err, errHangs) {
		return ungraded(StatusSandboxBroken, err)
	}
	return platformFault(err)
}

// blameGrade judges a call for a grade that failed. The steps have no part in the request, so if that is
// found wrong, the task is to blame.
func blameGrade(err error) verdict {
	wrongRequest := []api.Code{api.CodeInvalid, api.CodeForbidden, api.CodeTooLarge, api.CodeUnsatisfiable}
	if refusal, ok := errors.AsType[*api.Error](err); ok && refusal.Fault == "" && slices.Contains(wrongRequest, refusal.Code) {
		return blameTask(err)
	}
	return blameSteps(err)
}

// blameStep judges a step that gave no result. If the very first is turned down, the task is to blame only
// if the same request is turned down without the policy's text.
func (e *episode) blameStep(ctx context.Context, s *stage, err error) verdict {
	if refusal, ok := errors.AsType[*api.Error](err); ok && refusal.Fault == "" && !e.touched {
		if _, idleErr := e.client.Exec(ctx, e.lease, s.stepRequest(idleCommand)); idleErr != nil {
			return blameTask(idleErr)
		}
	}
	return blameSteps(err)
}

// blameStageSetUp judges a failure to begin stage i. Earlier steps may have caused that, unless they are the
// oracle's, or the oracle's did no better.
func (e *episode) blameStageSetUp(ctx context.Context, i int, err error) verdict {
	if s := &e.stages[i]; i == 0 || s.solution != nil || s.reference.Status == StatusInvalidTask {
		return e.confirmSetUp(ctx, err)
	}
	return e.confirm(ctx, blameSteps(err))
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

// confirm compares v with the node's verdict on the lease, which overrides it: the platform may have
// caused what looked like the guest's doing, and the guest what looked like an outage.
func (s sandbox) confirm(ctx context.Context, v verdict) verdict {
	lease, err := s.readLease(ctx)
	switch {
	case err != nil && v.Status == StatusPlatformFault:
		return v
	case err != nil:
		return platformFault(fmt.Errorf("reading the lease: %w", err))
	case lease.Verdict() == api.VerdictPlatform:
		return platformFault(lost(lease))
	case lease.Verdict() == api.VerdictGuest && v.Status == StatusSandboxBroken:
		return v
	case lease.Verdict() == api.VerdictGuest:
		return ungraded(StatusSandboxBroken, lease.Err())
	case lease.State == api.StateRunning, lease.Moving():
		return v
	default: // it expired, or another caller paused or released it
		return platformFault(lost(lease))
	}
}

// confirmSetUp judges a failure before the first step, when all that runs in the sandbox is the task's.
func (s sandbox) confirmSetUp(ctx context.Context, err error) verdict {
	v := s.confirm(ctx, blameTask(err))
	if v.Status == StatusSandboxBroken {
		return ungraded(StatusInvalidTask, err)
	}
	return v
}

// watch puts a time limit on a call that is safe to repeat. Both a guest and an outage can make a call
// hang, so a hang alone blames nobody. Only the node can tell whether the guest has stopped its agent.
func (s sandbox) watch(ctx context.Context, call func(context.Context) error) error {
	return s.watchFor(ctx, stallLimit, call)
}

func (s sandbox) watchFor(ctx context.Context, limit time.Duration, call func(context.Context) error) error {
	for range 2 {
		callCtx, cancel := context.WithTimeoutCause(ctx, limit, errStalled)
		err := call(callCtx)
		stalled := err != nil && errors.Is(context.Cause(callCtx), errStalled)
		cancel()
		if !stalled {
			return err
		}
		if err := s.pingAgent(ctx); err != nil {
			return err
		}
	}
	return errHangs
}

// pingAgent makes a call that the node's watchdog covers: either the agent answers, or the node fails
// the lease and gives its verdict.
func (s sandbox) pingAgent(ctx context.Context) error {
	ctx, cancel := withStallLimit(ctx)
	defer cancel()
	_, err := s.client.Processes(ctx, s.lease)
	return err
}
