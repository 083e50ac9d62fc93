package core

import (
	"context"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/usage"
)

const (
	// DefaultKeepUsage is how long usage outlasts its day: enough to compare a month with the same one a year before.
	DefaultKeepUsage = 400 * 24 * time.Hour

	// sumsAtOnce keeps sums, which can read a great deal, from taking the cores that leases need.
	sumsAtOnce = 2
)

// SumUsage answers a valid query that names its tenant.
func (a *Allocator) SumUsage(ctx context.Context, query api.UsageQuery) (api.UsageReport, error) {
	if a.config.Templates.Store == nil {
		return api.UsageReport{}, api.Errorf(api.CodeUnsatisfiable, "this allocator has no --store, and so knows of no usage")
	}
	select {
	case a.summing <- struct{}{}:
		defer func() { <-a.summing }()
	case <-ctx.Done():
		return api.UsageReport{}, ctx.Err()
	}
	return usage.Archive{Store: a.config.Templates.Store}.Sum(ctx, query)
}

// expireUsage is a duty of the elected allocator.
func (a *Allocator) expireUsage(ctx context.Context) {
	archive := usage.Archive{Store: a.config.Templates.Store}
	for ; archive.Store != nil && ctx.Err() == nil; _ = clock.Sleep(ctx, expireEvery) {
		if err := archive.Expire(ctx, time.Now().Add(-a.config.KeepUsage)); err != nil && ctx.Err() == nil {
			a.log.Warn("cannot remove old usage", "error", err)
		}
	}
}
