// Package httpapi serves an allocator's public API: it checks each call's token and route, and hands it to the part that answers it.
package httpapi

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/paddock-rl/paddock/allocator/internal/activity"
	"github.com/paddock-rl/paddock/allocator/internal/admin"
	"github.com/paddock-rl/paddock/allocator/internal/archive"
	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/forward"
	"github.com/paddock-rl/paddock/allocator/internal/grants"
	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/pools"
	"github.com/paddock-rl/paddock/allocator/internal/resume"
	"github.com/paddock-rl/paddock/allocator/internal/snapshots"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/allocator/internal/volumes"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/routes"
)

const (
	idempotencyKey = "Idempotency-Key"
	maxKeyBytes    = 255
)

// Parts is the parts of an allocator that answer the API's routes.
type Parts struct {
	Tenants      *tenants.Directory
	Admin        *admin.Tenants
	Fleet        *fleet.Fleet
	Pools        *pools.Directory
	Grants       *grants.Granter
	Leases       *leases.Locator
	Resumer      *resume.Resumer
	Forwarder    *forward.Forwarder
	Snapshots    *snapshots.Snapshots
	Volumes      *volumes.Volumes
	Catalog      *templates.Catalog
	Builder      *templates.Builder
	Prefetcher   *templates.Prefetcher
	Collector    *templates.Collector
	Trajectories *archive.Trajectories
	Usage        *archive.Usage
	// Metrics has the parts' own.
	Metrics []prometheus.Collector
}

// Server is the API as an http.Handler.
type Server struct {
	parts    Parts
	tenants  Tenants
	metrics  *metrics
	mux      *http.ServeMux
	ports    http.Handler
	local    *local
	activity activity.Window
}

// request is a call that has passed its route's checks.
type request struct {
	*http.Request
	route  *routes.Route
	tenant string
	query  url.Values
}

// A handler writes a reply, or returns an error without having written anything.
type handler func(http.ResponseWriter, request) error

// withJSON makes a handler of a function from a request's body to its reply.
func withJSON[Body any](serve func(request, Body) (any, error)) handler {
	return func(w http.ResponseWriter, r request) error {
		return httpio.JSON(w, r.Request, r.route.Status, func(body Body) (any, error) { return serve(r, body) })
	}
}

type handlers map[*routes.Route]handler

// handlers returns a handler for every route. A forwarded route needs none of its own.
func (s *Server) handlers() handlers {
	all := handlers{
		routes.Health:   text("text/plain", "ok\n"), // It ignores Consul, without which leases still take calls.
		routes.OpenAPI:  text("application/yaml", api.OpenAPI),
		routes.Metrics:  s.serveMetrics,
		routes.SumUsage: withJSON(s.sumUsage),
		routes.GetActivity: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return s.activity.Of(time.Now(), r.tenant), nil
		}),
	}
	for _, subject := range []func(Parts) handlers{leaseHandlers, storageHandlers, templateHandlers, tenantHandlers} {
		maps.Copy(all, subject(s.parts))
	}
	for _, route := range routes.All {
		if route.Forwarded {
			all[route] = func(w http.ResponseWriter, r request) error {
				return s.parts.Forwarder.Serve(w, r.Request, route, r.tenant)
			}
		}
	}
	return all
}

func text(contentType, body string) handler {
	return func(w http.ResponseWriter, _ request) error {
		w.Header().Set("Content-Type", contentType)
		_, _ = io.WriteString(w, body)
		return nil
	}
}

// New returns the API of p, for the tokens that fixed knows and those in Consul.
func New(p Parts, fixed Tenants) *Server {
	s := &Server{
		parts: p, tenants: fixed, metrics: newMetrics(p), mux: http.NewServeMux(), local: newLocal(),
	}
	paths := map[string]methods{}
	for route, serve := range s.handlers() {
		h := s.mount(route, serve)
		if route == routes.CallPort {
			s.ports = h
			continue
		}
		if paths[route.Path] == nil {
			paths[route.Path] = methods{}
			// The slashes in a name need no escaping.
			s.mux.Handle(strings.Replace(route.Path, "{name}", "{name...}", 1), paths[route.Path])
		}
		paths[route.Path][route.Method] = h
		if route.Scope == "" && route.Method == http.MethodGet {
			// Load balancers probe with HEAD.
			paths[route.Path][http.MethodHead] = h
		}
	}
	s.mux.HandleFunc("/", noRoute)
	return s
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.ContentLength == 0 {
		s.dispatch(w, r)
	} else {
		forward.ServeWithBody(w, r, s.dispatch, func(r *http.Request) bool {
			_, err := s.authenticate(r)
			return err == nil
		})
	}
}

func (s *Server) dispatch(w http.ResponseWriter, r *http.Request) {
	if id, _, _, ok := routes.SplitPort(r.URL.EscapedPath()); ok {
		r.SetPathValue("id", id)
		s.ports.ServeHTTP(w, r)
		return
	}
	// The mux would answer these with a redirect in HTML.
	if p := r.URL.EscapedPath(); !strings.HasPrefix(p, "/") || p != path.Clean(p) {
		noRoute(w, r)
		return
	}
	s.mux.ServeHTTP(w, r)
}

// mount puts in front of a handler what every call passes, in this order: the metrics, the token, the
// tenant's activity, and the route's checks.
func (s *Server) mount(route *routes.Route, serve handler) http.Handler {
	if route != routes.CallPort {
		serve = checked(serve)
	}
	if operation, ok := operations[route]; ok {
		serve = counted(&s.activity, operation, serve)
	}
	if route.Scope != "" {
		serve = s.authorized(serve)
	}
	return s.metrics.count(route, httpio.Handler(func(w http.ResponseWriter, r *http.Request) error {
		return serve(w, request{Request: r, route: route})
	}))
}

// checked refuses a request whose query, size or key its route does not allow.
func checked(serve handler) handler {
	return func(w http.ResponseWriter, r request) (err error) {
		if r.query, err = parseQuery(r.route, r.URL.RawQuery); err != nil {
			return err
		}
		if limit := httpio.MaxBody(r.route); r.ContentLength > limit {
			return httpio.TooLarge(limit)
		}
		if len(r.Header.Get(idempotencyKey)) > maxKeyBytes {
			return api.Errorf(api.CodeInvalid, "the %s may have %d bytes at most", idempotencyKey, maxKeyBytes)
		}
		return serve(w, r)
	}
}

func noRoute(w http.ResponseWriter, r *http.Request) {
	httpio.Fail(w, api.Errorf(api.CodeNotFound, "there is no route %.200q; /v1/openapi.yaml lists them", r.URL.Path))
}

// methods is the handlers of one path.
type methods map[string]http.Handler

func (m methods) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if handler := m[r.Method]; handler != nil {
		handler.ServeHTTP(w, r)
		return
	}
	allowed := strings.Join(slices.Sorted(maps.Keys(m)), ", ")
	w.Header().Set("Allow", allowed)
	httpio.Reply(w, http.StatusMethodNotAllowed, api.ErrorBody{Error: &api.Error{
		Code: api.CodeInvalid, Message: fmt.Sprintf("this route takes %s, not %.20s", allowed, r.Method),
	}})
}
