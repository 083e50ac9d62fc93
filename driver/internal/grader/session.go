package grader

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/grading"
	"github.com/paddock-rl/paddock/internal/grading/guard"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// stuckAfter bounds the work on a sandbox's files between two commands, which usually takes some milliseconds. It counts
// no time that the node withheld, and is far longer than the watchdog needs to find a fault of the node.
const stuckAfter = 5 * time.Minute

var errStuck = fmt.Errorf("the sandbox's files or processes held the grade up for %s", stuckAfter)

// guestFault marks an error that the evidence lays on what runs in the sandbox. Any other is the platform's.
type guestFault struct{ error }

func (f guestFault) Unwrap() error { return f.error }

func isGuestFault(err error) bool {
	_, guests := errors.AsType[guestFault](err)
	return guests
}

// session is one sandbox while it grades.
type session struct {
	instance    *instance.Instance
	weight      int
	diskLow     func() bool
	openNetwork func()

	// between has run since the last command ended, and is nil during one.
	between atomic.Pointer[instance.Timer]
	// starved says that a command was kept from the CPU in spite of its priority.
	starved bool

	mu        sync.Mutex
	disturbed []string
}

func (s *session) disturb(code string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.disturbed = append(s.disturbed, code)
}

func (s *session) grade(ctx context.Context, task *grading.Task, baseline *grading.Baseline) (grade api.Grade, err error) {
	err = s.use(ctx, func(ctx context.Context, sb grading.Sandbox) (err error) {
		grade, err = grading.Grade(ctx, sb, task, baseline)
		return err
	})
	// Only a verifier's own timers suffer from a wait for the CPU. The node's limits gave the time back.
	if s.starved && err == nil && grade.Verify != nil && !grade.Verify.TimedOut {
		err = disturbance(api.DisturbedCPUStarved)
	}
	return grade, err
}

// baseline does not mind a wait for the CPU: a verifier that is cut short there only has less to teach.
func (s *session) baseline(ctx context.Context, task *grading.Task) (baseline *grading.Baseline, err error) {
	err = s.use(ctx, func(ctx context.Context, sb grading.Sandbox) (err error) {
		baseline, err = grading.NewBaseline(ctx, sb, task)
		return err
	})
	return baseline, err
}

// use runs f, and blames its error.
func (s *session) use(ctx context.Context, f func(context.Context, grading.Sandbox) error) error {
	inst := s.instance
	before := inst.Usage()
	for _, code := range instance.Shortages(before, before, s.diskLow()) { // there may be room again by the end
		s.disturb(code)
	}
	agent, done, err := inst.Use()
	if err != nil {
		return s.blame(err, before)
	}
	defer done()

	ctx, cancel := context.WithCancelCause(ctx)
	s.between.Store(new(inst.StartTimer()))
	var watching sync.WaitGroup
	watching.Go(func() { s.watch(ctx, cancel) })
	err = f(ctx, grading.Sandbox{
		Sandbox:     guard.Sandbox{Agent: agent, Layers: inst.Layers(), Changes: inst.Changes},
		OpenNetwork: s.openNetwork,
		Run:         s.run,
	})
	if err != nil && errors.Is(context.Cause(ctx), errStuck) {
		err = errStuck
	}
	cancel(nil)
	watching.Wait()
	return s.blame(err, before)
}

// watch cancels work on a sandbox that never ends, such as removing a directory which a process keeps filling.
func (s *session) watch(ctx context.Context, cancel context.CancelCauseFunc) {
	for clock.Sleep(ctx, time.Second) == nil {
		if timer := s.between.Load(); timer != nil {
			if counted, _ := timer.Read(); counted > stuckAfter {
				cancel(errStuck)
			}
		}
	}
}

// run is grading.Sandbox.Run. Only the command has the CPU first. Were the work before it watched for starvation
// too, an episode could earn a retry by leaving a fork bomb to be killed.
func (s *session) run(agent *guest.Client, command guest.Command, limit time.Duration) (api.ExecResult, error) {
	inst := s.instance
	s.between.Store(nil)
	defer func() { s.between.Store(new(inst.StartTimer())) }()

	command.ID = "verify-" + strings.ToLower(rand.Text()[:16])
	began, before := time.Now(), inst.Usage()
	endGrading, err := inst.Grade(s.weight, false)
	if err != nil {
		return api.ExecResult{}, err
	}
	queued := time.Since(began)
	wait := func(ctx context.Context) (guest.Result, error) { return agent.Run(ctx, command) }
	finished, err := inst.Await(command.ID, limit, wait, func(_, _ time.Duration) {})
	s.starved = endGrading() || s.starved
	finished.Waited += queued
	if err != nil {
		return api.ExecResult{}, err
	}
	result := inst.Describe(finished, before, inst.Usage(), "")
	result.ID, result.DurationMS, result.Disturbed = command.ID, time.Since(began).Milliseconds(), []string{}
	return result, inst.WithWatchdog(func(ctx context.Context) error {
		if err := agent.Kill(ctx, command.ID); err != nil {
			return err
		}
		return agent.Forget(ctx, command.ID)
	})
}

// blame returns the error of a use, as a guestFault if it is one. A fault of the platform outweighs any outcome,
// since a failure may have followed from it, and so may a success.
func (s *session) blame(err error, before sandbox.Usage) error {
	inst := s.instance
	err = inst.Explain(err)
	s.mu.Lock()
	codes := slices.Concat(s.disturbed, instance.Shortages(before, inst.Usage(), s.diskLow()))
	s.mu.Unlock()
	failure, died := errors.AsType[*instance.Failure](err)
	switch {
	case len(codes) > 0:
		return disturbance(codes...)
	case guest.IsUnknownOp(err):
		return fmt.Errorf("the sandbox comes from a release of Paddock that cannot grade; start from the template again: %w", err)
	case died && failure.Reason.Fault() != api.FaultGuest:
		return err
	// With ErrBroken the channel stands, or Explain would have given the cause. So the agent dropped one call.
	case died, guest.IsRefusal(err), errors.Is(err, guest.ErrBroken), errors.Is(err, errStuck), errors.Is(err, sandbox.ErrTooManyChanges):
		return guestFault{err}
	default:
		return err
	}
}

func disturbance(codes ...string) error {
	slices.Sort(codes)
	return fmt.Errorf("the platform disturbed the grade: %s", strings.Join(slices.Compact(codes), ", "))
}
