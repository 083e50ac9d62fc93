package rollout

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/paddock-rl/paddock/api"
)

// episode is one attempt at a job, in one lease.
type episode struct {
	job
	sandbox
	stages []stage
	// egress is what the lease was granted, and so what the steps get. A Harbor task has it only between its phases.
	egress api.Egress
	// template and entrypoint are set for a Harbor task, and shortfall if it goes without something.
	template   *harborTemplate
	entrypoint entrypoint
	shortfall  string
	// keep asks for a snapshot in case the episode fails.
	keep bool

	steps      []api.ExecResult
	stepGrades []Grade
	// played has an entry for each stage that was begun.
	played          []playedStage
	failureSnapshot failureSnapshot
	// touched says that a step has run.
	touched bool
	// lostInCopy says that the lease was lost during a grade in a copy.
	lostInCopy bool
}

// playedStage is how a stage ended. Until a separate verifier has graded it, it has artifacts and no verdict.
type playedStage struct {
	verdict
	artifacts []artifact
	// steps counts its entries in episode.steps.
	steps int
}

func (p playedStage) awaitsVerifier() bool { return p.Status == "" }

// play runs the stages until one ends the episode, and fills in e.played. That means nothing if ctx is done.
func (e *episode) play(ctx context.Context) {
	if err := e.setUp(ctx); err != nil {
		e.played = []playedStage{{verdict: e.confirmSetUp(ctx, err)}}
		return
	}
	for i := range e.stages {
		before := len(e.steps)
		played := e.playStage(ctx, i)
		played.steps = len(e.steps) - before
		e.played = append(e.played, played)
		if !played.awaitsVerifier() && e.endsAt(i) {
			return
		}
	}
}

// endsAt reports whether no stage follows stage i, which has its verdict.
func (e *episode) endsAt(i int) bool {
	v := e.played[i].verdict
	switch {
	case i == len(e.stages)-1:
		return true
	case e.surveys:
		return v.Status == StatusPlatformFault || v.err != nil
	default:
		return !e.stages[i].harbor.Passes(v.Grade)
	}
}

func (e *episode) playStage(ctx context.Context, i int) playedStage {
	s, last := &e.stages[i], i == len(e.stages)-1
	if err := e.beginStage(ctx, i); err != nil {
		return playedStage{verdict: e.blameStageSetUp(ctx, i, err)}
	}
	if ended := e.runSteps(ctx, s); ended != nil {
		return playedStage{verdict: *ended}
	}
	if err := e.endStage(ctx, s, last); err != nil {
		return playedStage{verdict: e.confirm(ctx, blameSteps(err))}
	}
	if last && e.keep {
		e.takeFailureSnapshot(ctx)
	}
	if s.separate() {
		return e.collectArtifacts(ctx, s)
	}
	inCopy := e.task.forks()
	if !last {
		inCopy = !e.task.harbor.Grading.KeepVerifierEffects // a later stage must not see these tests
	}
	v := e.gradeEnd(ctx, s, inCopy)
	if e.task.VerifyEachStep && len(s.steps) > 0 {
		e.stepGrades = append(e.stepGrades, v.Grade)
	}
	if !last && e.keep && v.Status.Final() && !s.harbor.Passes(v.Grade) {
		e.takeFailureSnapshot(ctx)
	}
	return playedStage{verdict: v}
}

// setUp makes the sandbox what the task says that it is at the start.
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
		if err := e.writeDirs(ctx, t.Cwd, e.stages[0].exec.User, 0o755); err != nil {
			return fmt.Errorf(`field "cwd": making %s: %w`, t.Cwd, err)
		}
	}
	if t.harbor != nil {
		var err error
		if e.entrypoint, err = e.startHarbor(ctx, &t.harbor.Environment, e.template, t.Cwd, e.egress); err != nil {
			return err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(t.Files)) {
		if err := e.write(ctx, t.resolve(name), t.Files[name], e.stages[0].exec.User); err != nil {
			return fmt.Errorf(`field "files": %w`, err)
		}
	}
	return nil
}

