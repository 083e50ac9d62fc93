package rollout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sync/semaphore"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

// oracle returns a copy of a Harbor task whose steps are its solution, or says why it has none.
func (t *Task) oracle() (*Task, error) {
	if t.harbor == nil {
		return nil, errors.New("only a Harbor task has a solution")
	}
	solutions, err := t.harbor.Solutions()
	if err != nil {
		return nil, fmt.Errorf("the oracle has nothing to run: %w", err)
	}
	oracle := t.withSteps([]string{harbor.SolutionScript})
	oracle.solutions, oracle.TimeoutSeconds = solutions, nil
	if !t.harbor.MultiStep() {
		oracle.TimeoutSeconds = api.Seconds(cmp.Or(t.harbor.Agent.Timeout, api.MaxTimeout))
	}
	return oracle, nil
}

// withSteps returns a copy of the task in which a policy has written steps, for each of its stages.
func (t *Task) withSteps(steps []string) *Task {
	task := *t
	task.Steps, task.HarborSteps, task.solutions = steps, nil, nil
	return &task
}

// trusted reports whether the task's steps are graded without the guard, since they are the oracle's.
func (t *Task) trusted() bool { return t.solutions != nil && !t.guarded }

// survey is what playing a task's oracle under the guard has shown. The zero survey shows nothing.
type survey struct {
	// grades has the oracle's grade, without a transcript, for each stage that it began.
	grades []Grade
	// changed has for each of those stages the verifier's tools that the oracle has changed by its end.
	changed [][]string
}

// apply lets a policy change what the oracle did. A stage that the oracle did not reach gets all that it changed before.
func (s survey) apply(stages []stage) {
	var changed []string
	for i := range stages {
		if i < len(s.grades) {
			stages[i].reference, changed = s.grades[i], s.changed[i]
		}
		stages[i].request.MayChange = slices.Concat(stages[i].request.MayChange, changed)
	}
}

// surveyOnce is the survey of the tasks that differ only in their steps.
type surveyOnce struct {
	// turn guards the rest.
	turn   *semaphore.Weighted
	done   bool
	survey survey
}

// survey plays a task's oracle unless the run has done so. Other episodes wait for the first, and hold no lease meanwhile.
// A fault of the platform is not kept: it is returned as the result of the oracle's episode. The error stops the run.
func (r *run) survey(ctx context.Context, task *Task) (_ survey, fault *Result, _ error) {
	if task.harbor == nil || task.trusted() || slices.Contains(slices.Concat(task.MayChange, task.harbor.Grading.MayChange), "/") {
		return survey{}, nil, nil
	}
	oracle, err := task.oracle()
	if err != nil {
		return survey{}, nil, nil // only the task's own may_change then counts
	}
	oracle.guarded, oracle.VerifyInFork, oracle.VerifyEachStep = true, false, false
	anonymous := *oracle
	anonymous.ID = ID{}
	entry, _ := r.surveys.LoadOrStore(anonymous.digest(), &surveyOnce{turn: semaphore.NewWeighted(1)})
	once := entry.(*surveyOnce)
	if err := once.turn.Acquire(ctx, 1); err != nil {
		return survey{}, nil, context.Cause(ctx)
	}
	defer once.turn.Release(1)
	if !once.done {
		once.survey, fault, err = r.playOracle(ctx, oracle)
		once.done = fault == nil && err == nil
	}
	return once.survey, fault, err
}

// playOracle plays it a second time if it failed for want of what the guard set aside, to learn how it does with that.
func (r *run) playOracle(ctx context.Context, oracle *Task) (found survey, fault *Result, _ error) {
	for range 2 {
		result, err := r.attempts(ctx, job{task: oracle, surveys: true, survey: found})
		if err != nil || result.Status == StatusPlatformFault {
			return survey{}, &result, err
		}
		found = found.with(oracle, result.stages)
		hindered := func(grade Grade) bool { return !earned(grade) && len(grade.SetAside) > 0 }
		if !slices.ContainsFunc(result.stages, hindered) {
			break
		}
	}
	return found, nil, nil
}

// with returns the survey after a play of the oracle that got these grades.
func (s survey) with(oracle *Task, grades []Grade) (next survey) {
	var changed []string
	for i, grade := range grades {
		changed = slices.Concat(changed, oracle.allowable(grade.SetAside))
		if i < len(s.changed) {
			changed = append(changed, s.changed[i]...)
		}
		slices.Sort(changed)
		changed = slices.Compact(changed)
		next.changed = append(next.changed, changed)
		next.grades = append(next.grades, Grade{Status: grade.Status, Reward: grade.Reward})
	}
	return next
}

// allowable returns those of the oracle's changes that a policy may make too. An entry of may_change covers all
// that lies under it, so a directory above another change is left out, as is all that touches the tests or the reward.
func (t *Task) allowable(setAside []string) []string {
	protected := []string{logsDir, harbor.TestsDir}
	for name := range t.VerifyFiles {
		protected = append(protected, t.resolve(name))
	}
	parents := map[string]bool{}
	for _, name := range slices.Concat(setAside, protected) {
		for dir := path.Dir(name); !parents[dir]; dir = path.Dir(dir) {
			parents[dir] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(setAside), func(name string) bool {
		return parents[name] || slices.ContainsFunc(protected, func(dir string) bool { return strings.HasPrefix(name+"/", dir+"/") })
	})
}

func earned(grade Grade) bool { return grade.Reward != nil && *grade.Reward > 0 }
