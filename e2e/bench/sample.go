package main

import (
	"context"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
)

const (
	// patience bounds each wait for the node or for runsc.
	patience  = 5 * time.Minute
	pollEvery = 25 * time.Millisecond
	// settleAfter is a little longer than the quiet time after which a driver puts a sandbox to sleep.
	settleAfter = 275 * time.Millisecond
)

// sampler takes one sample, in its row's unit.
type sampler func(context.Context) (float64, error)

// comparison takes samples of both sides in turn, so that a drift of the machine hits both alike.
type comparison struct {
	samples        int
	ours, baseline sampler
	// before runs ahead of each sample of either side, and is not timed. It may be nil.
	before func(context.Context) error
}

// fill adds the samples to row.
func (c comparison) fill(ctx context.Context, row report.Row) ([]report.Row, error) {
	samples, err := inTurn(ctx, c.samples, c.before, c.baseline, c.ours)
	if err != nil {
		return nil, err
	}
	row.Baseline, row.Ours = samples[0], samples[1]
	return []report.Row{row}, nil
}

// inTurn returns count samples of each side. It calls each sampler once more, first, to warm the page
// cache and the connections.
func inTurn(ctx context.Context, count int, before func(context.Context) error, sides ...sampler) ([][]float64, error) {
	samples := make([][]float64, len(sides))
	for round := range count + 1 {
		for i, take := range sides {
			if before != nil {
				if err := before(ctx); err != nil {
					return samples, err
				}
			}
			value, err := take(ctx)
			if err != nil {
				return samples, err
			}
			if round > 0 {
				samples[i] = append(samples[i], value)
			}
		}
	}
	return samples, nil
}

// beside returns a row for each baseline. The first of samples is ours.
func beside(row report.Row, samples [][]float64, baselines ...string) (rows []report.Row) {
	for i, against := range baselines {
		row.Ours, row.Against, row.Baseline = samples[0], against, samples[i+1]
		rows = append(rows, row)
	}
	return rows
}

// timed makes a sampler in milliseconds.
func timed(do func(context.Context) error) sampler {
	return func(ctx context.Context) (float64, error) {
		began := time.Now()
		err := do(ctx)
		return millisecondsSince(began), err
	}
}

func millisecondsSince(began time.Time) float64 { return time.Since(began).Seconds() * 1000 }

func megabytes(bytes int64) []float64 { return []float64{float64(bytes) / 1e6} }

// settle waits until the node has no work left: each free slot of the default pool is warm, and
// every sandbox sleeps. The API does not show the spares for resets, so the processes have to.
func (r *rig) settle(ctx context.Context) error {
	var last string
	var since time.Time
	return await(ctx, "the node to settle", func() (bool, error) {
		if now := activity(r.driver); now != last {
			last, since = now, time.Now()
		}
		if time.Since(since) < settleAfter {
			return false, nil
		}
		pool, err := r.pool(ctx, api.DefaultPool)
		return pool.Warm == pool.Slots-pool.Leased, err
	})
}

// await polls, and pauses after the last look too: a sample must not run beside what a look set off.
func await(ctx context.Context, what string, done func() (bool, error)) error {
	ctx, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("gave up after %s", patience))
	defer cancel()
	for finished := false; !finished; {
		var err error
		if finished, err = done(); err != nil {
			return fmt.Errorf("wait for %s: %w", what, err)
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("wait for %s: %w", what, context.Cause(ctx))
		case <-time.After(pollEvery):
		}
	}
	return nil
}
