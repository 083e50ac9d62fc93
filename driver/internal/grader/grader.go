// Package grader gives package grading its sandboxes on a node: a copy of the episode, and a new sandbox for each
// task's baseline. It bounds their memory, decides whose fault it is when one fails, and tries again after the platform's.
//
// These sandboxes take no slot and belong to no lease. A driver that restarts kills them, and callers repeat their grades.
package grader

import (
	"context"
	"fmt"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/grading"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

const (
	// tries is how many sandboxes one grade, or one baseline, may lose to the platform.
	tries = 3
	// retryPause grows with each try, so that one short shortage does not use up all of them.
	retryPause = time.Second
)

// Config is what a Grader is made of.
type Config struct {
	Spares *spares.Pool
	// MemoryMB bounds the sum of the memory limits of the grader's sandboxes. Zero is a quarter of the machine's memory.
	MemoryMB int
	// DiskLow reports whether the node is so short of disk that a guest's writes may fail.
	DiskLow func() bool
	Logger  hclog.Logger
}

// Grader is safe for concurrent use.
type Grader struct {
	cfg       Config
	memory    *semaphore.Weighted
	baselines baselineCache
}

// New returns a Grader that has no sandbox and no baseline yet.
func New(cfg Config) *Grader {
	if cfg.MemoryMB == 0 {
		var machine unix.Sysinfo_t
		_ = unix.Sysinfo(&machine) // it fails only for a bad address
		cfg.MemoryMB = int(machine.Totalram * uint64(machine.Unit) >> 20 / 4)
	}
	return &Grader{
		cfg: cfg, memory: semaphore.NewWeighted(int64(cfg.MemoryMB)),
		baselines: baselineCache{limit: baselineBytes, sizeOf: (*grading.Baseline).Size, doubtful: (*grading.Baseline).Doubtful},
	}
}

// Job is one grade of one lease.
type Job struct {
	Task   *grading.Task
	Tenant string
	// Origin is that of the lease's sandbox, and Weight the lease's share of the CPU.
	Origin instance.Origin
	Weight int
	// Allow is the verifier's egress list.
	Allow []string
	// Connect gives one of the grader's sandboxes the lease's network. disturbed is told of the platform's faults in that.
	Connect func(inst *instance.Instance, disturbed func(code string)) Network
	// Book is told what each such sandbox has used.
	Book func(api.Consumption)
}

// Network is one sandbox's egress.
type Network struct {
	// Allow replaces its list.
	Allow func(entries []string)
	Close func()
}

// GradeCopy grades a copy of the lease's sandbox, which the node has saved as snapshot. The Grade means nothing if ctx is done.
func (g *Grader) GradeCopy(ctx context.Context, job Job, snapshot string) api.Grade {
	baseline, failure := g.Baseline(ctx, job)
	if baseline == nil {
		return failure
	}
	origin := job.Origin
	origin.Snapshot = snapshot
	var grade api.Grade
	err := g.retry(ctx, func() error {
		grade = api.Grade{}
		return g.withSandbox(ctx, job, origin, func(s *session) (err error) {
			grade, err = s.grade(ctx, job.Task, baseline)
			return err
		})
	})
	return conclude(grade, err)
}

// GradeInPlace grades the lease's own sandbox, whose egress list allow replaces. It cannot try again.
func (g *Grader) GradeInPlace(ctx context.Context, job Job, baseline *grading.Baseline, inst *instance.Instance, allow func([]string)) api.Grade {
	s := &session{instance: inst, weight: job.Weight, diskLow: g.cfg.DiskLow, openNetwork: func() { allow(job.Allow) }}
	return conclude(s.grade(ctx, job.Task, baseline))
}

// conclude turns the error of a sandbox that steps have touched into a status.
func conclude(grade api.Grade, err error) api.Grade {
	if err == nil {
		return grade
	}
	status := api.GradePlatformFault
	if isGuestFault(err) {
		status = api.GradeSandboxBroken
	}
	failure := api.Ungraded(status, err)
	failure.SetAside = append(failure.SetAside, grade.SetAside...)
	return failure
}

// Baseline returns the task's baseline, and makes it unless the node has it. If there can be none, the Grade says why.
func (g *Grader) Baseline(ctx context.Context, job Job) (*grading.Baseline, api.Grade) {
	key := baselineKey{task: job.Task.BaselineKey(), tenant: job.Tenant, origin: baselineOrigin(job.Origin), allow: fmt.Sprint(job.Allow)}
	baseline, err := g.baselines.get(ctx, key, func() (baseline *grading.Baseline, err error) {
		err = g.retry(ctx, func() error {
			return g.withSandbox(ctx, job, key.origin, func(s *session) (err error) {
				baseline, err = s.baseline(ctx, job.Task)
				return err
			})
		})
		if baseline != nil && isGuestFault(err) { // the task's unmended code has broken its sandbox
			err = nil
		}
		return baseline, err
	})
	switch {
	case err == nil:
		return baseline, api.Grade{}
	case isGuestFault(err):
		return nil, api.Ungraded(api.GradeInvalidTask, fmt.Errorf("the verifier cannot be set up even without any steps: %w", err))
	default:
		return nil, api.Ungraded(api.GradePlatformFault, fmt.Errorf("running the verifier without any steps: %w", err))
	}
}

// baselineOrigin is that of a new sandbox of the same template. It lacks what only one sandbox may have at a time.
func baselineOrigin(origin instance.Origin) instance.Origin {
	var shared []sandbox.Mount
	for _, mount := range origin.Mounts() {
		if mount.ReadOnly {
			shared = append(shared, mount)
		}
	}
	origin.Snapshot, origin.Build, origin.Granted = "", "", ""
	return origin.With(shared)
}

// retry repeats try for as long as it fails by the platform's fault.
func (g *Grader) retry(ctx context.Context, try func() error) error {
	for tried := 1; ; tried++ {
		err := try()
		if err == nil || isGuestFault(err) || tried == tries || ctx.Err() != nil {
			return err
		}
		g.cfg.Logger.Warn("a grade met a fault of the platform, and starts again", "error", err)
		if clock.Sleep(ctx, time.Duration(tried)*retryPause) != nil {
			return err
		}
	}
}

// withSandbox runs f in a new sandbox, once there is memory for it. The memory is free again when that sandbox has gone.
// A caller holds one at a time, so the wait cannot deadlock. One that is larger than the whole limit runs alone.
func (g *Grader) withSandbox(ctx context.Context, job Job, origin instance.Origin, f func(*session) error) error {
	memory := int64(min(origin.Shape.MemoryMB, g.cfg.MemoryMB))
	if err := g.memory.Acquire(ctx, memory); err != nil {
		return err
	}
	inst, err := g.cfg.Spares.Take(ctx, origin, job.Weight)
	if err != nil {
		g.memory.Release(memory)
		return fmt.Errorf("making a sandbox to grade in: %w", err)
	}
	began := time.Now()
	s := &session{instance: inst, weight: job.Weight, diskLow: g.cfg.DiskLow}
	network := job.Connect(inst, s.disturb)
	s.openNetwork = func() { network.Allow(job.Allow) }
	defer context.AfterFunc(ctx, inst.End)()
	defer func() {
		used := inst.Gauge()
		job.Book(api.Consumption{
			CPUSeconds: used.CPU().Seconds(), MemoryGiBSeconds: float64(used.MemoryBytes) / (1 << 30) * time.Since(began).Seconds(),
		})
		network.Close()
		g.cfg.Spares.DiscardThen(inst, func() { g.memory.Release(memory) })
	}()
	return f(s)
}
