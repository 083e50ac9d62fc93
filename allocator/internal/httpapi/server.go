// Package httpapi serves an allocator's public API: routes, tokens, metrics, and the forwarding of a lease's calls to its node.
package httpapi

import (
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/allocator/internal/activity"
	"github.com/paddock-rl/paddock/allocator/internal/core"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/routes"
)

const (
	idempotencyKey = "Idempotency-Key"
	maxKeyBytes    = 255
)

// Server is the API as an http.Handler.
type Server struct {
	allocator *core.Allocator
	tenants   Tenants
	metrics   *metrics
	mux       *http.ServeMux
	ports     http.Handler
	proxyLog  *log.Logger
	local     *local
	activity  activity.Window
}

// request is a call that has passed its route's checks.
type request struct {
	*http.Request
	route  *routes.Route
	tenant string
	query  url.Values
	// body is nil if the caller sent none.
	body *requestBody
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

		// The allocator has a part in these forwarded routes.
		routes.GetLease:       s.getLease,
		routes.ReleaseLease:   s.releaseLease,
		routes.RenewLease:     s.renew,
		routes.ResetLease:     s.reset,
		routes.Exec:           s.exec,
		routes.CreateSnapshot: s.withinStorageQuota(s.forward),
		routes.PauseLease:     s.withinStorageQuota(s.pause),
	}
	for _, subject := range []func(*core.Allocator) handlers{leaseHandlers, storageHandlers, templateHandlers, tenantHandlers} {
		maps.Copy(all, subject(s.allocator))
	}
	for _, route := range routes.All {
		if route.Forwarded && all[route] == nil {
			all[route] = s.forward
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

// New returns the API of a, for the tokens that tenants knows and those in Consul.
func New(a *core.Allocator, tenants Tenants, logger hclog.Logger) *Server {
	s := &Server{
		allocator: a, tenants: tenants, metrics: newMetrics(a), mux: http.NewServeMux(), local: newLocal(),
		proxyLog: logger.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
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
		s.serveWithBody(w, r)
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
		body, _ := r.Body.(*requestBody)
		return serve(w, request{Request: r, route: route, body: body})
	}))
}

// checked refuses a request whose query, size or key its route does not allow.
func checked(serve handler) handler {
	return func(w http.ResponseWriter, r request) (err error) {
		if r.query, err = parseQuery(r.route, r.URL.RawQuery); err != nil {
			return err
		}
		if limit := maxBody(r.route); r.ContentLength > limit {
			return httpio.TooLarge(limit)
		}
		if len(r.Header.Get(idempotencyKey)) > maxKeyBytes {
			return api.Errorf(api.CodeInvalid, "the %s may have %d bytes at most", idempotencyKey, maxKeyBytes)
		}
		return serve(w, r)
	}
}

func maxBody(route *routes.Route) int64 {
	switch {
	case route == routes.PutLayer:
		return api.MaxLayerBytes
	case route.Body == routes.Bytes:
		return api.MaxFileBytes
	default:
		return api.MaxRequestBytes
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
