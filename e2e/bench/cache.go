package main

import (
	"context"
	"errors"
	"log"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

// cacheMB is in the driver's megabytes, of 2^20 bytes.
func cacheMB(s scale) int { return s.size(512, 2) }

// smallCacheCluster keeps few spares, since each one pins its template in the cache.
func smallCacheCluster(s scale) devcluster.Config {
	return devcluster.Config{CacheMB: cacheMB(s), Spares: s.size(4, -1)}
}

// workingSet goes twice through templates that add up to twice the node's cache. It keeps to one
// order, which is the worst for a cache that evicts the least recently used.
func workingSet(ctx context.Context, r *rig) ([]report.Row, error) {
	const callers = 3
	limit, count := cacheMB(r.scale)<<20, r.size(64, 4)
	base, err := r.api.Template(ctx, "base")
	if err != nil {
		return nil, err
	}
	templates, err := r.addTemplates(ctx, base, count, 2*limit/count)
	if err != nil {
		return nil, err
	}

	visits := slices.Repeat(templates, 2)
	var failed atomic.Int64
	var group errgroup.Group
	group.SetLimit(callers)
	for _, t := range visits {
		group.Go(func() error {
			if err := r.checkContent(ctx, t); err != nil && ctx.Err() == nil {
				log.Printf("%s: %v", t.Name, err)
				failed.Add(1)
			}
			return ctx.Err()
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	if err := r.settle(ctx); err != nil {
		return nil, err
	}
	used, err := diskUsage(r.cacheDir())
	if err != nil {
		return nil, err
	}
	if failed.Load() > 0 {
		err = errors.New("some leases failed")
	}
	return []report.Row{{
		Name: "Working set of twice the cache: failed leases", Unit: report.Count,
		Ours: []float64{float64(failed.Load())}, Against: "all leases", Baseline: []float64{float64(len(visits))},
		Target: report.Target{Kind: report.AtMost, Limit: 0},
	}, {
		Name: "Working set of twice the cache: cache at the end", Unit: report.Megabytes,
		Ours: megabytes(used), Against: "its limit", Baseline: megabytes(int64(limit)),
	}}, err
}
