package grading

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/grading/guard"
	"github.com/paddock-rl/paddock/internal/grading/witness"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Grade judges the episode that a sandbox holds, and changes that sandbox for good. With an error, which says that the
// sandbox did not do as it was asked, the Grade has only its SetAside.
func Grade(ctx context.Context, sb Sandbox, task *Task, baseline *Baseline) (api.Grade, error) {
	e := episode{task: task, baseline: baseline}
	grade, err := e.grade(ctx, sb)
	grade.SetAside = []string{}
	if e.guard != nil {
		paths := e.guard.SetAside()
		for _, name := range paths[:min(len(paths), api.MaxSetAside)] {
			grade.SetAside = append(grade.SetAside, strings.ToValidUTF8(name, "\uFFFD"))
		}
		if task.request.InPlace { // any other sandbox is about to go
			e.guard.Close(ctx)
		}
	}
	return grade, err
}

// episode is one episode while it is graded.
type episode struct {
	task     *Task
	baseline *Baseline
	// guard is nil if the task trusts the episode.
	guard    *guard.Guard
	verifier *verifier
	// changes are those that the steps made.
	changes []sandbox.Change
}

func (e *episode) grade(ctx context.Context, sb Sandbox) (api.Grade, error) {
	if err := e.prepare(ctx, sb); err != nil {
		return api.Grade{}, err
	}
	if e.task.hasCases() {
		grade, first, err := e.verifier.runCases()
		if err == nil && *grade.Reward == 0 {
			grade = blameTask(grade, e.baseline.brokenBy(grade, first, false))
		}
		return grade, err
	}
	o, err := e.verifier.verify(ctx)
	if err != nil {
		return api.Grade{}, err
	}
	grade, err := e.judge(ctx, o)
	if err == nil && grade.Status == api.GradeOK && *grade.Reward > 0 && e.baseline.complaint.madeBy(o) {
		e.baseline.complaintHarmless.Store(true)
	}
	grade.Verify, grade.Logs = &o.result, o.logs
	return grade, err
}

// prepare makes the sandbox fit for the verifier. It runs no program of the image, since the steps may have replaced any.
func (e *episode) prepare(ctx context.Context, sb Sandbox) error {
	task := e.task
	othersRun, err := endProcesses(ctx, sb.Agent, task.request.KeepProcesses)
	if err != nil {
		return fmt.Errorf("ending the steps' processes: %w", err)
	}
	if task.trustsEpisode() {
		e.verifier, err = newVerifier(ctx, sb, task, nil)
		return err
	}
	if e.changes, err = sb.Changes(ctx); err != nil {
		return fmt.Errorf("listing the episode's changes: %w", err)
	}
	if e.guard, err = e.baseline.guard.Apply(ctx, sb.Sandbox, task.guarded, e.changes); err != nil {
		return fmt.Errorf("restoring the verifier's tools: %w", err)
	}
	var private *guard.Guard
	if othersRun {
		private = e.guard
	}
	if e.verifier, err = newVerifier(ctx, sb, task, private); err != nil {
		return err
	}
	if task.hasCases() { // the answers are not in the sandbox, so there is nothing more to protect
		return nil
	}
	if err := e.verifier.installWitnesses(ctx, e.baseline.report); err != nil {
		return err
	}
	return e.guard.Arm(ctx, e.verifier.agent, othersRun)
}

// endProcesses reports whether any process is left. A template's own services always are, and root can have had its
// way with them. The shells of sessions do not count as busy, so they go if there is nothing else to keep.
func endProcesses(ctx context.Context, agent *guest.Client, keep bool) (othersRun bool, err error) {
	if keep {
		if busy, err := agent.Busy(ctx); busy || err != nil {
			return busy, err
		}
	}
	if err := agent.KillAll(ctx); err != nil {
		return false, err
	}
	return agent.Busy(ctx)
}

// judge lets a reward above 0 stand only if the verifier was left alone and its tests ran.
func (e *episode) judge(ctx context.Context, o outcome) (api.Grade, error) {
	grade := score(e.task.request, e.task.sourceOf(e.baseline.rewardFiles, o), o)
	if *grade.Reward <= 0 {
		runnerFailed, err := e.runnerFailed(ctx, o)
		return blameTask(grade, e.baseline.brokenBy(grade, o, runnerFailed)), err
	}
	if e.guard == nil {
		return grade, nil
	}
	// This comes first, since the guard opens the hidden files to check them.
	report, err := witness.Collect(ctx, e.verifier.agent)
	if err != nil {
		return api.Grade{}, err
	}
	tampering, err := e.tampering(ctx)
	if err != nil {
		return api.Grade{}, err
	} else if tampering != "" {
		return api.Ungraded(api.GradeTampered, errors.New(tampering)), nil
	}
	// A verifier that gives its all to a baseline whose tests fail does not mind that they do.
	_, most := e.task.request.Rewards()
	full := *grade.Reward >= most && e.baseline.reward < most
	why := witness.Compare(e.baseline.report, report, full, func(name string) bool {
		changed, readErr := e.changedBySteps(ctx, name)
		err = cmp.Or(err, readErr)
		return changed
	})
	if why != nil {
		grade = api.Ungraded(api.GradeTestsNotRun, why)
	}
	return grade, err
}

// changedBySteps tells the episode's code from the template's and the task's, which includes all that the guard put back.
func (e *episode) changedBySteps(ctx context.Context, name string) (bool, error) {
	_, listed := slices.BinarySearchFunc(e.changes, name, func(c sandbox.Change, name string) int { return strings.Compare(c.Path, name) })
	if slices.ContainsFunc(e.guard.SetAside(), func(restored string) bool { return name == restored || within(name, restored) }) {
		return false, nil
	}
	for given, original := range e.task.request.Files {
		if listed && e.task.resolve(given) == name {
			text, readable, err := e.verifier.read(ctx, name, int64(len(original)))
			return !readable || text != original, err
		}
	}
	return listed, nil
}

// runnerFailed reports whether the test runner could not start, in the baseline and in the episode alike.
func (e *episode) runnerFailed(ctx context.Context, o outcome) (bool, error) {
	if e.baseline.report.Broken() == nil {
		return false, nil
	}
	if e.guard == nil { // it ran without witnesses
		code, earlier := o.result.ExitCode, e.baseline.exitCode
		return code != nil && earlier != nil && *code != 0 && *code == *earlier, nil
	}
	report, err := witness.Collect(ctx, e.verifier.agent)
	return report.Broken() != nil, err
}

// tampering says what was done to the verifier while it ran, or returns "".
func (e *episode) tampering(ctx context.Context) (string, error) {
	if e.verifier.private {
		intact, err := e.verifier.agent.Intact(ctx)
		if err != nil || !intact {
			return "a process of the episode moved or removed the hidden tests or " + api.VerifierDir + " while the verifier ran", err
		}
	}
	paths, err := e.guard.Tampered(ctx)
	if err != nil || len(paths) == 0 {
		return "", err
	}
	return fmt.Sprintf("the verifier's tools or tests were changed while it ran: %.500q; if the task calls for that, name them in may_change",
		strings.Join(paths, ", ")), nil
}

// blameTask turns a grade into an invalid_task if there is a reason.
func blameTask(grade api.Grade, why error) api.Grade {
	if why == nil {
		return grade
	}
	invalid := api.Ungraded(api.GradeInvalidTask, fmt.Errorf("the verifier is broken even without any steps: %w", why))
	invalid.Cases = grade.Cases
	return invalid
}
