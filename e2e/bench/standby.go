package main

import (
	"context"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
)

// standbyAtOnce asks for a lease that sleeps with its processes as soon as it is idle, so that the node can settle.
var standbyAtOnce = api.LeaseRequest{StandbyAfterSeconds: api.Seconds(0)}

// standby runs a command in a sandbox that sleeps with a server in it, and in the same sandbox awake.
func standby(ctx context.Context, r *rig) (rows []report.Row, err error) {
	err = r.withLease(ctx, standbyAtOnce, func(lease string) error {
		const server = `python3 -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &
			until echo 2>/dev/null >/dev/tcp/127.0.0.1/8000; do kill -0 $! || exit; sleep 0.1; done`
		if _, err := r.exec(ctx, lease, "bash", "-c", server); err != nil {
			return err
		}
		command := timed(func(ctx context.Context) error { return r.awaitOutput(ctx, lease) })
		rows, err = comparison{
			samples: r.size(40, 2),
			before: func(ctx context.Context) error {
				if err := r.settle(ctx); err != nil {
					return err
				}
				return await(ctx, "standby", func() (bool, error) {
					view, err := r.api.Lease(ctx, lease)
					return view.Standby, err
				})
			},
			ours:     command,
			baseline: r.awake(lease, command),
		}.fill(ctx, report.Row{
			Name: "Wake from standby to first output", Unit: report.Milliseconds, Against: "exec, awake",
			Target: report.Target{Kind: report.ExcessAtMost, Limit: 15},
		})
		return err
	})
	return rows, err
}

// awake wakes the lease's sandbox before each sample.
func (r *rig) awake(lease string, take sampler) sampler {
	return func(ctx context.Context) (float64, error) {
		if err := r.awaitOutput(ctx, lease); err != nil {
			return 0, err
		}
		return take(ctx)
	}
}
