package main

import (
	"context"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
)

// reset resets one lease again and again, each time with a spare ready.
func reset(ctx context.Context, r *rig) (rows []report.Row, err error) {
	err = r.withLease(ctx, api.LeaseRequest{}, func(lease string) error {
		rows, err = comparison{
			samples: r.size(40, 2),
			before:  r.settle,
			ours: timed(func(ctx context.Context) error {
				if _, err := r.api.Reset(ctx, lease, api.ResetRequest{}); err != nil {
					return err
				}
				return r.awaitOutput(ctx, lease)
			}),
			baseline: r.bare.runToOutput,
		}.fill(ctx, report.Row{
			Name: "Reset to first output, spare ready", Unit: report.Milliseconds, Against: "runsc run",
			Target: report.Target{Kind: report.RatioAtMost, Limit: 0.1},
		})
		return err
	})
	return rows, err
}
