package core

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/paddock-rl/paddock/api"
)

// metrics has labels only for pools that have admitted a request, so no caller can add a series.
type metrics struct {
	lease, wait *prometheus.HistogramVec
	ends        *prometheus.CounterVec
}

func newMetrics() metrics {
	latency := func(name, help string) *prometheus.HistogramVec {
		return prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.001, 2, 21),
		}, []string{"pool"})
	}
	m := metrics{
		lease: latency("paddock_lease_seconds", "Time from a request for leases, or for a resume, to its grant."),
		wait:  latency("paddock_wait_seconds", "Time from joining a pool's queue to holding slots, or to giving up."),
		ends: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "paddock_lease_ends_total", Help: "Leases whose end this process recorded, by reason.",
		}, []string{"reason"}),
	}
	// A rate misses the first rise of a series that was not there before.
	for _, reason := range []api.Reason{api.ReasonReleased, api.ReasonExpired, api.ReasonNodeLost} {
		m.ends.WithLabelValues(string(reason))
	}
	return m
}

func (m metrics) ended(reason api.Reason) { m.ends.WithLabelValues(string(reason)).Inc() }

func observe(seconds *prometheus.HistogramVec, pool string, since time.Time) {
	seconds.WithLabelValues(pool).Observe(time.Since(since).Seconds())
}

// Collectors returns the allocator's own metrics.
func (a *Allocator) Collectors() []prometheus.Collector {
	dropped := prometheus.NewCounterFunc(prometheus.CounterOpts{
		Name: "paddock_trajectory_dropped_records_total", Help: "Records of trajectories that this process could not keep.",
	}, func() float64 { return float64(a.DroppedRecords()) })
	return []prometheus.Collector{a.metrics.lease, a.metrics.wait, a.metrics.ends, dropped}
}
