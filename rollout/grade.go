package rollout

import (
	"context"
	"errors"
	"fmt"

	"github.com/paddock-rl/paddock/api"
)

// errNoCopy is the grade of a step in an attempt that makes no copies.
var errNoCopy = errors.New("the step was not graded, since an earlier attempt was lost while its sandbox was copied")

// GradeInFork grades a copy of a lease as it is now, by the task's fields for grading, its Cwd and its Files.
// The lease goes on untouched, and the copy needs no slot.
//
// It is api.Client.Grade for a Task, except that a call which fails becomes a Status too.
// The error is for a task that is not valid, or the cause of ctx.
func GradeInFork(ctx context.Context, client *api.Client, lease string, task Task) (Grade, error) {
	if task.harbor != nil {
		return Grade{}, errors.New("a Harbor task's network depends on its pool, so only Run can grade it")
	}
	if err := task.checkContent(); err != nil {
		return Grade{}, err
	}
	v := sandbox{client: client, lease: lease}.grade(ctx, task.gradeRequest())
	if v.Status == StatusPlatformFault && ctx.Err() != nil {
		return Grade{}, context.Cause(ctx)
	}
	return v.Grade, nil
}

// grade asks the node for a grade. That accounts for the lease's verdict, so only a call that fails is judged here.
func (s sandbox) grade(ctx context.Context, req api.GradeRequest) verdict {
	grade, err := s.client.Grade(ctx, s.lease, req)
	if err != nil {
		return s.confirm(ctx, blameGrade(fmt.Errorf("grading: %w", err)))
	}
	return verdict{Grade: grade}
}

// gradeStage grades by a stage's verifier. The node takes one that cannot run without the steps for broken.
// If it ran after the oracle's, the task is to supply what it lacks, and the episode has failed to.
func (s sandbox) gradeStage(ctx context.Context, stage *stage, inPlace bool) verdict {
	req := stage.request
	req.InPlace = inPlace
	v := s.grade(ctx, req)
	if v.Status == StatusInvalidTask && v.Verify != nil && earned(stage.reference) {
		v.Status, v.Reward, v.Error = StatusOK, new(0.0), nil
	}
	return v
}

// gradeCopy grades a copy of the sandbox. sound says that no copy could be graded though the episode's own
// sandbox is sound, so that the episode can go on.
func (e *episode) gradeCopy(ctx context.Context, s *stage) (v verdict, sound bool) {
	if e.noCopies {
		return platformFault(errNoCopy), true
	}
	v = e.gradeStage(ctx, s, false)
	if api.CodeOf(v.err) == api.CodeUnsatisfiable {
		return platformFault(v.err), true
	}
	if v.Status != StatusPlatformFault {
		return v, false
	}
	own := e.confirm(ctx, verdict{})
	if own.Status == "" {
		return v, true
	}
	e.lostInCopy = true
	return own, false
}

// gradeStep adds the grade of the latest step, and returns the verdict if that ends the attempt.
//
// A step that the platform cannot grade gets no reward, but the episode is not started again for it.
// Otherwise a guest that is hard to copy would get more tries, or no reward at all.
func (e *episode) gradeStep(ctx context.Context, s *stage) *verdict {
	v, sound := e.gradeCopy(ctx, s)
	if v.Status == StatusPlatformFault && !sound {
		return &v
	}
	e.stepGrades = append(e.stepGrades, v.Grade)
	return nil
}

// gradeEnd grades the sandbox after a stage's last step. If a copy is asked for and none can be graded,
// it grades in place, so that a guest cannot avoid its grade by making copies fail.
func (e *episode) gradeEnd(ctx context.Context, s *stage, inCopy bool) verdict {
	if inCopy {
		if v, sound := e.gradeCopy(ctx, s); !sound {
			return v
		}
	}
	s.gradedInPlace = true
	return e.gradeStage(ctx, s, true)
}
