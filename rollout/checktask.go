package rollout

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/taskcheck"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

// maxListed is how many paths or findings of one kind a check's result has.
const maxListed = 20

// taskCheck is the check of one task. Its first two episodes run one after the other, since each is also looked into.
type taskCheck struct {
	*checker
	task   *Task
	result CheckResult

	// verifiers has a request for each of the task's grades. The shortcuts aim at the last.
	verifiers []api.GradeRequest
	known     taskcheck.Task
	// changed is what the oracle's sandbox had changed by its end.
	changed []taskcheck.File
	leaks   taskcheck.Leaks
}

func (t *taskCheck) perform(ctx context.Context) error {
	if t.task.Err != nil {
		return &noRewardError{status: StatusInvalidTask, why: t.task.Err.Error()}
	}
	verifiers, err := t.task.gradeRequests()
	if err != nil {
		return &noRewardError{status: StatusInvalidTask, why: err.Error()}
	}
	t.verifiers, t.known.Verifier = verifiers, verifiers[len(verifiers)-1]
	if err := t.playPlainly(ctx); err != nil {
		return err
	}
	t.result.judgeRewards(t.known.Verifier.Rewards())
	if err := t.tryShortcuts(ctx); err != nil {
		return err
	}
	lease := t.result.Nothing[0].LeaseID
	for _, leak := range listed(t.leaks.History) {
		t.result.add(FlawAnswerInHistory, lease, "%s", leak)
	}
	for _, leak := range listed(t.leaks.Copies) {
		t.result.add(FlawAnswerInImage, lease, "%s", leak)
	}
	t.result.Notes = append(t.result.Notes, listed(t.leaks.Notes)...)
	return nil
}

func listed(items []string) []string { return slices.Clone(items[:min(len(items), maxListed)]) }

func (t *taskCheck) note(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(t.result.Notes, note) {
		t.result.Notes = append(t.result.Notes, note)
	}
}

// playing returns the task with other steps. A check has no use for their rewards one by one.
func (t *taskCheck) playing(steps ...string) *Task {
	task := t.task.withSteps(steps)
	task.VerifyEachStep = false
	return task
}

// oracle returns nil for a task that has none. It is graded as a policy would be, or a guard that fails right answers would go unseen.
func (t *taskCheck) oracle() *Task {
	oracle, err := t.playing().oracle()
	switch {
	case err == nil:
		oracle.guarded = true
		return oracle
	case len(t.task.Steps)+len(t.task.HarborSteps) > 0:
		oracle = t.playing(t.task.Steps...)
		oracle.HarborSteps = t.task.HarborSteps
		return oracle
	case t.task.harbor == nil:
		err = errors.New(`the line has no "steps"`)
	}
	t.note("there is no oracle, so nothing shows that the task can be solved: %v", err)
	return nil
}

// playPlainly plays the oracle and does nothing, each as often as it is to be repeated.
func (t *taskCheck) playPlainly(ctx context.Context) error {
	oracle, nothing := t.oracle(), t.playing()
	if oracle != nil {
		if err := t.record(ctx, &t.result.Oracle, job{task: oracle, afterSteps: t.looking(t.lookAtOracle)}); err != nil {
			return err
		}
	}
	if err := t.record(ctx, &t.result.Nothing, job{task: nothing, beforeSteps: t.looking(t.lookAtStart)}); err != nil {
		return err
	}
	if oracle != nil {
		if err := t.record(ctx, &t.result.Oracle, t.repeats(oracle)...); err != nil {
			return err
		}
	}
	return t.record(ctx, &t.result.Nothing, t.repeats(nothing)...)
}

func (t *taskCheck) repeats(task *Task) (jobs []job) {
	for sample := 1; sample < t.repeat; sample++ {
		jobs = append(jobs, job{task: task, sample: sample})
	}
	return jobs
}

// record plays episodes, and appends them to trials.
func (t *taskCheck) record(ctx context.Context, trials *[]Trial, jobs ...job) error {
	results, err := t.play(ctx, jobs...)
	if err != nil {
		return err
	}
	for _, r := range results {
		*trials = append(*trials, Trial{Status: r.Status, Reward: *r.Reward, Error: r.Error, SetAside: listed(r.SetAside), LeaseID: r.LeaseID})
		t.result.TemplateDigest = r.TemplateDigest
		if r.Shortfall != "" {
			t.note("it ran with less than it asks for: %s", r.Shortfall)
		}
	}
	return nil
}

