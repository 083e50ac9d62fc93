package httpapi

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/routes"
)

// metrics has labels for routes and pools only, so the number of series does not grow with use.
type metrics struct {
	registry *prometheus.Registry
	requests *prometheus.CounterVec
	seconds  *prometheus.HistogramVec
}

func newMetrics(p Parts) *metrics {
	registry := prometheus.NewRegistry()
	m := &metrics{
		registry: registry,
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "paddock_requests_total", Help: "Requests answered, by route and status.",
		}, []string{"route", "code"}),
		seconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "paddock_request_seconds", Help: "Time to answer a request, waiting included.",
			Buckets: prometheus.ExponentialBuckets(0.001, 4, 10),
		}, []string{"route"}),
	}
	registry.MustRegister(m.requests, m.seconds, view{p},
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{Namespace: "paddock"}))
	registry.MustRegister(p.Metrics...)
	return m
}

func (m *metrics) count(route *routes.Route, next http.Handler) http.Handler {
	label := prometheus.Labels{"route": route.String()}
	return promhttp.InstrumentHandlerCounter(m.requests.MustCurryWith(label),
		promhttp.InstrumentHandlerDuration(m.seconds.MustCurryWith(label), next))
}

func (s *Server) serveMetrics(w http.ResponseWriter, r request) error {
	visible, err := s.visiblePools(r)
	if err != nil {
		return err
	}
	hidden := func(label *dto.LabelPair) bool { return label.GetName() == "pool" && !visible(label.GetValue()) }
	promhttp.HandlerFor(prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) {
		families, err := s.metrics.registry.Gather()
		for _, family := range families {
			family.Metric = slices.DeleteFunc(family.Metric, func(m *dto.Metric) bool { return slices.ContainsFunc(m.GetLabel(), hidden) })
		}
		return slices.DeleteFunc(families, func(f *dto.MetricFamily) bool { return len(f.Metric) == 0 }), err
	}), promhttp.HandlerOpts{}).ServeHTTP(w, r.Request)
	return nil
}

// visiblePools says which pools' series a scrape shows: all to an admin, and its own to a tenant. With no
// token it shows the default tenant's, as long as there is no other tenant to hide them from.
func (s *Server) visiblePools(r request) (func(pool string) bool, error) {
	ctx, cancel := context.WithTimeout(r.Context(), time.Second)
	defer cancel()
	directory, tenant := s.parts.Tenants, api.DefaultTenant
	if _, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); token != "" {
		caller, err := s.authenticate(r.Request)
		if err != nil {
			return nil, err
		}
		if _, err := directory.Allow(ctx, caller, api.ScopeAdmin); err == nil {
			return func(string) bool { return true }, nil
		}
		tenant = caller.Tenant
	} else if !directory.Alone(ctx) {
		return func(string) bool { return false }, nil
	}
	own := map[string]bool{}
	for _, pool := range s.parts.Pools.Of(ctx, tenant) {
		own[pool.Name] = true
	}
	return func(pool string) bool { return own[pool] }, nil
}

// view reports the allocator's view of the cluster at each scrape.
type view struct{ parts Parts }

var (
	nodesDesc   = prometheus.NewDesc("paddock_nodes", "Nodes, by whether this allocator hears from them.", []string{"state"}, nil)
	slotsDesc   = prometheus.NewDesc("paddock_pool_slots", "Slots of the pool.", []string{"pool"}, nil)
	warmDesc    = prometheus.NewDesc("paddock_pool_warm", "Free slots with a sandbox ready.", []string{"pool"}, nil)
	leasedDesc  = prometheus.NewDesc("paddock_pool_leased", "Leased slots.", []string{"pool"}, nil)
	waitingDesc = prometheus.NewDesc("paddock_pool_waiting", "Requests queued at this allocator.", []string{"pool"}, nil)
	desiredDesc = prometheus.NewDesc("paddock_pool_desired", "Slots that Nomad was last asked for, of an elastic pool.", []string{"pool"}, nil)
	blockedDesc = prometheus.NewDesc("paddock_pool_blocked", "1 while an elastic pool cannot be brought to its size.", []string{"pool"}, nil)
)

func (view) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{nodesDesc, slotsDesc, warmDesc, leasedDesc, waitingDesc, desiredDesc, blockedDesc} {
		out <- desc
	}
}

func (v view) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value int, label string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), label)
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	for _, pool := range v.parts.Pools.All(ctx) {
		gauge(slotsDesc, pool.Slots, pool.Name)
		gauge(warmDesc, pool.Warm, pool.Name)
		gauge(leasedDesc, pool.Leased, pool.Name)
		gauge(waitingDesc, pool.Waiting, pool.Name)
		if s := pool.Scaling; s != nil {
			gauge(desiredDesc, s.Desired, pool.Name)
			gauge(blockedDesc, min(len(s.Blocked), 1), pool.Name)
		}
	}
	up, down := v.parts.Fleet.Count()
	gauge(nodesDesc, up, "up")
	gauge(nodesDesc, down, "down")
}
