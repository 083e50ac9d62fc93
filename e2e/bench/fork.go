package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

func children(s scale) int { return s.size(8, 2) }

// forkCluster has a slot for the parent and for each child.
func forkCluster(s scale) devcluster.Config { return devcluster.Config{Slots: 1 + children(s)} }

// fork copies one sandbox into several on its own node.
func fork(ctx context.Context, r *rig) (rows []report.Row, err error) {
	count := children(r.scale)
	err = r.withTwins(ctx, func(lease string, twin *bareSandbox) error {
		rows, err = comparison{
			samples:  r.size(10, 1),
			before:   r.settleSnapshots,
			ours:     r.awake(lease, func(ctx context.Context) (float64, error) { return r.forkLease(ctx, lease, count) }),
			baseline: func(ctx context.Context) (float64, error) { return r.forkBare(ctx, twin, count) },
		}.fill(ctx, report.Row{
			Name: fmt.Sprintf("Fork of %d", count), Unit: report.Milliseconds,
			Against: fmt.Sprintf("runsc checkpoint, %d restores", count), Target: report.Target{Kind: report.RatioAtMost, Limit: 1},
		})
		return err
	})
	return rows, err
}

// forkLease times a fork, and then checks and releases its children.
func (r *rig) forkLease(ctx context.Context, lease string, count int) (ms float64, err error) {
	began := time.Now()
	group, err := r.api.Fork(ctx, lease, api.ForkRequest{Count: count})
	ms = millisecondsSince(began)
	for _, child := range group.Leases {
		_, execErr := r.exec(ctx, child.ID, "test", "-s", "/root/data")
		err = errors.Join(err, execErr, r.api.Release(ctx, child.ID))
	}
	return ms, err
}

// forkBare times one checkpoint and count restores, two at a time. The copies end after that.
func (r *rig) forkBare(ctx context.Context, parent *bareSandbox, count int) (float64, error) {
	copies := make([]*bareSandbox, count)
	ms, err := r.inNewDir(func(ctx context.Context, dir string) error {
		if err := parent.checkpoint(dir); err != nil {
			return err
		}
		var group errgroup.Group
		group.SetLimit(2)
		for i := range copies {
			group.Go(func() (err error) {
				copies[i], err = r.bare.restore(ctx, parent, dir)
				return err
			})
		}
		return group.Wait()
	})(ctx)
	for _, sandbox := range copies {
		if sandbox != nil {
			err = errors.Join(err, sandbox.close())
		}
	}
	return ms, err
}
