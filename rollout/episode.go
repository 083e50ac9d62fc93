package rollout

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

// idleCommand does nothing, and needs only the shell.
const idleCommand = ":"

// episode is one attempt at a task, in one lease; or the grading of a fork of that lease.
type episode struct {
	client *api.Client
	task   *Task
	lease  string
	// egress is what the lease was granted, and so what the steps get. A Harbor task has it only until they start.
	egress api.Egress
	// image is set for a Harbor task.
	image api.ImageConfig
	// forkLimit is nil unless the lease's pool has episodes that fork.
	forkLimit *forkLimit
	// keep asks for a snapshot in case the episode fails.
	keep bool
	// hungBefore says that grading hung in an earlier attempt; hung, that it did in this one.
	hungBefore, hung bool

	steps      []api.ExecResult
	stepGrades []Grade
	verify     *api.ExecResult
	// verifyLease is the fork that verify ran in.
	verifyLease     string
	failureSnapshot failureSnapshot
	// touched says that a step has run.
	touched bool
	// prepared says that this fork was made ready for its verifier.
	prepared bool
	// noSlotForFork says that a fork gave up waiting for a slot.
	noSlotForFork bool
	// stray says that a fork may not have been released.
	stray bool
}

// play runs the episode and judges it. The verdict means nothing if ctx is done.
func (e *episode) play(ctx context.Context) verdict {
	if err := e.setUp(ctx); err != nil {
		return e.confirmSetUp(ctx, err)
	}
	if err := e.runSteps(ctx); err != nil {
		return e.confirm(ctx, e.blameCommand(err))
	}
	if e.keep {
		e.takeFailureSnapshot(ctx)
	}
	v := e.gradeEnd(ctx)
	e.hung = v.status == StatusPlatformFault && errors.Is(v.err, errHangs)
	if e.hung && e.hungBefore {
		v = e.control(ctx, verdict{status: StatusSandboxBroken, err: v.err})
	}
	if e.task.VerifyEachStep && len(e.steps) > 0 {
		e.stepGrades = append(e.stepGrades, v.grade(e.verify))
	}
	return v
}

// gradeEnd grades the episode after its last step. If the task asks for a fork and no fork can run the
// verifier, it grades in the lease itself. That is safe, because no step is left to see the hidden tests,
// and it means that a guest cannot avoid its grade by making forks fail.
func (e *episode) gradeEnd(ctx context.Context) verdict {
	if e.task.forks() {
		if v, fork := e.gradeInFork(ctx); fork.prepared && v.status != StatusPlatformFault {
			e.verify, e.verifyLease = fork.verify, fork.lease
			return v
		}
	}
	if err := e.prepareGrading(ctx); err != nil {
		v := e.confirm(ctx, blameSteps(err))
		if v.status == StatusSandboxBroken {
			return e.control(ctx, v)
		}
		return v
	}
	return e.confirm(ctx, e.grade(ctx))
}

// setUp writes the task's files, and makes sure that its commands can start.
func (e *episode) setUp(ctx context.Context) error {
	t := e.task
	if t.VerifyEgress != nil {
		// Only the node knows the pool's ceiling. It is asked now, while nothing of the task is in the sandbox.
		if err := e.setEgress(ctx, *t.VerifyEgress); err != nil {
			return fmt.Errorf(`field "verify_egress": %w`, err)
		}
		if err := e.setEgress(ctx, e.egress); err != nil {
			return err
		}
	}
	if t.Cwd != "" {
		if err := e.writeDirs(ctx, t.Cwd, t.User, 0o755); err != nil {
			return fmt.Errorf(`field "cwd": making %s: %w`, t.Cwd, err)
		}
	}
	if t.harbor != nil {
		if err := e.startHarbor(ctx); err != nil {
			return err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(t.Files)) {
		if err := e.write(ctx, t.resolve(name), t.Files[name], api.WriteOptions{User: t.User}); err != nil {
			return fmt.Errorf(`field "files": %w`, err)
		}
	}
	if err := e.probe(ctx, t.User); err != nil {
		return fmt.Errorf(`field "user": %w`, err)
	}
	if err := e.probe(ctx, t.VerifyUser); err != nil {
		return fmt.Errorf(`field "verify_user": %w`, err)
	}
	return nil
}

// probe starts a command as a user that the task names. One that cannot start merely exits
// 126 or 127, so a misspelled user would otherwise score 0 in every episode.
func (e *episode) probe(ctx context.Context, user string) error {
	if user == "" {
		return nil
	}
	result, err := e.client.Exec(ctx, e.lease, api.ExecRequest{Program: api.Program{Command: idleCommand, Cwd: e.task.Cwd, User: user}})
	if err == nil && result.ExitCode != nil && (*result.ExitCode == 126 || *result.ExitCode == 127) {
		return api.Errorf(api.CodeInvalid, "no command can start as %q: %s", user, strings.TrimSpace(result.Stderr))
	}
	return err
}

// runSteps goes on after a step that fails or times out: that is the policy's business.
func (e *episode) runSteps(ctx context.Context) error {
	for i, step := range e.task.Steps {
		result, err := e.client.Exec(ctx, e.lease, e.task.stepRequest(step))
		if err != nil {
			return fmt.Errorf("steps[%d]: %w", i, err)
		}
		e.steps, e.touched = append(e.steps, result), true
		if result.Verdict() == api.VerdictPlatform {
			return disturbance(result.Disturbed) // the rest would be thrown away
		}
		if e.task.VerifyEachStep && i < len(e.task.Steps)-1 { // the last step's grade is the episode's
			if err := e.gradeStep(ctx); err != nil {
				return fmt.Errorf("grading steps[%d]: %w", i, err)
			}
		}
	}
	return nil
}

// setEgress is the node's work alone, so the guest cannot be why it hangs.
func (e *episode) setEgress(ctx context.Context, egress api.Egress) error {
	ctx, cancel := withStallLimit(ctx)
	defer cancel()
	if _, err := e.client.SetEgress(ctx, e.lease, egress); err != nil {
		return fmt.Errorf("setting the network: %w", err)
	}
	return nil
}

func (e *episode) write(ctx context.Context, path, content string, opts api.WriteOptions) error {
	err := e.watch(ctx, func(ctx context.Context) error {
		return e.client.WriteFile(ctx, e.lease, path, strings.NewReader(content), opts)
	})
	if err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	return nil
}

func (e *episode) remove(ctx context.Context, path string) error {
	err := e.watch(ctx, func(ctx context.Context) error { return e.client.RemoveFile(ctx, e.lease, path) })
	if err != nil {
		return fmt.Errorf("removing %s: %w", path, err)
	}
	return nil
}
