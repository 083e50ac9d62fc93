package soak

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/clock"
)

const (
	// sampleEvery is long, since a sample reads a file for each thread of each sandbox.
	sampleEvery = 3 * time.Second
	// burst spins for about five seconds, however little of the CPU it gets.
	burst = "while ((SECONDS < 5)); do :; done"
	// gain is how much of the gap between the load and its target one sample closes.
	gain = 0.3
)

// Load is how many sandboxes wanted a CPU while the spinners were on.
type Load struct {
	Cores, Samples int
	// Runnable and Spinners are sums over the samples.
	Runnable, Spinners int
	// SpinnerCPU is what the spinners used in Time.
	SpinnerCPU, Time time.Duration
}

// PerCore is the mean number of runnable sandboxes for each core.
func (l Load) PerCore() float64 { return float64(l.Runnable) / float64(max(l.Samples*l.Cores, 1)) }

func (l Load) String() string {
	return fmt.Sprintf("%.1f runnable sandboxes for each of %d cores over %s; %.1f spinners took %.0f%% of the CPU",
		l.PerCore(), l.Cores, l.Time.Round(time.Second), float64(l.Spinners)/float64(max(l.Samples, 1)),
		100*l.SpinnerCPU.Seconds()/max(l.Time.Seconds()*float64(l.Cores), 1))
}

// spinners is how many it takes to reach the load with no episode running.
func (c Config) spinners() int { return c.Oversubscription * runtime.NumCPU() }

// oversubscribe keeps the load at its target until more is done. The episodes make much of it themselves, and
// spinners are only the rest: a full set beside the episodes would take most of the machine from the run.
func (r *run) oversubscribe(ctx, more context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	var wanted atomic.Int64
	target := float64(r.spinners())
	for i := range int64(r.spinners()) {
		group.Go(func() error { return r.spin(ctx, more, func() bool { return i < wanted.Load() }) })
	}
	began := time.Now()
	for level := target; target > 0; {
		wanted.Store(int64(level + 0.5))
		if clock.Sleep(more, sampleEvery) != nil || ctx.Err() != nil {
			break
		}
		runnable := 0
		for _, s := range r.sandboxes() {
			if s.runnable() {
				runnable++
			}
		}
		level = min(max(level+gain*(target-float64(runnable)), 1), target)
		r.note(func(report *Report) {
			load := &report.Load
			load.Cores, load.Time = runtime.NumCPU(), time.Since(began)
			load.Samples++
			load.Runnable += runnable
			load.Spinners += int(wanted.Load())
		})
	}
	return group.Wait()
}

// spin holds a lease of the episodes' pool, and so of their weight, and takes another if it is lost.
func (r *run) spin(ctx, more context.Context, wanted func() bool) error {
	for more.Err() == nil {
		var lease api.Lease
		err := await(ctx, func(ctx context.Context) (err error) {
			lease, err = r.client.CreateLease(ctx, api.LeaseRequest{TTLSeconds: api.Seconds(24 * time.Hour)})
			return err
		})
		if err != nil {
			return fmt.Errorf("lease a spinner: %w", err)
		}
		r.spinIn(more, lease.ID, wanted)
		if err := await(ctx, func(ctx context.Context) error { return release(ctx, r.client, lease.ID) }); err != nil {
			return fmt.Errorf("release a spinner: %w", err)
		}
	}
	return nil
}

// spinIn returns once ctx is done or a call fails. checkLeases judges whether the lease could be lost.
func (r *run) spinIn(ctx context.Context, lease string, wanted func() bool) {
	for ctx.Err() == nil {
		if !wanted() {
			_ = clock.Sleep(ctx, sampleEvery/4)
			continue
		}
		result, err := r.client.Exec(ctx, lease, api.ExecRequest{Program: api.Program{Command: burst}})
		if err != nil {
			return
		}
		r.note(func(report *Report) { report.Load.SpinnerCPU += time.Duration(result.CPUMS) * time.Millisecond })
	}
}

// release passes for a lease that ended so long ago that it is forgotten.
func release(ctx context.Context, client *api.Client, lease string) error {
	if err := client.Release(ctx, lease); api.CodeOf(err) != api.CodeNotFound {
		return err
	}
	return nil
}

// measureWork returns a loop that takes workTime of this machine's CPU.
func (r *run) measureWork(ctx context.Context) (work string, err error) {
	const (
		loop  = "for ((i = 0; i < %d; i++)); do :; done"
		turns = 200_000
	)
	lease, err := r.client.CreateLease(ctx, api.LeaseRequest{})
	if err != nil {
		return "", err
	}
	result, err := r.client.Exec(ctx, lease.ID, api.ExecRequest{Program: api.Program{Command: fmt.Sprintf(loop, turns)}})
	if err := errors.Join(err, r.client.Release(ctx, lease.ID)); err != nil {
		return "", err
	}
	if result.CPUMS == 0 {
		return "", fmt.Errorf("a loop took no CPU time: %s", jsonLine(result))
	}
	return fmt.Sprintf(loop, turns*workTime.Milliseconds()/result.CPUMS), nil
}
