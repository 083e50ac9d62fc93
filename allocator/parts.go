package allocator

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	nomad "github.com/hashicorp/nomad/api"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/paddock-rl/paddock/allocator/internal/admin"
	"github.com/paddock-rl/paddock/allocator/internal/archive"
	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/forward"
	"github.com/paddock-rl/paddock/allocator/internal/grants"
	"github.com/paddock-rl/paddock/allocator/internal/httpapi"
	"github.com/paddock-rl/paddock/allocator/internal/leader"
	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/allocator/internal/pools"
	"github.com/paddock-rl/paddock/allocator/internal/quotas"
	"github.com/paddock-rl/paddock/allocator/internal/resume"
	"github.com/paddock-rl/paddock/allocator/internal/snapshots"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/allocator/internal/volumes"
	"github.com/paddock-rl/paddock/api"
)

// parts is an allocator without its fronts. Each part depends only on those that startParts makes before it,
// except that builds lease their sandboxes through the granter and the forwarder.
type parts struct {
	httpapi.Parts
	// drain sends the requests that wait for a slot to another allocator, now and from now on.
	drain context.CancelFunc
	stop  context.CancelFunc
	loops sync.WaitGroup
}

// startParts connects the parts and starts their loops. scheduler may be nil.
func startParts(config Config, scheduler *nomad.Client) *parts {
	ctx, stop := context.WithCancel(context.Background())
	open, drain := context.WithCancel(ctx)
	p := &parts{drain: drain, stop: stop}
	logger, blobs := config.Logger, config.Templates.Store
	runner := loop.Runner{Log: logger, RetryEvery: config.RetryEvery}
	sweepEvery := cmp.Or(config.SweepEvery, min(config.Retain/10, time.Minute))
	ends := newEndsCounter()
	records := config.Ledger.Counting(func(reason api.Reason) { ends.WithLabelValues(string(reason)).Inc() })

	slots := pools.NewScheduler()
	p.Tenants = tenants.New(records)
	p.Fleet = fleet.New(records, config.NodeTLS, slots, runner)
	p.Pools = pools.NewDirectory(slots, p.Fleet, records, runner)
	p.Leases = &leases.Locator{Fleet: p.Fleet, Ledger: records, Log: logger}
	quota := &quotas.Quotas{Ledger: records, Tenants: p.Tenants, Leases: p.Leases, Loop: runner, Draining: open.Done()}
	p.Snapshots = &snapshots.Snapshots{Records: records.Snapshots}
	p.Volumes = &volumes.Volumes{Ledger: records, Tenants: p.Tenants, Fleet: p.Fleet, Scheduler: slots, Leases: p.Leases, Log: logger}
	p.Trajectories = archive.NewTrajectories(blobs, p.Fleet, p.Leases, logger)
	p.Usage = archive.NewUsage(blobs)
	p.Catalog = templates.NewCatalog(config.Templates, records, p.Tenants)
	p.Collector = templates.NewCollector(config.Templates, records, p.Fleet, logger)
	p.Admin = &admin.Tenants{Directory: p.Tenants, Quotas: quota, Leases: p.Leases, Volumes: p.Volumes, Snapshots: p.Snapshots, Catalog: p.Catalog}
	p.Grants = &grants.Granter{
		Ledger: records, Scheduler: slots, Pools: p.Pools, Leases: p.Leases, Quotas: quota, Volumes: p.Volumes, Snapshots: p.Snapshots,
		Catalog: p.Catalog, Archive: p.Trajectories, Metrics: grants.NewMetrics(), Loop: runner, LoadTimeout: config.LoadTimeout, Draining: open.Done(),
	}
	p.Resumer = &resume.Resumer{Ledger: records, Leases: p.Leases, Grants: p.Grants, Loop: runner, MoveWait: config.MoveWait}
	p.Forwarder = &forward.Forwarder{
		Fleet: p.Fleet, Leases: p.Leases, Resumer: p.Resumer, Catalog: p.Catalog,
		ProxyLog: logger.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
	}
	sandboxes := templates.Sandboxes{CheckPool: p.Pools.CheckBuildPool, Lease: p.Grants.LeaseForBuild, Transport: p.Forwarder.BuildTransport}
	p.Builder = templates.NewBuilder(p.Catalog, sandboxes, logger)
	p.Grants.Builder = p.Builder
	p.Prefetcher = templates.NewPrefetcher(p.Builder, p.Pools, logger)
	p.Metrics = []prometheus.Collector{ends, p.Grants.Metrics.Lease, p.Grants.Metrics.Wait, p.Trajectories.Dropped}

	candidate := &leader.Candidate{
		Ledger: records, Fleet: p.Fleet, Loop: runner,
		LostAfter: config.LostAfter, ProbeEvery: config.ProbeEvery, Retain: config.Retain, SweepEvery: sweepEvery,
	}
	p.loops.Go(func() {
		candidate.Run(ctx,
			p.Collector.Run,
			func(ctx context.Context) { quota.AuditEvery(ctx, sweepEvery) },
			func(ctx context.Context) { p.Pools.Size(ctx, scheduler, sweepEvery) },
			func(ctx context.Context) {
				archive.Expire(ctx, blobs, config.KeepTrajectories, config.KeepUsage, logger)
			},
		)
	})
	p.loops.Go(func() { p.Tenants.Run(ctx, runner) })
	p.loops.Go(func() { loop.All(ctx, p.Fleet.Run, p.Pools.Run, p.Grants.Run, p.Trajectories.Run, p.Prefetcher.Run) })
	return p
}

func (p *parts) close() {
	p.Builder.Close() // It needs the nodes, to release its leases.
	p.stop()
	p.loops.Wait()
}

func newEndsCounter() *prometheus.CounterVec {
	ends := prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "paddock_lease_ends_total", Help: "Leases whose end this process recorded, by reason.",
	}, []string{"reason"})
	// A rate misses the first rise of a series that was not there before.
	for _, reason := range []api.Reason{api.ReasonReleased, api.ReasonExpired, api.ReasonNodeLost} {
		ends.WithLabelValues(string(reason))
	}
	return ends
}
