package rollout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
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

// episode returns the result of a job. Its error stops the run.
func (r *run) episode(ctx context.Context, job job) (Result, error) {
	if job.task.Err != nil {
		result := job.newResult()
		result.record(api.Ungraded(StatusInvalidTask, job.task.Err))
		return result, nil
	}
	survey, fault, err := r.survey(ctx, job.task)
	if err != nil {
		return Result{}, err
	}
	if fault != nil {
		result := job.newResult()
		result.Attempts, result.WaitMS = fault.Attempts, fault.WaitMS
		result.record(api.Ungraded(StatusPlatformFault, fmt.Errorf("playing the oracle: %s", *fault.Error)))
		return result, nil
	}
	job.survey = survey
	return r.attempts(ctx, job)
}

func (j job) newResult() Result {
	result := Result{Version: resultVersion, Outcome: Outcome{ID: j.task.ID, Sample: j.sample, Line: j.task.Line}, Steps: []api.ExecResult{}}
	if j.task.Err == nil {
		result.TaskDigest = j.task.digest()
	}
	return result
}

// attempts makes attempts until one is not the platform's fault.
func (r *run) attempts(ctx context.Context, job job) (Result, error) {
	result := job.newResult()
	for faults := 0; ; {
		v, e := r.attempt(ctx, job, &result)
		switch {
		case v.Status == StatusPlatformFault && ctx.Err() != nil:
			// Every call that ctx cuts short ends up here, since it was not refused.
			return Result{}, context.Cause(ctx)
		case api.CodeOf(v.err) == api.CodeUnauthorized, quotaUnreachable(v.err):
			return Result{}, v.err
		case v.Status == StatusInvalidTask:
			v.Error = new(job.task.locate(errors.New(*v.Error)).Error())
		case v.Status != StatusPlatformFault:
		case e.failureSnapshot.err != nil:
			// A snapshot that fails can take the sandbox with it. A guest must not lose its 0 that way, nor by a copy.
			job.snapshotErr = e.failureSnapshot.err
			r.notice("%s: attempt %d starts again without a snapshot, since that failed: %v", result.Name(), result.Attempts, job.snapshotErr)
			continue
		case faults < r.Retries:
			faults++
			r.notice("%s: attempt %d met a fault of the platform, so it starts again: %s", result.Name(), result.Attempts, *v.Error)
			if err := clock.Sleep(ctx, time.Duration(faults)*retryPause); err != nil {
				return Result{}, err
			}
			continue
		case e.lostInCopy:
			job.noCopies = true
			r.notice("%s: attempt %d was lost while it was copied, so a last one makes no copies: %s", result.Name(), result.Attempts, *v.Error)
			continue
		}
		result.record(v.Grade)
		return result, nil
	}
}

// attempt plays the episode once, and fills in all of result but the verdict.
func (r *run) attempt(ctx context.Context, job job, result *Result) (verdict, *episode) {
	e := &episode{job: job, shortfall: job.task.shortfall, steps: []api.ExecResult{}}
	e.keep = r.KeepFailed && !job.surveys && job.snapshotErr == nil
	asked := time.Now()
	r.report(func(p *Progress) { p.Waiting++ })
	lease, unready := r.prepare(ctx, e)
	r.report(func(p *Progress) {
		p.Waiting--
		if unready == nil {
			p.Running++
		}
	})
	next := job.newResult()
	next.Attempts, next.WaitMS = result.Attempts+1, result.WaitMS+time.Since(asked).Milliseconds()
	next.LeaseID, next.TemplateDigest = lease.ID, lease.TemplateDigest
	*result = next
	if unready != nil {
		return *unready, e
	}
	defer r.report(func(p *Progress) { p.Running-- })
	release := sync.OnceFunc(func() { r.release(ctx, lease.ID) })
	defer release()

	began := time.Now()
	e.sandbox, e.egress = sandbox{client: r.Client, lease: lease.ID}, lease.Egress
	if job.task.harbor != nil {
		if err := e.resolveNetworks(r.BestEffort); err != nil {
			return blameTask(err), e
		}
	}
	e.play(ctx)
	v := r.conclude(ctx, e, release)
	e.transcribe(result, v)
	result.DurationMS = time.Since(began).Milliseconds()
	if r.KeepFailed && !job.surveys {
		var err error
		if result.Snapshot, err = r.settleFailureSnapshot(ctx, e, v); err != nil {
			result.SnapshotError = cmp.Or(job.snapshotErr, err).Error()
		}
	}
	return v, e
}

// prepare fills in the episode's stages and template, and returns its lease or the verdict on why it has none.
func (r *run) prepare(ctx context.Context, e *episode) (_ api.Lease, unready *verdict) {
	t := e.task
	stages, err := t.stages()
	if err != nil {
		return api.Lease{}, new(ungraded(StatusInvalidTask, err))
	}
	if t.VerifyEachStep && slices.ContainsFunc(stages, func(s stage) bool { return s.separate() }) {
		return api.Lease{}, new(ungraded(StatusInvalidTask, errors.New("verify_each_step does not go with a separate verifier")))
	}
	e.survey.apply(stages)
	e.stages = stages
	if t.harbor != nil {
		if e.template, err = r.template(ctx, t, &t.harbor.Environment); err != nil {
			return api.Lease{}, new(blameTask(err))
		}
	}
	lease, err := r.acquire(ctx, e.job, e.template, t.leaseRequest())
	if err != nil {
		return api.Lease{}, new(blameTask(err))
	}
	return lease, nil
}

// conclude returns the verdict of an episode that has been played. Where that takes another lease,
// it first releases the episode's, so that no episode ever holds two slots.
func (r *run) conclude(ctx context.Context, e *episode, release func()) verdict {
	defer dropArtifacts(e.played)
	for i, played := range e.played {
		if played.awaitsVerifier() {
			release()
			e.played[i].verdict = r.gradeSeparately(ctx, e, &e.stages[i], played.artifacts)
		}
		if e.endsAt(i) {
			e.dropStagesAfter(i)
			break
		}
	}
	v := e.conclusion()
	if e.entrypoint.failedWithin > 0 && v.Status.Final() {
		release()
		if blamed := r.blameEntrypoint(ctx, e); blamed != nil {
			return *blamed
		}
	}
	return v
}

// acquire gets a lease for a job. template is nil unless its task is Harbor's.
func (r *run) acquire(ctx context.Context, job job, template *harborTemplate, req api.LeaseRequest) (api.Lease, error) {
	if template != nil {
		req.Template = template.Name + "@" + template.Digest
	}
	lease, err := r.lease(ctx, job, req)
	if err != nil {
		return api.Lease{}, fmt.Errorf("getting a lease: %w", err)
	}
	return lease, nil
}

func (r *run) release(ctx context.Context, lease string) {
	if !cleanUp(ctx, func(ctx context.Context) error { return r.Client.Release(ctx, lease) }) {
		r.stray.Store(true)
	}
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
	if job.surveys {
		req.Labels["sample"] = string(AgentOracle)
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
