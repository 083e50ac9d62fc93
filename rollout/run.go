package rollout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
)

// Config describes a run.
type Config struct {
	Client *api.Client
	Tasks  []Task
	// Out is the path of the results file.
	Out string
	// Pool is for the tasks that name none.
	Pool string
	// Pools takes its place for Harbor tasks, each of which gets the smallest that has its resources.
	Pools []string
	// BestEffort runs a Harbor task whose pool lacks its resources or its network, which is otherwise invalid.
	BestEffort bool
	// Samples is the number of episodes for each task. Zero means 1.
	Samples int
	// CompareSamples asks for Summary.Stability.
	CompareSamples bool
	// Annotate adds each result's reward and status to the trajectory of its lease.
	Annotate bool
	// Parallel is the number of episodes at once. Zero means as many as the tasks' pools have slots, or can grow to up to 32.
	Parallel int
	// VerifyInFork and VerifyEachStep set those fields of every task.
	VerifyInFork, VerifyEachStep bool
	// KeepFailed keeps a snapshot of each episode whose reward is not above 0, as its steps left it.
	KeepFailed bool
	// Retries is how often an episode is started again after a fault of the platform.
	Retries int
	// Observe, if set, is told of every change. Calls do not overlap, and must be quick.
	Observe func(Progress)
}

// Progress is the state of a run after a change.
type Progress struct {
	Total, Done int
	// Running counts the episodes that hold a lease; Waiting, those that have asked for one.
	Running, Waiting int
	// Finished is set if the change is a new result.
	Finished *Outcome
	// Notice is set if the change is something that a person should know of.
	Notice string
}

// job is an episode that has no result yet.
type job struct {
	task   *Task
	sample int
	// index is its place in run.outcomes.
	index int
	// beforeSteps and afterSteps, if set, are called in each attempt before its first step and after its last.
	beforeSteps, afterSteps func(ctx context.Context, lease string) error
	// survey is that of the task's oracle. surveys says that this job makes it, and so plays every stage that it can.
	survey  survey
	surveys bool
	// snapshotErr is why an earlier attempt could not be snapshotted. Later ones do not try.
	snapshotErr error
	// noCopies says that an earlier attempt was lost during a grade in a copy, and that no retry is left.
	noCopies bool
}

type run struct {
	Config
	results *resultsFile
	// tenant is the token's, as its pools show it.
	tenant string
	// templates has a *harborTemplate for each name, and surveys a *surveyOnce for each digest of an oracle.
	templates, surveys sync.Map
	// stray says that this run may hold a lease that no episode will release, because a reply or a release was lost.
	stray atomic.Bool

	mu       sync.Mutex
	progress Progress
	// outcomes is in the order of the tasks, and nil where there is no result yet.
	outcomes []*Outcome
}

// Run gives every episode a result in the file config.Out, except those that have a final one there.
//
// It stops early if ctx is done, the token is refused, the quota allows no lease or the file cannot be written.
// Episodes under way then get no result, and their leases are released. The summary is nil if nothing was started.
func Run(ctx context.Context, config Config) (summary *Summary, err error) {
	began := time.Now()
	r := &run{Config: config}
	r.Samples, r.Tasks = max(r.Samples, 1), slices.Clone(r.Tasks)
	for i := range r.Tasks {
		task := &r.Tasks[i]
		task.VerifyInFork, task.VerifyEachStep = task.VerifyInFork || r.VerifyInFork, task.VerifyEachStep || r.VerifyEachStep
	}
	var earlier []storedResult
	if r.results, earlier, err = openResults(r.Out, parseResult); err != nil {
		return nil, err
	}
	r.stray.Store(r.results.lock.inherited)
	defer func() { err = errors.Join(err, r.results.close(!r.stray.Load())) }()

	jobs, kept, err := r.plan(earlier)
	if err != nil {
		return nil, err
	}
	started, err := r.carryOut(ctx, jobs, kept, len(r.outcomes), r.work)
	if !started {
		return nil, err
	}
	summary = summarize(r.outcomes, len(r.outcomes)-len(jobs), time.Since(began))
	if r.CompareSamples {
		summary.Stability = stabilityOf(r.outcomes, r.Samples)
	}
	return summary, err
}

// carryOut has work do the jobs, which are what remains of total, once the results file has only the lines in kept.
func (r *run) carryOut(
	ctx context.Context, jobs []job, kept []position, total int, work func(context.Context, []job, int) error,
) (started bool, err error) {
	parallel, err := r.parallelism(ctx, jobs)
	if err != nil {
		return false, err
	}
	if err := r.results.begin(kept); err != nil {
		return false, err
	}
	r.reportStart(total-len(jobs), total)
	r.releaseStrays(ctx)
	defer r.releaseStrays(ctx)
	return true, work(ctx, jobs, parallel)
}

