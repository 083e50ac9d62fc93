package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

func coldCallers(s scale) int { return s.size(16, 3) }

// coldCluster has a slot for each caller, so that all of them wait for the image and none in the queue.
func coldCluster(s scale) devcluster.Config { return devcluster.Config{Slots: coldCallers(s)} }

// coldImage has many callers at once ask for an image that the cluster has never seen. A small image
// goes first: memory is constant if one of eight times the size takes little more.
func coldImage(ctx context.Context, r *rig) ([]report.Row, error) {
	size := r.size(2000, 32) * 1e6
	small, err := r.stampede(ctx, "small", size/8)
	if err != nil {
		return nil, err
	}
	large, err := r.stampede(ctx, "large", size)
	if err != nil {
		return nil, err
	}
	prefix := fmt.Sprintf("Cold %d MB image, %d callers: ", size/1e6, coldCallers(r.scale))
	smaller := fmt.Sprintf("a %d MB image", size/8/1e6)
	row := func(name string, ours int64, against string, baseline int64, ratio float64) report.Row {
		return report.Row{
			Name: prefix + name, Unit: report.Megabytes, Ours: megabytes(ours), Against: against, Baseline: megabytes(baseline),
			Target: report.Target{Kind: report.RatioAtMost, Limit: ratio},
		}
	}
	return []report.Row{
		row("sent by the registry", large.served, "the image", large.size, 1),
		// The driver's other reads are in the count.
		row("read by the node", large.read, "the image", large.size, 1.1),
		row("allocator's peak memory", large.allocatorPeak, smaller, small.allocatorPeak, 1.5),
		row("driver's peak memory", large.driverPeak, smaller, small.driverPeak, 1.5),
		{Name: prefix + "all served", Unit: report.Milliseconds, Ours: []float64{large.took}, Against: smaller, Baseline: []float64{small.took}},
	}, nil
}

// pull is what one stampede cost, in bytes and milliseconds.
type pull struct {
	size, served, read        int64
	allocatorPeak, driverPeak int64
	took                      float64
}

func (r *rig) stampede(ctx context.Context, name string, size int) (p pull, err error) {
	image, err := serveImage(ctx, r.dir, name, size)
	if err != nil {
		return p, err
	}
	defer func() { err = errors.Join(err, image.close()) }()
	if err := r.settle(ctx); err != nil {
		return p, err
	}
	readBefore, err := bytesRead(r.driver)
	if err != nil {
		return p, err
	}

	began := time.Now()
	callers, callCtx := errgroup.WithContext(ctx)
	leases := make([]api.Lease, coldCallers(r.scale))
	for i := range leases {
		callers.Go(func() (err error) {
			leases[i], err = r.api.CreateLease(callCtx, api.LeaseRequest{Image: image.ref, WaitSeconds: api.Seconds(api.MaxWait)})
			return err
		})
	}
	if err := callers.Wait(); err != nil {
		return p, fmt.Errorf("lease %s: %w", image.ref, err)
	}
	p.took, p.size, p.served = millisecondsSince(began), image.size, image.served.Load()

	var errs [3]error
	p.read, errs[0] = bytesRead(r.driver)
	p.read -= readBefore
	p.allocatorPeak, errs[1] = peakMemory(r.cluster.Allocator.PID())
	p.driverPeak, errs[2] = peakMemory(r.driver)
	err = errors.Join(errs[:]...)
	last := fmt.Sprintf("/%s/%05d", name, (size-1)/layerFileBytes)
	for _, lease := range leases {
		err = errors.Join(err, r.readThrough(ctx, lease.ID, last), r.api.Release(ctx, lease.ID))
	}
	return p, err
}

func (r *rig) readThrough(ctx context.Context, lease, path string) error {
	file, err := r.api.ReadFile(ctx, lease, path)
	if err == nil {
		defer file.Close()
		_, err = io.Copy(io.Discard, file)
	}
	if err != nil {
		return fmt.Errorf("read %s in the sandbox: %w", path, err)
	}
	return nil
}