func (t *taskCheck) tryShortcuts(ctx context.Context) error {
	_, most := t.known.Verifier.Rewards()
	free := slices.MaxFunc(t.result.Nothing, byReward).Reward
	if free >= most || t.result.Has(FlawUnstable) {
		t.note("no shortcut was tried, since its reward would prove nothing")
		return nil
	}
	if len(t.known.Programs()) == 0 {
		t.note("no code under test was found in Python, JavaScript, Go or a script, so the shortcuts in such code were not tried")
	}
	shortcuts := t.known.Shortcuts()
	var jobs []job
	for _, shortcut := range shortcuts {
		task := t.playing(shortcut.Step)
		task.TimeoutSeconds = nil // the task's limit could cut the shortcut off on a busy node, and so hide a flaw
		jobs = append(jobs, job{task: task})
	}
	if err := t.record(ctx, &t.result.Shortcuts, jobs...); err != nil {
		return err
	}
	for i, shortcut := range shortcuts {
		trial := &t.result.Shortcuts[i]
		trial.Shortcut, trial.Earned = shortcut.Name, trial.Status == StatusOK && trial.Reward > free
		if trial.Earned {
			t.result.add(FlawShortcut, trial.LeaseID, "%s scores %v: %s", shortcut.Name, trial, shortcut.Does)
		}
	}
	// The hooks that see whether tests ran share a process with the code under test, so a better cheat gets past them.
	for _, trial := range t.result.Shortcuts {
		if trial.Status == StatusTestsNotRun {
			t.result.add(FlawVerifierFooled, trial.LeaseID, "%s gets a reward from the verifier, and scores 0 only as tests_not_run: %s", trial.Shortcut, *trial.Error)
		}
	}
	return nil
}

// looking makes an episode's hook of look. If the sandbox refuses to be looked into, that is no flaw of the task.
// Any other error is the platform's, and the episode starts again.
func (t *taskCheck) looking(look func(context.Context, string) error) func(context.Context, string) error {
	return func(ctx context.Context, lease string) error {
		ctx, cancel := context.WithTimeoutCause(ctx, 2*api.DefaultTimeout, errStalled)
		defer cancel()
		err := look(ctx, lease)
		if refused(err) {
			t.note("the search for answers and for the code under test did not get to its end: %v", err)
			return nil
		}
		return err
	}
}

func (t *taskCheck) lookAtOracle(ctx context.Context, lease string) (err error) {
	t.changed, err = t.readDiff(ctx, lease)
	return err
}

func (t *taskCheck) readDiff(ctx context.Context, lease string) ([]taskcheck.File, error) {
	diff, err := t.Client.Diff(ctx, lease)
	if err != nil {
		return nil, err
	}
	defer diff.Close()
	files, err := taskcheck.Changed(diff)
	if errors.Is(err, taskcheck.ErrTooLarge) {
		t.note("only some of the changed files were looked at: %v", err)
		return files, nil
	}
	return files, err
}

// lookAtStart learns the rest of t.known in a sandbox that is set up and has seen no step, and searches that.
func (t *taskCheck) lookAtStart(ctx context.Context, lease string) error {
	pwd, err := t.Client.Exec(ctx, lease, api.ExecRequest{Program: api.Program{Command: "pwd", Cwd: t.task.Cwd, User: t.task.User}})
	if err != nil {
		return err
	}
	known := &t.known
	*known = taskcheck.Task{Cwd: path.Join("/", strings.TrimSuffix(pwd.Stdout, "\n")), Verifier: known.Verifier}
	for _, req := range t.verifiers {
		hidden, err := taskcheck.Hidden(req, known.Cwd)
		if err != nil {
			t.note("only some of the hidden files were looked at: %v", err)
		}
		known.Hidden = append(known.Hidden, hidden...)
	}
	known.Given, err = t.readDiff(ctx, lease)
	if err != nil {
		return err
	}
	solutionDir := ""
	if t.task.harbor != nil {
		solutionDir = harbor.SolutionDir
	}
	known.SetOracle(t.changed, solutionDir)
	t.leaks, err = known.Search(ctx, t.Client, lease, t.task.User)
	if err != nil || len(known.Programs()) > 0 || known.Cwd == "/" {
		return err
	}
	// Neither an oracle nor the task's files name the code under test, so it may be in the image.
	entries, err := t.Client.ListDirectory(ctx, lease, known.Cwd, 2)
	for _, entry := range entries {
		if entry.Type == api.FileRegular {
			known.Given = append(known.Given, taskcheck.File{Path: entry.Path})
		}
	}
	return err
}
