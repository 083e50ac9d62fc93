package soak

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/rollout"
)

const (
	// attemptLabel has a value of its own on all leases of an attempt.
	attemptLabel = "attempt"
	// corruptLog makes the verifier give -1.
	corruptLog = "printf spoiled >>/log"
)

// attempt plays an episode through the client, as a trainer that searches a tree would.
type attempt struct {
	client *api.Client
	// name labels its leases, and is that of its snapshot.
	name string
	// lease is the one that the next step runs in.
	lease string
}

// A detour leaves the attempt with a lease whose sandbox is as it was before.
type detour func(context.Context, *attempt) error

func resetToSnapshot(ctx context.Context, a *attempt) error {
	if _, err := a.client.CreateSnapshot(ctx, a.lease, api.SnapshotRequest{Name: a.name}); err != nil {
		return fmt.Errorf("taking a snapshot: %w", err)
	}
	if _, err := a.exec(ctx, a.lease, corruptLog); err != nil {
		return err
	}
	if _, err := a.client.Reset(ctx, a.lease, api.ResetRequest{Snapshot: a.name}); err != nil {
		return fmt.Errorf("resetting to the snapshot: %w", err)
	}
	return nil
}

func goOnInFork(ctx context.Context, a *attempt) error {
	parent := a.lease
	group, err := a.client.Fork(ctx, parent, api.ForkRequest{Count: 1, WaitSeconds: api.Seconds(waitLimit)})
	if err != nil {
		return fmt.Errorf("forking: %w", err)
	}
	if _, err := a.exec(ctx, parent, corruptLog); err != nil {
		return err
	}
	a.lease = group.Leases[0].ID
	return a.client.Release(ctx, parent)
}

func pauseAndResume(ctx context.Context, a *attempt) error {
	if _, err := a.client.Pause(ctx, a.lease, api.PauseRequest{}); err != nil {
		return fmt.Errorf("pausing: %w", err)
	}
	if _, err := a.client.Resume(ctx, a.lease, api.ResumeRequest{WaitSeconds: api.Seconds(waitLimit)}); err != nil {
		return fmt.Errorf("resuming: %w", err)
	}
	return nil
}

// throughClient makes attempts as a rollout does, until one is not the platform's fault.
func (p *play) throughClient(ctx context.Context, client *api.Client, task rollout.Task) error {
	for n := 1; ; n++ {
		a := &attempt{client: client, name: fmt.Sprintf("%s-%d", p.id, n)}
		steps, grade, err := a.play(ctx, p.episode, task)
		if err != nil {
			grade = a.blame(ctx, err)
		}
		if err := errors.Join(await(ctx, a.tidy), ctx.Err()); err != nil {
			return err
		}
		p.result = rollout.Result{
			Outcome: rollout.Outcome{ID: task.ID, Status: grade.Status, Reward: grade.Reward, Error: grade.Error, Attempts: n, LeaseID: a.lease},
			Steps:   steps, Verify: grade.Verify,
		}
		if grade.Status != rollout.StatusPlatformFault || n > retries {
			return nil
		}
		p.retried = append(p.retried, retry{time.Now(), *grade.Error})
		if err := clock.Sleep(ctx, time.Duration(n)*time.Second); err != nil {
			return err
		}
	}
}

func (a *attempt) play(ctx context.Context, e *episode, task rollout.Task) (steps []api.ExecResult, _ rollout.Grade, _ error) {
	lease, err := a.client.CreateLease(ctx, api.LeaseRequest{
		Labels: map[string]string{taskLabel: e.id, attemptLabel: a.name}, WaitSeconds: api.Seconds(waitLimit),
	})
	if err != nil {
		return nil, rollout.Grade{}, fmt.Errorf("getting a lease: %w", err)
	}
	a.lease = lease.ID
	for i, s := range e.steps {
		result, err := a.exec(ctx, a.lease, s.command)
		steps = append(steps, result)
		if err == nil && i == 0 {
			err = e.detour(ctx, a)
		}
		if err != nil {
			return steps, rollout.Grade{}, err
		}
	}
	grade, err := rollout.GradeInFork(ctx, a.client, a.lease, task)
	return steps, grade, err
}

func (a *attempt) exec(ctx context.Context, lease, command string) (api.ExecResult, error) {
	result, err := a.client.Exec(ctx, lease, api.ExecRequest{Program: api.Program{Command: command}})
	if err == nil && result.Verdict() == api.VerdictPlatform {
		err = fmt.Errorf("a command was disturbed: %v", result.Disturbed)
	}
	return result, err
}

// blame scores an attempt that was cut short 0 if the lease's verdict is against the guest.
func (a *attempt) blame(ctx context.Context, why error) rollout.Grade {
	grade := rollout.Grade{Status: rollout.StatusPlatformFault, Error: new(why.Error())}
	if lease, err := a.client.Lease(ctx, a.lease); err == nil && lease.Verdict() == api.VerdictGuest {
		grade.Status, grade.Reward = rollout.StatusSandboxBroken, new(0.0)
	}
	return grade
}

// tidy also finds a lease or a snapshot whose reply was lost.
func (a *attempt) tidy(ctx context.Context) error {
	if a.lease != "" {
		if err := release(ctx, a.client, a.lease); err != nil {
			return err
		}
	}
	if err := a.client.DeleteSnapshot(ctx, a.name); err != nil && api.CodeOf(err) != api.CodeNotFound {
		return err
	}
	return a.client.ReleaseByLabel(ctx, map[string]string{attemptLabel: a.name})
}
