package rollout

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/paddock-rl/paddock/api"
)

// episode is one attempt at a task, in one lease.
type episode struct {
	sandbox
	task *Task
	// egress is what the lease was granted, and so what the steps get. A Harbor task has it only until they start.
	egress api.Egress
	// image is set for a Harbor task.
	image api.ImageConfig
	// keep asks for a snapshot in case the episode fails.
	keep bool
	// noCopies grades nothing in a copy. lostInCopy says that the lease was lost during such a grade.
	noCopies, lostInCopy bool

	steps           []api.ExecResult
	stepGrades      []Grade
	failureSnapshot failureSnapshot
	// touched says that a step has run.
	touched bool
}

// play runs the episode and judges it. The verdict means nothing if ctx is done.
func (e *episode) play(ctx context.Context) verdict {
	t := e.task
	req := t.gradeRequest()
	if t.harbor != nil {
		tests, err := t.harbor.Tests.Archive()
		if err != nil {
			return ungraded(StatusInvalidTask, err)
		}
		req.VerifyArchives, req.RequireRewardFile, req.VerifyEnv = []api.Archive{{Path: "/tests", TarGz: tests}}, true, t.harbor.Verifier.Env
	}
	if err := e.setUp(ctx); err != nil {
		return e.confirmSetUp(ctx, err)
	}
	if ended := e.runSteps(ctx, t, req); ended != nil {
		return *ended
	}
	if e.keep {
		e.takeFailureSnapshot(ctx)
	}
	v := e.gradeEnd(ctx, req, t.forks())
	if t.VerifyEachStep && len(t.Steps) > 0 {
		e.stepGrades = append(e.stepGrades, v.Grade)
	}
	return v
}

// setUp writes the task's files, and makes sure that its commands can start.
func (e *episode) setUp(ctx context.Context) error {
	t := e.task
	if t.VerifyEgress != nil {
		// Only the node knows the pool's ceiling. It is asked now, before the steps are spent on a task that cannot be graded.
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
		if err := e.write(ctx, t.resolve(name), t.Files[name], t.User); err != nil {
			return fmt.Errorf(`field "files": %w`, err)
		}
	}
	if err := e.probe(ctx, t.Cwd, t.User); err != nil {
		return fmt.Errorf(`field "user": %w`, err)
	}
	if err := e.probe(ctx, t.Cwd, t.VerifyUser); err != nil {
		return fmt.Errorf(`field "verify_user": %w`, err)
	}
	return nil
}

// runSteps returns a verdict only if the attempt ends before its grade. It goes on after a step that
// fails or times out: that is the policy's business.
func (e *episode) runSteps(ctx context.Context, t *Task, req api.GradeRequest) *verdict {
	for i, step := range t.Steps {
		if err := e.runStep(ctx, t, step); err != nil {
			return new(e.confirm(ctx, e.blameStep(ctx, t, fmt.Errorf("steps[%d]: %w", i, err))))
		}
		if t.VerifyEachStep && i < len(t.Steps)-1 { // the last step's grade is the episode's
			if ended := e.gradeStep(ctx, req); ended != nil {
				return ended
			}
		}
	}
	return nil
}

func (e *episode) runStep(ctx context.Context, t *Task, step string) error {
	if err := checkStep(step); err != nil {
		e.steps = append(e.steps, notRun(err))
		return nil
	}
	result, err := e.client.Exec(ctx, e.lease, t.stepRequest(step))
	if err != nil {
		return err
	}
	e.steps, e.touched = append(e.steps, result), true
	if result.Verdict() == api.VerdictPlatform {
		return disturbance(result.Disturbed) // the rest would be thrown away
	}
	return nil
}
