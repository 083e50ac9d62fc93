package rollout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
)

const (
	// runLabel marks every lease of a run with the run's name.
	runLabel = "rollout"
	// leaseTTL outlasts a stalled call and the check after it.
	leaseTTL = 5 * time.Minute
	// grantLimit is far past the allocator's own wait, which leaves time to fetch a template.
	grantLimit = 10 * api.DefaultWait
	// releaseGrace is how long releases may take once the run has been stopped.
	releaseGrace = 10 * time.Second
	// retryPause grows with each attempt, so that one short outage does not use up all of them.
	retryPause = time.Second
)

// episode makes attempts until one is not the platform's fault. Its error stops the run.
func (r *run) episode(ctx context.Context, job job) (Result, error) {
	task := job.task
	result := Result{
		Version: resultVersion,
		Outcome: Outcome{ID: task.ID, Sample: job.sample, Line: task.Line},
		Steps:   []api.ExecResult{},
	}
	if task.Err != nil {
		result.record(api.Ungraded(StatusInvalidTask, task.Err))
		return result, nil
	}
	result.TaskDigest = task.digest()
	for faults := 0; ; {
		v, e := r.attempt(ctx, job, &result)
		switch {
		case v.Status == StatusPlatformFault && ctx.Err() != nil:
			// Every call that ctx cuts short ends up here, since it was not refused.
			return Result{}, context.Cause(ctx)
		case api.CodeOf(v.err) == api.CodeUnauthorized, quotaUnreachable(v.err):
			return Result{}, v.err
		case v.Status == StatusInvalidTask:
			v.Error = new(task.locate(v.cause()).Error())
		case v.Status != StatusPlatformFault:
		case e.failureSnapshot.err != nil:
			// A snapshot that fails can take the sandbox with it. A guest must not lose its 0 that way, nor by a copy.
			job.snapshotErr = e.failureSnapshot.err
			r.notice("%s: attempt %d starts again without a snapshot, since that failed: %v", result.Name(), result.Attempts, job.snapshotErr)
			continue
		case faults < r.Retries:
			faults++
			r.notice("%s: attempt %d met a fault of the platform, so it starts again: %v", result.Name(), result.Attempts, v.cause())
			if err := clock.Sleep(ctx, time.Duration(faults)*retryPause); err != nil {
				return Result{}, err
			}
			continue
		case e.lostInCopy:
			job.noCopies = true
			r.notice("%s: attempt %d was lost while it was copied, so a last one makes no copies: %v", result.Name(), result.Attempts, v.cause())
			continue
		}
		result.record(v.Grade)
		return result, nil
	}
}

// attempt plays the episode once in a new lease, and fills in all of result but the verdict.
func (r *run) attempt(ctx context.Context, job job, result *Result) (verdict, *episode) {
	e := &episode{task: job.task, keep: r.KeepFailed && job.snapshotErr == nil, noCopies: job.noCopies, steps: []api.ExecResult{}}
	asked := time.Now()
	r.report(func(p *Progress) { p.Waiting++ })
	lease, err := r.acquire(ctx, job, &e.image)
	r.report(func(p *Progress) {
		p.Waiting--
		if err == nil {
			p.Running++
		}
	})
	result.Attempts++
	result.WaitMS += time.Since(asked).Milliseconds()
	result.LeaseID, result.TemplateDigest = lease.ID, lease.TemplateDigest
	result.Steps, result.DurationMS = e.steps, 0
	result.StepGrades, result.Snapshot, result.SnapshotError = nil, "", ""
	result.Shortfall = ""
	if err != nil {
		return blameTask(err), e
	}
	defer r.report(func(p *Progress) { p.Running-- })
	defer func() {
		if !cleanUp(ctx, func(ctx context.Context) error { return r.Client.Release(ctx, lease.ID) }) {
			r.stray.Store(true)
		}
	}()

	began := time.Now()
	e.sandbox, e.egress = sandbox{client: r.Client, lease: lease.ID}, lease.Egress
	if job.task.harbor != nil {
		if err := e.resolveNetworks(r.BestEffort); err != nil {
			return blameTask(err), e
		}
	}
	v := e.play(ctx)
	result.Steps, result.DurationMS, result.Shortfall = e.steps, time.Since(began).Milliseconds(), e.task.shortfall
	if v.Status.Final() {
		result.StepGrades = e.stepGrades
	}
	if r.KeepFailed {
		if result.Snapshot, err = r.settleFailureSnapshot(ctx, e, v); err != nil {
			result.SnapshotError = cmp.Or(job.snapshotErr, err).Error()
		}
	}
	return v, e
}

// acquire gets the episode's lease. For a Harbor task it first gets the template, and fills in image.
func (r *run) acquire(ctx context.Context, job job, image *api.ImageConfig) (api.Lease, error) {
	req := job.task.leaseRequest()
	if job.task.harbor != nil {
		template, err := r.template(ctx, job.task)
		if err != nil {
			return api.Lease{}, err
		}
		req.Template, *image = template.Name+"@"+template.Digest, template.Config
	}
	lease, err := r.lease(ctx, job, req)
	if err != nil {
		return api.Lease{}, fmt.Errorf("getting a lease: %w", err)
	}
	return lease, nil
}

