package main

import (
	"context"
	"errors"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
)

// execCommand runs a no-op in a live sandbox: in quick succession, and then as an agent does that
// thinks between its commands for long enough that the sandbox falls asleep.
func execCommand(ctx context.Context, r *rig) (rows []report.Row, err error) {
	sandbox, err := r.bare.startIdle(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, sandbox.close()) }()

	noop := []string{"sh", "-c", "true"}
	err = r.withLease(ctx, api.LeaseRequest{}, func(lease string) error {
		if err := r.settle(ctx); err != nil {
			return err
		}
		c := comparison{
			samples: r.size(200, 3),
			ours: timed(func(ctx context.Context) error {
				_, err := r.exec(ctx, lease, noop...)
				return err
			}),
			baseline: timed(func(context.Context) error { return sandbox.exec(noop...) }),
		}
		row := report.Row{
			Name: "Exec", Unit: report.Milliseconds, Against: "runsc exec",
			Target: report.Target{Kind: report.RatioAtMost, Limit: 0.333},
		}
		if rows, err = c.fill(ctx, row); err != nil {
			return err
		}
		c.samples, c.before, row.Name = r.size(25, 2), r.settle, "Exec, sandbox asleep"
		asleep, err := c.fill(ctx, row)
		rows = append(rows, asleep...)
		return err
	})
	return rows, err
}