// beginStage readies the sandbox for the steps of stage i, and makes sure that its commands can start.
func (e *episode) beginStage(ctx context.Context, i int) error {
	s := &e.stages[i]
	if s.harbor != nil {
		if err := e.beginHarborStage(ctx, i); err != nil {
			return err
		}
	}
	if err := e.probe(ctx, s.exec.Cwd, s.exec.User); err != nil {
		return fmt.Errorf(`field "user": %w`, err)
	}
	if !s.separate() {
		if err := e.probe(ctx, s.exec.Cwd, s.request.VerifyUser); err != nil {
			return fmt.Errorf(`field "verify_user": %w`, err)
		}
	}
	if i == 0 && e.beforeSteps != nil {
		return e.beforeSteps(ctx, e.lease)
	}
	return nil
}

// runSteps returns a verdict only if the attempt ends before the stage's grade. It goes on after a step that
// fails or times out: that is the policy's business.
func (e *episode) runSteps(ctx context.Context, s *stage) *verdict {
	for i, step := range s.steps {
		if err := e.runStep(ctx, s, step); err != nil {
			return new(e.confirm(ctx, e.blameStep(ctx, s, fmt.Errorf("steps[%d]: %w", i, err))))
		}
		if e.task.VerifyEachStep && i < len(s.steps)-1 { // the last step's grade is the stage's
			if ended := e.gradeStep(ctx, s); ended != nil {
				return ended
			}
		}
	}
	return nil
}

func (e *episode) runStep(ctx context.Context, s *stage, step string) error {
	if err := checkStep(step); err != nil {
		e.steps = append(e.steps, notRun(err))
		return nil
	}
	result, err := e.client.Exec(ctx, e.lease, s.stepRequest(step))
	if err != nil {
		return err
	}
	e.steps, e.touched = append(e.steps, result), true
	if result.Verdict() == api.VerdictPlatform {
		return disturbance(result.Disturbed) // the rest would be thrown away
	}
	return nil
}

// endStage does what comes between a stage's steps and its grade.
func (e *episode) endStage(ctx context.Context, s *stage, last bool) error {
	if last && e.afterSteps != nil {
		if err := e.afterSteps(ctx, e.lease); err != nil {
			return err
		}
	}
	if s.harbor == nil {
		return nil
	}
	if err := e.entrypoint.look(ctx); err != nil {
		return err
	}
	return e.runHooks(ctx, s)
}

// dropStagesAfter forgets the stages that were played while a separate verifier had yet to end the episode at stage i.
func (e *episode) dropStagesAfter(i int) {
	for _, played := range e.played[i+1:] {
		e.steps = e.steps[:len(e.steps)-played.steps]
	}
	e.played = e.played[:i+1]
}

// conclusion returns the episode's verdict, once each played stage has its own.
func (e *episode) conclusion() verdict {
	v := e.played[len(e.played)-1].verdict
	if e.task.harbor != nil {
		v.Grade = e.task.harbor.Combine(e.grades())
	}
	return v
}

func (e *episode) grades() (grades []Grade) {
	for _, played := range e.played {
		grades = append(grades, played.Grade)
	}
	return grades
}

// transcribe fills in what the attempt adds to its verdict.
func (e *episode) transcribe(result *Result, v verdict) {
	result.Steps, result.Shortfall, result.stages = e.steps, e.shortfall, e.grades()
	if !v.Status.Final() {
		return
	}
	result.StepGrades = e.stepGrades
	if e.task.harbor != nil && e.task.harbor.MultiStep() {
		for i, played := range e.played {
			result.HarborSteps = append(result.HarborSteps, HarborStep{Name: e.stages[i].harbor.Name, Steps: played.steps, Grade: played.Grade})
		}
	}
}