// lease waits for a slot for as long as it takes: a busy cluster is no fault.
func (r *run) lease(ctx context.Context, job job, req api.LeaseRequest) (api.Lease, error) {
	req.Pool = cmp.Or(req.Pool, r.Pool)
	req.TTLSeconds = api.Seconds(leaseTTL)
	req.Labels = map[string]string{
		runLabel: r.results.lock.name,
		"task":   labelValue(job.task.ID.String()),
		"sample": strconv.Itoa(job.sample),
	}
	for told := false; ; told = true {
		bounded, cancel := context.WithTimeoutCause(ctx, grantLimit, errStalled)
		lease, err := r.Client.CreateLease(bounded, req)
		cancel()
		switch code := api.CodeOf(err); {
		case quotaUnreachable(err):
			return lease, err
		case code == api.CodeNoCapacity, code == api.CodeQuota, code == api.CodeTemplateBuilding:
		case err != nil && code != api.CodeUnauthorized && !refused(err):
			r.stray.Store(true) // it may have been granted, and only the reply lost
			return lease, err
		default:
			return lease, err
		}
		if !told {
			r.notice("%s: still waiting: %v", job.task.ID, err)
		}
		if err := clock.Sleep(ctx, retryPause); err != nil {
			return api.Lease{}, err
		}
	}
}

// labelValue makes any id fit a label.
func labelValue(id string) string {
	quoted := strconv.Quote(id)
	return fmt.Sprintf("%.100s", quoted[1:len(quoted)-1])
}

// cleanUp makes a call that releases a lease or deletes a snapshot, and reports whether it is gone.
// It waits out an outage as any call does, because the next episode may need the slot. Once ctx is
// done, it tries for releaseGrace more.
func cleanUp(ctx context.Context, call func(context.Context) error) bool {
	bounded, cancel := withStallLimit(ctx)
	defer cancel()
	err := call(bounded)
	if err != nil && ctx.Err() != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseGrace)
		defer cancel()
		err = call(ctx)
	}
	return err == nil || api.CodeOf(err) == api.CodeNotFound
}

// releaseStrays must be called only while no episode is under way.
func (r *run) releaseStrays(ctx context.Context) {
	if !r.stray.Load() {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseGrace)
	defer cancel()
	if err := r.Client.ReleaseByLabel(ctx, map[string]string{runLabel: r.results.lock.name}); err != nil {
		r.notice("leases labelled %s=%s may be left until they expire: %v", runLabel, r.results.lock.name, err)
		return
	}
	r.stray.Store(false)
}

// durablePoll is how often a snapshot that is kept is asked whether the store has it.
const durablePoll = 100 * time.Millisecond

// failureSnapshot is the snapshot of an episode as its steps left it, or the reason why taking it failed.
type failureSnapshot struct {
	id  string
	err error
}

// takeFailureSnapshot does not wait for the store, since the snapshot is deleted unless the episode fails.
func (e *episode) takeFailureSnapshot(ctx context.Context) {
	ctx, cancel := context.WithTimeoutCause(ctx, grantLimit, errStalled)
	defer cancel()
	snapshot, err := e.client.CreateSnapshot(ctx, e.lease, api.SnapshotRequest{Async: true})
	e.failureSnapshot = failureSnapshot{id: snapshot.ID, err: err}
}

// settleFailureSnapshot returns the id of the snapshot if v is a failure, and deletes it otherwise.
// The error says why a failure has none.
func (r *run) settleFailureSnapshot(ctx context.Context, e *episode, v verdict) (string, error) {
	k := e.failureSnapshot
	if k.id != "" && v.failed() {
		k.err = r.awaitDurable(ctx, k.id)
		if k.err == nil {
			return k.id, nil
		}
	}
	deleted := k == failureSnapshot{} || cleanUp(ctx, func(ctx context.Context) error {
		if k.id != "" {
			return r.Client.DeleteSnapshot(ctx, k.id)
		}
		taken, err := r.Client.Snapshots(ctx, e.lease) // only the reply may have been lost
		for _, snapshot := range taken {
			err = errors.Join(err, r.Client.DeleteSnapshot(ctx, snapshot.ID))
		}
		return err
	})
	if !deleted {
		r.notice("a snapshot of lease %s may be left until it expires", e.lease)
	}
	switch {
	case !v.failed():
		return "", nil
	case k.err != nil:
		return "", k.err
	default:
		return "", errors.New("the sandbox did not outlive the steps")
	}
}

// awaitDurable returns an error only if the snapshot is known to be lost. A slow upload goes on after it returns.
func (r *run) awaitDurable(ctx context.Context, id string) error {
	ctx, cancel := withStallLimit(ctx)
	defer cancel()
	for {
		snapshot, err := r.Client.Snapshot(ctx, id)
		if api.CodeOf(err) == api.CodeNotFound {
			return fmt.Errorf("the snapshot did not reach the store: %w", err)
		}
		if snapshot.Durable || clock.Sleep(ctx, durablePoll) != nil {
			return nil
		}
	}
}
