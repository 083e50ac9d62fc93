package main

import (
	"context"
	"fmt"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
)

// snapshotSpace weighs the store after the first and the last of many snapshots of the same files.
func snapshotSpace(ctx context.Context, r *rig) (rows []report.Row, err error) {
	count, files := r.size(20, 3), r.size(200, 4)
	empty, err := diskUsage(r.storeDir())
	if err != nil {
		return nil, err
	}
	err = r.withLease(ctx, api.LeaseRequest{}, func(lease string) error {
		fill := fmt.Sprintf("mkdir /data && head -c %d /dev/urandom | split -b 1000000 - /data/", files*1e6)
		if _, err := r.exec(ctx, lease, "sh", "-c", fill); err != nil {
			return err
		}
		gained := make([]int64, count)
		for i := range gained {
			if _, err := r.exec(ctx, lease, "sh", "-c", "date >>/root/log"); err != nil {
				return err
			}
			if _, err := r.api.CreateSnapshot(ctx, lease, api.SnapshotRequest{}); err != nil {
				return err
			}
			used, err := diskUsage(r.storeDir())
			if err != nil {
				return err
			}
			gained[i] = used - empty
		}
		rows = []report.Row{{
			Name: fmt.Sprintf("%d snapshots with %d MB of unchanged files, in the store", count, files), Unit: report.Megabytes,
			Ours: megabytes(gained[count-1]), Against: "the first", Baseline: megabytes(gained[0]),
			Target: report.Target{Kind: report.RatioAtMost, Limit: 1.5},
		}}
		return nil
	})
	return rows, err
}
