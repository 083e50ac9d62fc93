package main

import (
	"context"
	"runtime"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

// loadCluster has a slot for each core, and one to measure. Its only spare is that slot's.
func loadCluster(scale) devcluster.Config {
	return devcluster.Config{Slots: runtime.NumCPU() + 1, Spares: -1}
}

// underLoad is warmLease while other leases keep every core busy.
func underLoad(ctx context.Context, r *rig) ([]report.Row, error) {
	for range runtime.NumCPU() {
		lease, err := r.api.CreateLease(ctx, api.LeaseRequest{TTLSeconds: api.Seconds(time.Hour)})
		if err != nil {
			return nil, err
		}
		if _, err := r.exec(ctx, lease.ID, "sh", "-c", "while :; do :; done >/dev/null 2>&1 &"); err != nil {
			return nil, err
		}
	}
	return comparison{
		samples: r.size(25, 2),
		before: func(ctx context.Context) error {
			return await(ctx, "a warm slot", func() (bool, error) {
				pool, err := r.pool(ctx, api.DefaultPool)
				return pool.Warm == 1 && pool.Leased == pool.Slots-1, err
			})
		},
		ours:     func(ctx context.Context) (float64, error) { return r.leaseToOutput(ctx, api.LeaseRequest{}) },
		baseline: r.bare.runToOutput,
	}.fill(ctx, report.Row{Name: "Warm lease to first output, every core busy", Unit: report.Milliseconds, Against: "runsc run"})
}
