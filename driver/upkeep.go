package driver

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
)

// This file has the node's background work.

const (
	patrolEvery = time.Second
	// retireEvery is how often a node that has earlier builds of a runtime looks for their last use.
	retireEvery = 5 * time.Minute
	// prefetchBacklog bounds the templates that wait to be fetched. A prefetch is a hint, so more are dropped.
	prefetchBacklog = 16384
	// lowDiskBytes is the free space below which a guest's writes may fail through no fault of its own.
	lowDiskBytes = 64 << 20
)

// patrol looks for what nothing reports: shortages that reach leases, changes to the cache, and tasks that Nomad has lost.
func (n *Node) patrol() {
	tick := time.NewTicker(patrolEvery)
	defer tick.Stop()
	for round := 0; ; round++ {
		select {
		case <-n.workers.Ctx.Done():
			return
		case <-tick.C:
		}
		n.disk.measure()
		for _, l := range n.leases.Live() {
			l.Inspect()
			l.Measure()
		}
		n.feed.SetCached(n.images.Templates())
		n.closures.Expire()
		if round%30 == 0 {
			n.destroyOrphans()
		}
	}
}

// prefetchTemplates fetches one template at a time, so that the templates of waiting leases come first.
func (n *Node) prefetchTemplates() {
	for ctx := n.workers.Ctx; ; {
		select {
		case <-ctx.Done():
			return
		case digest := <-n.prefetches:
			if root, err := n.images.Acquire(ctx, digest); err == nil {
				root.Release()
			} else if ctx.Err() == nil {
				n.log.Warn("a template could not be prefetched", "template", digest, "error", err)
			}
		}
	}
}

// followRuntimes offers the slots and builds of a runtime that opens late.
func (n *Node) followRuntimes() {
	for {
		_, changed := n.runtimes.Statuses()
		n.feed.Wake()
		select {
		case <-n.workers.Ctx.Done():
			return
		case <-changed:
		}
	}
}

// retireBuilds removes each earlier build once no sandbox and no snapshot in the cluster needs it.
func (n *Node) retireBuilds() {
	for {
		_, changed := n.runtimes.Statuses()
		var again <-chan time.Time
		if n.runtimes.HasEarlier() {
			needed, err := n.neededBuilds()
			if err == nil {
				err = n.runtimes.Retire(needed)
			}
			if err != nil && n.workers.Ctx.Err() == nil {
				n.log.Warn("earlier builds of the runtimes are kept for now", "error", err)
			}
			again = time.After(retireEvery)
		}
		select {
		case <-n.workers.Ctx.Done():
			return
		case <-changed:
		case <-again:
		}
	}
}

func (n *Node) neededBuilds() (map[string]bool, error) {
	// Leases first: one that is paused after this has its snapshot in the list below.
	needed := map[string]bool{}
	for _, l := range n.leases.Live() {
		if inst := l.Instance(); inst != nil {
			needed[inst.Origin.Build] = true
		}
	}
	for record, err := range n.ledger.Snapshots.List(n.workers.Ctx, "") {
		if err != nil {
			return nil, err
		}
		needed[record.Snapshot.Needs.Build] = true
	}
	return needed, nil
}

// runMeter leaves the figures on the disk at its end, for the next driver to send.
func (n *Node) runMeter() {
	n.leaseHost.Meter.Run(n.workers.Ctx)
	for _, l := range n.leases.Live() {
		l.Measure()
	}
	if err := n.leaseHost.Meter.Flush(); err != nil {
		n.log.Error("the latest usage could not be written", "error", err)
	}
}

// serveMetrics listens for Prometheus, if the config says where.
func (n *Node) serveMetrics() error {
	if n.cfg.MetricsListen == "" {
		return nil
	}
	m := n.leaseHost.Metrics
	m.States("paddock_slots", "The node's slots, by state.", n.slots.States)
	m.Flag("paddock_cpu_saturated", "Whether the node's sandboxes wait so much for the CPU that it is offered new leases last.", n.cpu.Saturated)
	m.Seconds("paddock_cpu_withheld_seconds_total", "Time for which other work kept sandboxes from the CPU.", n.cpu.Withheld)
	m.Gauge("paddock_grading_waiting", "Sandboxes whose grading waits for a core.", func() int64 { return int64(n.cpu.GradersWaiting()) })
	m.Gauge("paddock_disk_free_bytes", "Free space where the node keeps its sandboxes' disks.", n.disk.free.Load)
	m.Gauge("paddock_cache_bytes", "Size of the templates that the node has unpacked.", n.images.Bytes)
	m.Gauge("paddock_cache_limit_bytes", "Size past which templates that are not in use are evicted.", n.cfg.cacheBytes)
	m.Gauge("paddock_cache_templates", "Templates that the node has unpacked.", func() int64 { return int64(len(n.images.Templates())) })
	m.Counter("paddock_cache_hits_total", "Times that a template was needed and unpacked already.", n.images.Hits)
	m.Counter("paddock_cache_misses_total", "Times that a template was needed and had to come from the store.", n.images.Misses)
	m.Counter("paddock_trajectory_dropped_records_total", "Records of trajectories that this process could not keep.", n.leaseHost.Spool.Dropped)
	m.Gauge("paddock_trajectory_spool_bytes", "Trajectories that the node holds.", n.leaseHost.Spool.Bytes)
	m.Gauge("paddock_usage_backlog_bytes", "Usage that the store has failed to take.", n.leaseHost.Meter.Backlog)

	listener, err := new(net.ListenConfig).Listen(n.workers.Ctx, "tcp", n.cfg.MetricsListen)
	if err != nil {
		return fmt.Errorf("metrics_listen: %w", err)
	}
	server := &http.Server{
		Handler: m.Handler(), ReadTimeout: time.Minute, WriteTimeout: time.Minute, IdleTimeout: 5 * time.Minute,
		ErrorLog: n.log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
	}
	n.workers.Go(func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			n.log.Error("the node no longer serves metrics", "error", err)
		}
	})
	n.closers = append(n.closers, server.Close)
	return nil
}

// diskGauge measures the free space in the state directory. It is safe for concurrent use.
type diskGauge struct {
	dir  string
	free atomic.Int64 // the latest reading, in bytes
}

// measure returns the last reading if it cannot take a new one.
func (d *diskGauge) measure() int64 {
	var stat syscall.Statfs_t
	if err := syscall.Statfs(d.dir, &stat); err == nil {
		d.free.Store(int64(stat.Bavail) * stat.Bsize)
	}
	return d.free.Load()
}

func (d *diskGauge) low() bool { return d.measure() < lowDiskBytes }

// short says whether one more sandbox could run the node out of disk before it has filled its own.
func (d *diskGauge) short(diskMB int) bool { return d.free.Load() < int64(diskMB)<<20+lowDiskBytes }
