package driver

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/meter"
	"github.com/paddock-rl/paddock/internal/usage"
)

func (n *Node) openMeter() error {
	m, err := meter.Open(meter.Config{
		Dir: n.dir("usage"), Node: n.id, Archive: usage.Archive{Store: n.blobs}, Logger: n.log, CheckStore: n.requireStore,
	})
	if err != nil {
		return fmt.Errorf("state_dir: %w", err)
	}
	n.host.Meter = m
	return nil
}

// runMeter leaves the figures on the disk at its end, for the next driver to send.
func (n *Node) runMeter() {
	n.host.Meter.Run(n.ctx)
	for _, l := range n.liveLeases() {
		l.Measure()
	}
	if err := n.host.Meter.Flush(); err != nil {
		n.log.Error("the latest usage could not be written", "error", err)
	}
}

// unleasedLocked counts the slots whose time goes to no lease's account.
func (n *Node) unleasedLocked() map[meter.Pool]int {
	slots := map[meter.Pool]int{}
	for _, s := range n.slots {
		if t := n.tenancyLocked(s); s.running() && (t == nil || !t.confirmed) {
			slots[meter.Pool{Tenant: s.spec.tenant(), Name: s.spec.Config.Pool}]++
		}
	}
	return slots
}

// serveMetrics listens for Prometheus, if the config says where.
func (n *Node) serveMetrics() error {
	if n.cfg.MetricsListen == "" {
		return nil
	}
	m := n.host.Metrics
	m.States("paddock_slots", "The node's slots, by state.", n.slotStates)
	m.Flag("paddock_cpu_saturated", "Whether the node's sandboxes wait so much for the CPU that it is offered new leases last.", n.cpu.Saturated)
	m.Seconds("paddock_cpu_withheld_seconds_total", "Time for which other work kept sandboxes from the CPU.", n.cpu.Withheld)
	m.Gauge("paddock_grading_waiting", "Sandboxes whose grading waits for a core.", func() int64 { return int64(n.cpu.GradersWaiting()) })
	m.Gauge("paddock_disk_free_bytes", "Free space where the node keeps its sandboxes' disks.", n.freeDisk.Load)
	m.Gauge("paddock_cache_bytes", "Size of the templates that the node has unpacked.", n.cache.Bytes)
	m.Gauge("paddock_cache_limit_bytes", "Size past which templates that are not in use are evicted.", func() int64 { return int64(n.cfg.CacheMB) << 20 })
	m.Gauge("paddock_cache_templates", "Templates that the node has unpacked.", func() int64 { return int64(len(n.cache.Templates())) })
	m.Counter("paddock_cache_hits_total", "Times that a template was needed and unpacked already.", n.cache.Hits)
	m.Counter("paddock_cache_misses_total", "Times that a template was needed and had to come from the store.", n.cache.Misses)
	m.Counter("paddock_trajectory_dropped_records_total", "Records of trajectories that this process could not keep.", n.host.Spool.Dropped)
	m.Gauge("paddock_trajectory_spool_bytes", "Trajectories that the node holds.", n.host.Spool.Bytes)
	m.Gauge("paddock_usage_backlog_bytes", "Usage that the store has failed to take.", n.host.Meter.Backlog)

	listener, err := new(net.ListenConfig).Listen(n.ctx, "tcp", n.cfg.MetricsListen)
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

// slotStates puts each slot that runs in one state.
func (n *Node) slotStates() map[string]int {
	states := map[string]int{"warm": 0, "cold": 0, "held": 0, "leased": 0, "standby": 0, "failed": 0, "closed": 0}
	var leases []*lease.Lease
	n.mu.Lock()
	ready := n.stock.Ready()
	for _, s := range n.slots {
		origin, _ := s.idleOriginLocked()
		switch t := n.tenancyLocked(s); {
		case !s.running():
		case t != nil && t.confirmed:
			leases = append(leases, t.lease)
		case s.hold != nil || s.lease != nil:
			states["held"]++
		case !s.openLocked() || s.withheldLocked():
			states["closed"]++
		case ready[origin] > 0:
			ready[origin]--
			states["warm"]++
		default:
			states["cold"]++
		}
	}
	n.mu.Unlock()
	for _, l := range leases {
		switch b := l.Instance(); {
		case b == nil:
			states["failed"]++
		case b.Asleep():
			states["standby"]++
		default:
			states["leased"]++
		}
	}
	return states
}
