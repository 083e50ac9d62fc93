package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

func fewLeases(s scale) int { return s.size(10, 1) }

// densityCluster keeps no spare for a reset, so that a lease is one sandbox.
func densityCluster(s scale) devcluster.Config {
	return devcluster.Config{Slots: fewLeases(s), Spares: -1}
}

// density fills the node with leases, and divides what the host then pays more by their number.
func density(ctx context.Context, r *rig) ([]report.Row, error) {
	few, many, watch := fewLeases(r.scale), r.size(1000, 3), time.Duration(r.size(20, 1))*time.Second
	leases, err := r.moreLeases(ctx, nil, few)
	if err != nil {
		return nil, err
	}
	sparse, err := r.execAmong(ctx, leases)
	if err != nil {
		return nil, err
	}
	before, err := r.weigh(ctx, watch/2)
	if err != nil {
		return nil, err
	}
	bare, err := r.weighBare(ctx, before, r.size(20, 1), watch/4)
	if err != nil {
		return nil, err
	}
	if err := r.growPool(ctx, many); err != nil {
		return nil, err
	}
	if leases, err = r.moreLeases(ctx, leases, many-few); err != nil {
		return nil, err
	}
	after, err := r.weigh(ctx, watch)
	if err != nil {
		return nil, err
	}
	dense, err := r.execAmong(ctx, leases)
	if err != nil {
		return nil, err
	}
	ours := after.each(before, many-few)
	row := func(name string, unit report.Unit, ours, bare float64, target report.Target) report.Row {
		return report.Row{Name: name, Unit: unit, Ours: []float64{ours}, Against: "bare runsc", Baseline: []float64{bare}, Target: target}
	}
	return []report.Row{
		row("Memory of an idle lease", report.Mebibytes, ours.processMiB, bare.processMiB, report.Target{Kind: report.AtMost, Limit: 10}),
		row("Memory of an idle lease, with the kernel's", report.Mebibytes, ours.hostMiB, bare.hostMiB, report.Target{}),
		row("CPU of an idle lease", report.PercentOfCore, ours.percent, bare.percent, report.Target{Kind: report.AtMost, Limit: 0.02}),
		{
			Name: fmt.Sprintf("Exec among %d live leases", len(leases)), Unit: report.Milliseconds, Ours: dense,
			Against: fmt.Sprintf("among %d", few), Baseline: sparse, Target: report.Target{Kind: report.RatioAtMost, Limit: 2},
		},
	}, nil
}

// moreLeases appends count leases that have each run a command.
func (r *rig) moreLeases(ctx context.Context, leases []string, count int) ([]string, error) {
	more := make([]string, count)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(episodeCallers(r.scale))
	for i := range more {
		group.Go(func() error {
			lease, err := r.api.CreateLease(ctx, api.LeaseRequest{TTLSeconds: api.Seconds(time.Hour), WaitSeconds: api.Seconds(patience)})
			more[i] = lease.ID
			if err != nil {
				return err
			}
			return r.awaitOutput(ctx, lease.ID)
		})
	}
	err := group.Wait()
	return slices.Concat(leases, more), err
}

// execAmong times a command in one sleeping lease after another.
func (r *rig) execAmong(ctx context.Context, leases []string) ([]float64, error) {
	next := 0
	samples, err := inTurn(ctx, r.size(30, 2), r.settle, timed(func(ctx context.Context) error {
		next += 13 // all over the node
		return r.awaitOutput(ctx, leases[next%len(leases)])
	}))
	return samples[0], err
}

// weigh takes the footprint of the cluster, and of all else that the benchmark runs, once it is idle.
func (r *rig) weigh(ctx context.Context, watch time.Duration) (footprint, error) {
	if err := r.settle(ctx); err != nil {
		return footprint{}, err
	}
	return takeFootprint(ctx, watch)
}

// weighBare returns what each of count idle sandboxes of bare runsc adds to before.
func (r *rig) weighBare(ctx context.Context, before footprint, count int, watch time.Duration) (f footprint, err error) {
	for range count {
		s, startErr := r.bare.startIdle(ctx)
		if startErr != nil {
			return f, startErr
		}
		defer func() { err = errors.Join(err, s.close()) }()
	}
	f, err = r.weigh(ctx, watch)
	return f.each(before, count), err
}
