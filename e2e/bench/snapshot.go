package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
)

// snapshotHoldUp times an async snapshot. Its reply comes after the sandbox has gone on, so the hold-up is at most that.
func snapshotHoldUp(ctx context.Context, r *rig) (rows []report.Row, err error) {
	err = r.withTwins(ctx, func(lease string, twin *bareSandbox) error {
		rows, err = comparison{
			samples: r.size(20, 2),
			before:  r.settleSnapshots,
			ours: r.awake(lease, timed(func(ctx context.Context) error {
				_, err := r.api.CreateSnapshot(ctx, lease, api.SnapshotRequest{Async: true})
				return err
			})),
			baseline: r.inNewDir(func(_ context.Context, dir string) error { return twin.checkpoint(dir) }),
		}.fill(ctx, report.Row{
			Name: "Snapshot, to the async reply", Unit: report.Milliseconds, Against: "runsc checkpoint",
			Target: report.Target{Kind: report.RatioAtMost, Limit: 1.3},
		})
		return err
	})
	return rows, err
}

// withTwins holds a lease and a bare sandbox in the same state, for as long as use runs. The bare one runs cat.
func (r *rig) withTwins(ctx context.Context, use func(lease string, twin *bareSandbox) error) (err error) {
	// Python leaves a child behind once it has its memory, so the script ends when the state is whole.
	state := fmt.Sprintf(`head -c %d /dev/urandom >/root/data &&
		python3 -c 'import os, signal; held = os.urandom(%d); os.fork() or signal.pause()' >/dev/null`,
		r.size(32e6, 1e6), r.size(64e6, 1e6))
	twin, err := r.bare.start(ctx, "sh", "-c", state+" && echo ready && exec cat")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, twin.close()) }()
	return r.withLease(ctx, standbyAtOnce, func(lease string) error {
		if _, err := r.exec(ctx, lease, "sh", "-c", state+" 2>&1"); err != nil {
			return err
		}
		if err := use(lease, twin); err != nil {
			return err
		}
		return r.settleSnapshots(ctx)
	})
}

// inNewDir times do with an empty directory. It stays until the cluster goes, as Paddock's snapshots do:
// pages that one side has just freed are cheaper for the other to fill.
func (r *rig) inNewDir(do func(ctx context.Context, dir string) error) sampler {
	return func(ctx context.Context) (float64, error) {
		dir, err := os.MkdirTemp(r.dir, "checkpoint-")
		if err != nil {
			return 0, err
		}
		return timed(func(ctx context.Context) error { return do(ctx, dir) })(ctx)
	}
}

// settleSnapshots also waits for uploads and for the disk, which would else run beside the other side's sample.
// The API does not show a fork's snapshot, so Consul has to.
func (r *rig) settleSnapshots(ctx context.Context) error {
	err := await(ctx, "the snapshots to be durable", func() (bool, error) {
		for record, err := range r.ledger.Snapshots.List(ctx, "") {
			if err != nil || !record.Snapshot.Durable {
				return false, err
			}
		}
		return true, nil
	})
	if err != nil {
		return err
	}
	syscall.Sync()
	return r.settle(ctx)
}
