package main

import (
	"context"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
)

// warmLease takes a lease of the template that the pool keeps warm.
func warmLease(ctx context.Context, r *rig) ([]report.Row, error) {
	return comparison{
		samples:  r.size(40, 2),
		before:   r.settle,
		ours:     func(ctx context.Context) (float64, error) { return r.leaseToOutput(ctx, api.LeaseRequest{}) },
		baseline: r.bare.runToOutput,
	}.fill(ctx, report.Row{
		Name: "Warm lease to first output", Unit: report.Milliseconds, Against: "runsc run",
		Target: report.Target{Kind: report.RatioAtMost, Limit: 0.1},
	})
}
