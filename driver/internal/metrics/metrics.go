// Package metrics is a node's figures for Prometheus.
//
// They are served with no token, so no label names a tenant, a pool, a lease or a template, and none comes from a guest.
package metrics

import (
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/egress"
)

// Latency is a histogram of durations, by runtime.
type Latency struct{ seconds *prometheus.HistogramVec }

// Since observes the time that has passed since began.
func (l Latency) Since(runtime string, began time.Time) {
	l.seconds.WithLabelValues(runtime).Observe(time.Since(began).Seconds())
}

// What a sandbox is taken for.
const (
	ForLease = "lease"
	ForReset = "reset"
)

// Node is safe for concurrent use.
type Node struct {
	Exec, Reset, Snapshot Latency

	registry                                                         *prometheus.Registry
	takes, ends, failures, disturbances, connections, volume, grades *prometheus.CounterVec
}

// New returns metrics in which every series exists from the start, so that a rate sees its first rise.
func New(runtimes ...string) *Node {
	n := &Node{registry: prometheus.NewRegistry()}
	n.registry.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{Namespace: "paddock"}))
	latency := func(name, help string) Latency {
		seconds := prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.001, 2, 21),
		}, []string{"runtime"})
		n.registry.MustRegister(seconds)
		for _, runtime := range runtimes {
			seconds.WithLabelValues(runtime)
		}
		return Latency{seconds}
	}
	n.Exec = latency("paddock_exec_seconds", "Time from a command's start to its result.")
	n.Reset = latency("paddock_reset_seconds", "Time to reset a lease.")
	n.Snapshot = latency("paddock_snapshot_seconds", "Time to save a sandbox on its node, for a snapshot, fork, pause or checkpoint.")

	n.takes = counters(n, "paddock_sandboxes_taken_total", "Sandboxes asked for, by purpose and by whether one stood ready.", []string{"purpose", "warm"},
		ForLease, "true", ForLease, "false", ForReset, "true", ForReset, "false")
	n.ends = counters(n, "paddock_lease_ends_total", "Leases whose end this process recorded, by reason.", []string{"reason"},
		api.ReasonReleased, api.ReasonExpired, api.ReasonNodeLost, api.ReasonDrained)
	n.failures = counters(n, "paddock_sandbox_failures_total", "Leased sandboxes that died, by reason.", []string{"reason"},
		api.ReasonOOM, api.ReasonGuestDied, api.ReasonRuntimeCrashed)
	n.disturbances = counters(n, "paddock_disturbances_total", "Episodes that a fault of the platform disturbed, by code.", []string{"code"},
		api.DisturbedNodeOutOfMemory, api.DisturbedNodeOutOfDisk, api.DisturbedConnectionCut, api.DisturbedVolumeAhead,
		api.DisturbedProcessKilled, api.DisturbedClockJumped, api.DisturbedCPUStarved,
		egress.DisturbedSecretUnavailable, egress.DisturbedProxyUnavailable)
	n.connections = counters(n, "paddock_egress_connections_total", "Leases' connections that have ended, and refused lookups, by verdict.", []string{"verdict"},
		egress.VerdictAllowed, egress.VerdictRefused, egress.VerdictFailed, egress.VerdictCut)
	n.volume = counters(n, "paddock_egress_bytes_total", "Bytes of those connections, as the guests see them.", []string{"direction"}, "sent", "received")
	n.grades = counters(n, "paddock_grades_total", "Grades that have ended, by status.", []string{"status"},
		api.GradeOK, api.GradeVerifyTimeout, api.GradeSandboxBroken, api.GradeInvalidReward, api.GradeRewardOutOfRange,
		api.GradeTestsNotRun, api.GradeTampered, api.GradeInvalidTask, api.GradePlatformFault)
	return n
}

// counters registers a family. values has those of the labels of one series after another.
func counters[T ~string](n *Node, name, help string, labels []string, values ...T) *prometheus.CounterVec {
	family := prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	n.registry.MustRegister(family)
	var series []string
	for _, value := range values {
		series = append(series, string(value))
		if len(series) == len(labels) {
			family.WithLabelValues(series...)
			series = nil
		}
	}
	return family
}

// Took counts a sandbox that was asked for, ForLease or ForReset.
func (n *Node) Took(purpose string, warm bool) {
	n.takes.WithLabelValues(purpose, strconv.FormatBool(warm)).Inc()
}

// Ended counts a lease whose end this node has recorded in Consul.
func (n *Node) Ended(reason api.Reason) { n.ends.WithLabelValues(string(reason)).Inc() }

// Failed counts the death of a lease's sandbox.
func (n *Node) Failed(reason api.Reason) { n.failures.WithLabelValues(string(reason)).Inc() }

// Disturbed counts an episode that has a new code in its disturbed list.
func (n *Node) Disturbed(code string) { n.disturbances.WithLabelValues(code).Inc() }

// Graded counts a grade.
func (n *Node) Graded(status api.GradeStatus) { n.grades.WithLabelValues(string(status)).Inc() }

// Connected counts a connection, and the refusals that its record stands for too.
func (n *Node) Connected(r egress.Record) {
	n.connections.WithLabelValues(string(r.Verdict)).Inc()
	n.connections.WithLabelValues(string(egress.VerdictRefused)).Add(float64(r.Omitted))
	n.volume.WithLabelValues("sent").Add(float64(r.BytesSent))
	n.volume.WithLabelValues("received").Add(float64(r.BytesReceived))
}

// Gauge adds a figure that is read at each scrape.
func (n *Node) Gauge(name, help string, read func() int64) {
	n.registry.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(read()) }))
}

// Counter is Gauge for a figure that never falls.
func (n *Node) Counter(name, help string, read func() int64) {
	n.registry.MustRegister(prometheus.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help}, func() float64 { return float64(read()) }))
}

// Flag is Gauge for a figure that is 0 or 1.
func (n *Node) Flag(name, help string, read func() bool) {
	n.Gauge(name, help, func() int64 {
		if read() {
			return 1
		}
		return 0
	})
}

// Seconds is Counter for a time.
func (n *Node) Seconds(name, help string, read func() time.Duration) {
	n.registry.MustRegister(prometheus.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help}, func() float64 { return read().Seconds() }))
}

// States adds a gauge by state, whose series are all read at one moment.
func (n *Node) States(name, help string, read func() map[string]int) {
	desc := prometheus.NewDesc(name, help, []string{"state"}, nil)
	n.registry.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		for state, count := range read() {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(count), state)
		}
	}))
}

// Handler serves /metrics, and nothing else.
func (n *Node) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(n.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	return mux
}
