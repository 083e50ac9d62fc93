package rollout

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
)

const (
	// forkLabel has a random value on each fork, so that a fork can be released even if the reply with its id was lost.
	forkLabel = "grading"
	// forkTries is how many forks one grade may use up. The parent is untouched, so each is as good as the first.
	forkTries = 3
	// forkWait is how long a fork waits for a slot while none of the run's other forks has one.
	forkWait = api.DefaultWait
)

// GradeInFork grades a lease as it is now, by the task's fields for grading and its Cwd. Only a fork
// gets the hidden tests and VerifyEgress. The lease goes on untouched, and is renewed meanwhile.
//
// The fork needs a free slot in the lease's pool, and waits a minute for one. Hidden tests that cannot
// be put in place count against the sandbox, so grade a new task once before the policy has acted.
// The error is for a task that is not valid, or the cause of ctx. All else is a Status.
func GradeInFork(ctx context.Context, client *api.Client, lease string, task Task) (Grade, error) {
	if task.harbor != nil {
		return Grade{}, errors.New("a Harbor task's network depends on its pool, so only Run can grade it in a fork")
	}
	if err := task.checkContent(); err != nil {
		return Grade{}, err
	}
	e := &episode{client: client, task: &task, lease: lease, forkLimit: newForkLimit(1), touched: true}
	v, fork := e.gradeInFork(ctx)
	if v.status == StatusPlatformFault && ctx.Err() != nil {
		return Grade{}, context.Cause(ctx)
	}
	return v.grade(fork.verify), nil
}

// gradeStep adds the reward for the latest step. Its error ends the attempt.
//
// A step that the platform cannot grade gets no reward, but the episode is not started again for it.
// Otherwise a guest that is hard to fork would get more tries, or no reward at all.
func (e *episode) gradeStep(ctx context.Context) error {
	v, fork := e.gradeInFork(ctx)
	if e.noSlotForFork {
		return v.err
	}
	e.stepGrades = append(e.stepGrades, v.grade(fork.verify))
	return nil
}

// gradeInFork returns the verdict, and the last fork that was tried, which has been released.
// A fault that the parent met before the fork shows in the verdict too.
func (e *episode) gradeInFork(ctx context.Context) (v verdict, fork *episode) {
	hangs := 0
	for range forkTries {
		fork = &episode{client: e.client, task: e.task, touched: e.touched}
		v = e.tryFork(ctx, fork)
		if errors.Is(v.err, errHangs) {
			hangs++
		}
		// The client has already waited out what it could of an outage.
		outage := api.CodeOf(v.err) == api.CodeUnavailable || errors.Is(v.err, errStalled)
		if v.status != StatusPlatformFault || e.noSlotForFork || outage || quotaUnreachable(v.err) || ctx.Err() != nil {
			break
		}
	}
	if hangs == forkTries {
		v.status = StatusSandboxBroken
	}
	return v, fork
}

func (e *episode) tryFork(ctx context.Context, fork *episode) verdict {
	parent, err := e.readLease(ctx)
	switch {
	case err != nil:
		return platformFault(fmt.Errorf("reading the lease: %w", err))
	case parent.Verdict() == api.VerdictPlatform:
		return platformFault(lost(parent))
	case parent.Err() != nil:
		return e.confirm(ctx, blameSteps(parent.Err()))
	}
	defer e.keepAlive(ctx, parent)()
	child, err := e.fork(ctx, parent)
	if err != nil {
		err = fmt.Errorf("forking the sandbox: %w", err)
		if refusal, ok := errors.AsType[*api.Error](err); ok && refusal.Fault == api.FaultGuest {
			return e.confirm(ctx, blameSteps(err))
		}
		return e.confirm(ctx, blameTask(err))
	}
	defer e.forkLimit.noteFork()()
	defer func() {
		e.stray = !cleanUp(ctx, func(ctx context.Context) error { return e.client.Release(ctx, child.ID) }) || e.stray
	}()

	fork.lease = child.ID
	if err := fork.prepareGrading(ctx); errors.Is(err, errEgressRefused) {
		return fork.confirm(ctx, blameTask(err))
	} else if err != nil {
		return fork.confirm(ctx, blameSteps(err))
	}
	fork.prepared = true
	return fork.confirm(ctx, fork.grade(ctx))
}

