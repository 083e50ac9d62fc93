package rollout

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/taskcheck"
)

// DefaultRepeat is how often a check plays the oracle, and how often it does nothing.
const DefaultRepeat = 3

// CheckConfig describes a check. All fields but Repeat are as in Config.
type CheckConfig struct {
	Client     *api.Client
	Tasks      []Task
	Out        string
	Pool       string
	Pools      []string
	BestEffort bool
	Parallel   int
	Retries    int
	// Repeat is DefaultRepeat if it is zero.
	Repeat int
	// Observe is told of each task's result by a Notice. Total and Done count tasks.
	Observe func(Progress)
}

// checker is a run whose episodes are not results in themselves, but add up to one result for each task.
type checker struct {
	*run
	repeat int
	// episodes bounds the episodes of all tasks together.
	episodes *semaphore.Weighted
	// checked is in the order of the tasks, and nil where there is no result yet. Each entry has one writer.
	checked []*CheckResult
}

// Check finds out which tasks are fit to train on, and gives each a line in the file config.Out. It skips a task that has
// a line there, unless the task has changed since, was invalid or met a fault of the platform. It stops early as Run does.
func Check(ctx context.Context, config CheckConfig) (summary *CheckSummary, err error) {
	began := time.Now()
	c := &checker{repeat: cmp.Or(config.Repeat, DefaultRepeat), run: &run{Config: Config{
		Client: config.Client, Tasks: slices.Clone(config.Tasks), Out: config.Out,
		Pool: config.Pool, Pools: config.Pools, BestEffort: config.BestEffort,
		Parallel: config.Parallel, Retries: config.Retries, Observe: config.Observe,
	}}}
	var earlier []storedCheck
	c.results, earlier, err = openResults(c.Out, parseCheck)
	if err != nil {
		return nil, err
	}
	c.stray.Store(c.results.lock.inherited)
	defer func() { err = errors.Join(err, c.results.close(!c.stray.Load())) }()

	jobs, kept := c.planChecks(earlier)
	started, err := c.carryOut(ctx, jobs, kept, len(c.Tasks), c.checkAll)
	if !started {
		return nil, err
	}
	summary = summarizeChecks(c.checked)
	summary.Resumed, summary.ElapsedMS = len(c.Tasks)-len(jobs), time.Since(began).Milliseconds()
	return summary, err
}

// checkDigest covers all that a result depends on, as far as it can be known without the cluster.
func (c *checker) checkDigest(task *Task) string {
	sum := sha256.Sum256(fmt.Appendln(nil, task.digest(), c.repeat, c.BestEffort, taskcheck.Edition))
	return fmt.Sprintf("%x", sum[:8])
}

// planChecks returns the tasks to check, and the lines that stay: those that still hold, and those of other tasks.
func (c *checker) planChecks(earlier []storedCheck) (jobs []job, kept []position) {
	c.checked = make([]*CheckResult, len(c.Tasks))
	indexes := map[string]int{}
	for i, task := range c.Tasks {
		indexes[task.ID.String()] = i
	}
	for _, stored := range earlier {
		i, ours := indexes[stored.ID.String()]
		switch {
		case stored.ID == ID{}:
		case !ours:
			kept = append(kept, stored.position)
		case c.checked[i] == nil && stored.final() && stored.CheckDigest == c.checkDigest(&c.Tasks[i]):
			kept = append(kept, stored.position)
			c.checked[i] = &stored.CheckResult
		}
	}
	for i := range c.Tasks {
		if c.checked[i] == nil {
			jobs = append(jobs, job{task: &c.Tasks[i], index: i})
		}
	}
	return jobs, kept
}

// checkAll has no more tasks under way than episodes can run, so that an interruption loses little.
func (c *checker) checkAll(ctx context.Context, jobs []job, parallel int) error {
	c.episodes = semaphore.NewWeighted(int64(parallel))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallel)
	for _, job := range jobs {
		if ctx.Err() != nil {
			return cmp.Or(group.Wait(), context.Cause(ctx))
		}
		group.Go(func() error {
			result, err := c.checkTask(ctx, job.task)
			if err != nil {
				return err
			}
			if err := c.results.append(result); err != nil {
				return err
			}
			c.checked[job.index] = &result
			c.report(func(p *Progress) {
				p.Done++
				p.Notice = fmt.Sprintf("[%d/%d] %s: %s", p.Done, p.Total, result.Name(), result.verdict())
			})
			return nil
		})
	}
	return group.Wait()
}

// checkTask returns an error only for what stops the run.
func (c *checker) checkTask(ctx context.Context, task *Task) (CheckResult, error) {
	blank := CheckResult{
		Version: resultVersion, ID: task.ID, Line: task.Line, CheckDigest: c.checkDigest(task),
		Reasons: []Reason{}, Notes: []string{}, Oracle: []Trial{}, Nothing: []Trial{}, Shortcuts: []Trial{},
	}
	t := &taskCheck{checker: c, task: task, result: blank}
	err := t.perform(ctx)
	unrewarded, ok := errors.AsType[*noRewardError](err)
	switch {
	case ok && unrewarded.status == StatusPlatformFault:
		blank.Error = &unrewarded.why
		return blank, nil
	case ok:
		t.result.add(FlawInvalidTask, unrewarded.lease, "%s", unrewarded.why)
	case err != nil:
		return CheckResult{}, err
	}
	t.result.Fit = new(len(t.result.Reasons) == 0)
	return t.result, nil
}

// noRewardError ends the check of a task, because one of its episodes has no reward.
type noRewardError struct {
	status     Status
	why, lease string
}

func (e *noRewardError) Error() string { return e.why }

// play plays episodes side by side, and returns their results in the same order. Each has a reward.
func (c *checker) play(ctx context.Context, jobs ...job) ([]Result, error) {
	results := make([]Result, len(jobs))
	group, ctx := errgroup.WithContext(ctx)
	for i, job := range jobs {
		group.Go(func() error {
			if err := c.episodes.Acquire(ctx, 1); err != nil {
				return context.Cause(ctx)
			}
			defer c.episodes.Release(1)
			result, err := c.episode(ctx, job)
			if err == nil && result.Reward == nil {
				return &noRewardError{status: result.Status, why: *result.Error, lease: result.LeaseID}
			}
			results[i] = result
			return err
		})
	}
	return results, group.Wait()
}
