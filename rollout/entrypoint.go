package rollout

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
)

const (
	// handedOver is what the command that an ENTRYPOINT is given prints when it starts.
	handedOver = "paddock: the ENTRYPOINT has started its command"
	// entrypointPatience is how long an ENTRYPOINT may take to get that far before the episode goes on anyway.
	entrypointPatience = 5 * time.Second
)

var (
	errHandedOver = errors.New(handedOver)
	errStillRuns  = errors.New("the ENTRYPOINT still runs")
)

// entrypoint is the process of a Harbor task's ENTRYPOINT. The zero value stands for an image that has none.
type entrypoint struct {
	sandbox
	process string
	began   time.Time
	// failedWithin is how long after its start it was found to have failed, or zero.
	failedWithin time.Duration
}

// startEntrypoint returns once the ENTRYPOINT has ended or has started its command, or has had its time for that.
func (s sandbox) startEntrypoint(ctx context.Context, template *harborTemplate) (entrypoint, error) {
	if len(template.Config.Entrypoint) == 0 {
		return entrypoint{}, nil
	}
	// Harbor replaces the image's CMD with a sleep, and keeps its ENTRYPOINT.
	argv := slices.Concat(template.Config.Entrypoint, []string{"sh", "-c", "echo '" + handedOver + "'; exec sleep infinity"})
	process, err := s.client.StartProcess(ctx, s.lease, api.ProcessRequest{Program: api.Program{Argv: argv, MergeStderr: true}})
	if err != nil {
		return entrypoint{}, fmt.Errorf("starting the image's ENTRYPOINT: %w", err)
	}
	p := entrypoint{sandbox: s, process: process.ID, began: time.Now()}
	if template.neverHandsOver.Load() {
		return p, nil
	}
	err = p.follow(ctx, entrypointPatience, true)
	if errors.Is(err, errStillRuns) {
		template.neverHandsOver.Store(true)
	} else if !errors.Is(err, errHandedOver) {
		return p, err
	}
	return p, nil
}

// follow waits for at most limit. It returns nil only if the process has exited with 0, and an *api.Error if it has failed.
func (p *entrypoint) follow(ctx context.Context, limit time.Duration, untilHandedOver bool) error {
	ctx, cancel := context.WithTimeoutCause(ctx, limit, errStillRuns)
	defer cancel()
	output := &logTail{}
	exit, err := p.client.Output(ctx, p.lease, p.process, api.Offsets{}, func(event api.OutputEvent) error {
		found := bytes.Contains(slices.Concat(output.tail, event.Data), []byte(handedOver))
		if found && untilHandedOver {
			return errHandedOver
		}
		_, err := output.Write(event.Data)
		return err
	})
	if err == nil && exit.ExitCode != 0 {
		return api.Errorf(api.CodeInvalid, "the image's ENTRYPOINT exited with %d: %s", exit.ExitCode, output)
	}
	return err
}

// look notes whether the process has failed by now.
func (p *entrypoint) look(ctx context.Context) error {
	if p.process == "" || p.failedWithin > 0 {
		return nil
	}
	var process api.Process
	err := p.watch(ctx, func(ctx context.Context) (err error) {
		process, err = p.client.Process(ctx, p.lease, p.process)
		return err
	})
	if refused(err) {
		return nil // the sandbox has forgotten it, or is broken, which its grade will show
	}
	if err == nil && process.Exit != nil && process.Exit.ExitCode != 0 {
		p.failedWithin = max(time.Since(p.began), time.Nanosecond)
	}
	return err
}

// check returns the failure of a process that no step can have touched.
func (p *entrypoint) check(ctx context.Context) error {
	if err := p.look(ctx); err != nil || p.failedWithin == 0 {
		return err
	}
	return p.follow(ctx, stallLimit, false)
}

// outlive returns nil unless the process fails before it has run for d.
func (p *entrypoint) outlive(ctx context.Context, d time.Duration) error {
	for left := d - time.Since(p.began); left > 0; left = d - time.Since(p.began) {
		// Each call starts the lease's TTL again.
		if err := p.follow(ctx, min(left, leaseTTL/2), false); !errors.Is(err, errStillRuns) {
			return err
		}
	}
	return p.check(ctx)
}

// blameEntrypoint finds out why an episode's ENTRYPOINT failed after the steps had begun, by giving it as long
// in a new lease that has no steps. It returns nil if the steps are to blame, and their grade then stands.
func (r *run) blameEntrypoint(ctx context.Context, e *episode) *verdict {
	lease, err := r.acquire(ctx, e.job, e.template, e.task.leaseRequest())
	if err != nil {
		return new(blameTask(err))
	}
	defer r.release(ctx, lease.ID)
	control := &episode{
		job: job{task: e.task}, sandbox: sandbox{client: r.Client, lease: lease.ID},
		stages: e.stages, egress: e.egress, template: e.template,
	}
	err = control.setUp(ctx)
	if err == nil {
		err = control.beginStage(ctx, 0)
	}
	if err == nil {
		err = control.entrypoint.outlive(ctx, e.entrypoint.failedWithin+time.Second)
	}
	if err != nil {
		return new(control.confirmSetUp(ctx, fmt.Errorf("even without the steps: %w", err)))
	}
	return nil
}