// fork waits for a slot, and sets e.noSlotForFork if there is no hope of one.
func (e *episode) fork(ctx context.Context, parent api.Lease) (api.Lease, error) {
	mark := map[string]string{forkLabel: rand.Text()}
	// No copy has its original's connections, and a guest must not void its grade by holding one open.
	req := api.ForkRequest{Count: 1, TTLSeconds: api.Seconds(leaseTTL), Labels: maps.Clone(mark), DropConnections: true}
	if len(parent.Labels) < api.MaxLabels {
		maps.Copy(req.Labels, parent.Labels)
		maps.Copy(req.Labels, mark)
	}
	for asked := time.Now(); ; {
		bounded, cancel := context.WithTimeoutCause(ctx, grantLimit, errStalled)
		group, err := e.client.Fork(bounded, e.lease, req)
		cancel()
		switch {
		case err == nil && len(group.Leases) == 1:
			return group.Leases[0], nil
		case err == nil:
			return api.Lease{}, fmt.Errorf("the reply has %d leases, not 1", len(group.Leases))
		case quotaUnreachable(err):
			return api.Lease{}, err
		case api.CodeOf(err) != api.CodeNoCapacity && api.CodeOf(err) != api.CodeQuota:
			if !refused(err) && !cleanUp(ctx, func(ctx context.Context) error { return e.client.ReleaseByLabel(ctx, mark) }) {
				e.stray = true
			}
			return api.Lease{}, err
		case time.Since(asked) >= forkWait && !e.forkLimit.progressing(forkWait):
			e.noSlotForFork = true
			return api.Lease{}, fmt.Errorf("other leases leave no slot of pool %q for a fork: %w", parent.Pool, err)
		}
		if err := clock.Sleep(ctx, retryPause); err != nil {
			return api.Lease{}, err
		}
	}
}

// keepAlive renews the parent until stop is called, since a verifier may run for longer than its TTL.
func (e *episode) keepAlive(ctx context.Context, parent api.Lease) (stop func()) {
	const shortest, longest = 250 * time.Millisecond, 30 * time.Second // our clock may disagree with the node's
	ctx, cancel := context.WithCancel(ctx)
	var renewer sync.WaitGroup
	renewer.Go(func() {
		for expiry := parent.ExpiresAt; clock.Sleep(ctx, min(max(time.Until(expiry)/3, shortest), longest)) == nil; {
			// A lease that is lost says so at its next call.
			if renewed, err := e.client.Renew(ctx, e.lease, api.RenewRequest{}); err == nil {
				expiry = renewed.ExpiresAt
			}
		}
	})
	return func() {
		cancel()
		renewer.Wait()
	}
}

// forkLimit bounds the episodes that run at once in a pool in which some are graded in forks. Such an
// episode waits for a second slot while it holds its first, so the run would deadlock if its episodes held every slot.
type forkLimit struct {
	// taken has an element for each episode that runs, and for each time that the limit was lowered.
	taken chan struct{}

	mu   sync.Mutex
	left int
	// forks counts the run's live forks in the pool. lastFork is when one was last released.
	forks    int
	lastFork time.Time
}

func newForkLimit(n int) *forkLimit { return &forkLimit{taken: make(chan struct{}, n), left: n} }

func (s *forkLimit) take(ctx context.Context) error {
	select {
	case s.taken <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// leave ends an episode. With shrink it lowers the limit by one, though never below one, and reports whether it did.
func (s *forkLimit) leave(shrink bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if shrink && s.left > 1 {
		s.left--
		return true
	}
	<-s.taken
	return false
}

// noteFork counts a fork until released is called.
func (s *forkLimit) noteFork() (released func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forks++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.forks--
		s.lastFork = time.Now()
	}
}

// progressing reports whether a fork of this run has had a slot within d, in which case a slot will come free again.
func (s *forkLimit) progressing(d time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.forks > 0 || time.Since(s.lastFork) < d
}