// plan returns the episodes to run, and the lines of the results file that stay.
func (r *run) plan(earlier []storedResult) (jobs []job, kept []position, err error) {
	final := map[episodeKey]storedResult{}
	for _, stored := range earlier {
		if stored.Status.Final() && stored.ID != (ID{}) {
			final[episodeKey{stored.ID.String(), stored.Sample}] = stored
		}
	}
	redone := map[episodeKey]bool{}
	for i := range r.Tasks {
		task := &r.Tasks[i]
		digest := task.digest()
		for sample := range r.Samples {
			key := episodeKey{task.ID.String(), sample}
			stored, done := final[key]
			switch {
			case !done:
				jobs = append(jobs, job{task: task, sample: sample, index: len(r.outcomes)})
				r.outcomes = append(r.outcomes, nil)
			case task.Err == nil && stored.TaskDigest != digest:
				return nil, nil, fmt.Errorf("task %q has changed since line %d of %s was written: remove its results, or choose another file for them",
					task.ID, stored.number, r.Out)
			default:
				r.outcomes = append(r.outcomes, &stored.Outcome)
			}
			redone[key] = true
		}
	}
	for _, stored := range earlier {
		if stored.Status.Final() || (stored.ID != (ID{}) && !redone[episodeKey{stored.ID.String(), stored.Sample}]) {
			kept = append(kept, stored.position)
		}
	}
	return jobs, kept, nil
}

func (r *run) poolOf(task *Task) string {
	return cmp.Or(task.placed, task.Pool, r.Pool, api.DefaultPoolOf(r.tenant))
}

// defaultGrowth is how far a run makes an elastic pool grow, unless it is told how many episodes to run at once.
const defaultGrowth = 32

// parallelism returns how many episodes run at once. It chooses pools for the Harbor tasks.
// As the run's first call, it also finds a wrong address or token before any result is touched.
func (r *run) parallelism(ctx context.Context, jobs []job) (int, error) {
	if !slices.ContainsFunc(jobs, func(job job) bool { return job.task.Err == nil }) {
		return 1, nil
	}
	ctx, cancel := withStallLimit(ctx)
	defer cancel()
	pools, err := r.Client.Pools(ctx)
	if err != nil {
		return 0, fmt.Errorf("asking for the pools: %w", err)
	}
	named := map[string]api.Pool{}
	for _, pool := range pools {
		named[pool.Name], r.tenant = pool, pool.Tenant
	}
	r.place(jobs, named)
	total, counted := 0, map[string]bool{}
	for _, job := range jobs {
		if pool := r.poolOf(job.task); job.task.Err == nil && !counted[pool] {
			counted[pool] = true
			total += max(named[pool].Slots, min(named[pool].Capacity(), defaultGrowth))
		}
	}
	return max(cmp.Or(r.Parallel, total), 1), nil
}

func (r *run) work(ctx context.Context, jobs []job, parallel int) error {
	annotate, finish := r.annotate(ctx)
	defer finish()
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallel)
	for _, job := range jobs {
		if ctx.Err() != nil {
			return cmp.Or(group.Wait(), context.Cause(ctx))
		}
		group.Go(func() error {
			result, err := r.episode(ctx, job)
			if err != nil {
				return err
			}
			if err := r.results.append(result); err != nil {
				return err
			}
			outcome := result.Outcome // a copy, so that the transcript can be freed
			annotate(outcome)
			r.report(func(p *Progress) {
				r.outcomes[job.index] = &outcome
				p.Done++
				p.Finished = &outcome
			})
			return nil
		})
	}
	return group.Wait()
}

// report applies change under the lock, and tells the observer.
func (r *run) report(change func(*Progress)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.progress)
	if r.Observe != nil {
		r.Observe(r.progress)
	}
	r.progress.Finished, r.progress.Notice = nil, ""
}

func (r *run) reportStart(resumed, total int) {
	r.report(func(p *Progress) {
		p.Total, p.Done = total, resumed
		if resumed > 0 {
			p.Notice = fmt.Sprintf("%s already has %d of the %d results", r.Out, resumed, total)
		}
	})
}

func (r *run) notice(format string, args ...any) {
	r.report(func(p *Progress) { p.Notice = fmt.Sprintf(format, args...) })
}

const (
	annotators = 8
	// annotationBacklog is how many annotations may wait for a slow store. Later ones are left out.
	annotationBacklog = 1 << 14
	// annotationGrace is the most that they hold up the end of a run.
	annotationGrace = 5 * time.Second
)

// annotate returns post, which adds a saved result to its lease's trajectory and never waits, and finish, which follows the last post.
func (r *run) annotate(ctx context.Context) (post func(Outcome), finish func()) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx)) // an interrupted run has results too
	backlog := make(chan *Outcome, annotationBacklog)
	var missed atomic.Int64
	var workers sync.WaitGroup
	for range annotators {
		workers.Go(func() {
			for o := range backlog {
				err := r.Client.Annotate(ctx, o.LeaseID, api.Annotation{Reward: o.Reward, Labels: map[string]string{"status": string(o.Status)}})
				if err != nil && api.CodeOf(err) != api.CodeUnsatisfiable { // which is a cluster without trajectories
					missed.Add(1)
				}
			}
		})
	}
	post = func(o Outcome) {
		if !r.Annotate || o.LeaseID == "" {
			return
		}
		select {
		case backlog <- &o:
		default:
			missed.Add(1)
		}
	}
	return post, func() {
		close(backlog)
		defer cancel()
		defer time.AfterFunc(annotationGrace, cancel).Stop()
		workers.Wait()
		if n := missed.Load(); n > 0 {
			r.notice("%d trajectories may lack their reward, as it could not be posted in time; the results are whole", n)
		}
	}
}
