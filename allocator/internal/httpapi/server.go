// Package httpapi serves an allocator's public API: routes, tokens, metrics, and the forwarding of a lease's calls to its node.
package httpapi

import (
	"fmt"
	"log"
	"maps"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/allocator/internal/activity"
	"github.com/paddock-rl/paddock/allocator/internal/core"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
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

// call is a request that has passed its route's checks.
type call struct {
	*http.Request
	tenant string
	query  url.Values
	// body is nil if the caller sent none.
	body *requestBody
	// toPort says that the call is for a server in the sandbox.
	toPort bool
	// streams says that the body is bytes for the sandbox, and not JSON.
	streams bool
}

// New returns the API of a, for the tokens that tenants knows and those in Consul.
func New(a *core.Allocator, tenants Tenants, logger hclog.Logger) *Server {
	s := &Server{
		allocator: a, tenants: tenants, metrics: newMetrics(a), mux: http.NewServeMux(), local: newLocal(),
		proxyLog: logger.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
	}
	paths := map[string]methods{}
	for _, route := range Routes() {
		if route.Method == AnyMethod {
			s.ports = s.handler(route)
			continue
		}
		if paths[route.Path] == nil {
			paths[route.Path] = methods{}
			// The slashes in a name need no escaping.
			s.mux.Handle(strings.Replace(route.Path, "{name}", "{name...}", 1), paths[route.Path])
		}
		paths[route.Path][route.Method] = s.handler(route)
		if route.Public && route.Method == http.MethodGet {
			// Load balancers probe with HEAD.
			paths[route.Path][http.MethodHead] = paths[route.Path][route.Method]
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
	if id, ok := leaseOfPort(r); ok {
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

func (s *Server) handler(route Route) http.Handler {
	if route.Public != (route.Scope == "") {
		panic("the route " + route.Method + " " + route.Path + " must have a scope or be public")
	}
	return s.metrics.count(route, httpio.Handler(func(w http.ResponseWriter, r *http.Request) error {
		c := call{Request: r, toPort: route.Method == AnyMethod, streams: route.maxBody > 0}
		if c.body, _ = r.Body.(*requestBody); route.Public {
			return s.serve(route, w, c)
		}
		return s.serveScoped(route, w, c)
	}))
}

func (s *Server) serve(route Route, w http.ResponseWriter, c call) (err error) {
	if c.toPort {
		return route.serve(s, w, c)
	}
	if c.query, err = route.parseQuery(c.URL.RawQuery); err != nil {
		return err
	}
	if limit := max(route.maxBody, api.MaxRequestBytes); c.ContentLength > limit {
		return httpio.TooLarge(limit)
	}
	if len(c.Header.Get(idempotencyKey)) > maxKeyBytes {
		return api.Errorf(api.CodeInvalid, "the %s may have %d bytes at most", idempotencyKey, maxKeyBytes)
	}
	return route.serve(s, w, c)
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
