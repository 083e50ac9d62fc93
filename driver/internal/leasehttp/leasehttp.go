// Package leasehttp serves the routes of one lease that allocators forward to its node. Each file has the
// handlers of one subject, and a table that ties them to their routes.
package leasehttp

import (
	"errors"
	"net/http"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/routes"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

// request is a call on a lease that this node has.
type request struct {
	*http.Request
	route *routes.Route
	lease *lease.Lease
}

func (r request) idempotencyKey() string { return r.Header.Get("Idempotency-Key") }

// A handler writes a reply, or returns an error without having written anything.
type handler func(http.ResponseWriter, request) error

// withJSON makes a handler of a function from a request's body to its reply.
func withJSON[Body any](serve func(request, Body) (any, error)) handler {
	return func(w http.ResponseWriter, r request) error {
		return httpio.JSON(w, r.Request, r.route.Status, func(body Body) (any, error) { return serve(r, body) })
	}
}

type handlers map[*routes.Route]handler

// allHandlers has exactly the routes that are Forwarded.
var allHandlers = []handlers{leaseHandlers, fileHandlers, processHandlers, networkHandlers}

// Handler adds the routes to mux, and returns it with the route of ports in front.
// find returns the lease that a request's {id} names.
func Handler(mux *http.ServeMux, find func(http.ResponseWriter, *http.Request) (*lease.Lease, error)) http.Handler {
	var ports http.Handler
	for _, table := range allHandlers {
		for route, serve := range table {
			h := onLease(route, find, recorded(route, serve))
			if route == routes.CallPort {
				ports = h
			} else {
				mux.Handle(route.String(), h)
			}
		}
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if id, _, _, ok := routes.SplitPort(r.URL.EscapedPath()); ok {
			r.SetPathValue("id", id)
			ports.ServeHTTP(w, r)
			return
		}
		mux.ServeHTTP(w, r)
	})
}

func onLease(route *routes.Route, find func(http.ResponseWriter, *http.Request) (*lease.Lease, error), serve handler) httpio.Handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		r = telemetry.Follow(r, telemetry.Route(r), r.Header.Get(nodeapi.TenantHeader))
		l, err := find(w, r)
		if err != nil {
			return err
		}
		err = serve(w, request{Request: r, route: route, lease: l})
		// The header has the allocator repeat the call where the lease goes on. A call that the move
		// interrupted may have had its effect, so it is repeated only if that is safe.
		if err != nil && l.View().Moving() && (!errors.Is(err, lease.ErrInterrupted) || route.Idempotent()) {
			w.Header().Set(nodeapi.UnknownHeader, "1")
		}
		if err != nil && r.Header.Get("Expect") != "" {
			refuseUpload(w, r, err)
			return nil
		}
		return err
	}
}

var leaseHandlers = handlers{
	routes.GetLease: withJSON(func(r request, _ httpio.NoBody) (any, error) {
		return r.lease.View(), nil
	}),
	routes.ReleaseLease: withJSON(func(r request, _ httpio.NoBody) (any, error) {
		return nil, r.lease.Release(r.Context())
	}),
	routes.RenewLease: withJSON(func(r request, body api.RenewRequest) (any, error) {
		return r.lease.Renew(r.Context(), body)
	}),
	routes.ResetLease: withJSON(func(r request, body api.ResetRequest) (any, error) {
		return r.lease.Reset(r.Context(), body, r.idempotencyKey())
	}),
	routes.CreateSnapshot: withJSON(func(r request, body api.SnapshotRequest) (any, error) {
		return r.lease.Snapshots.Take(r.Context(), body, r.idempotencyKey())
	}),
	routes.GradeLease: withJSON(func(r request, body api.GradeRequest) (any, error) {
		return r.lease.Grades.Grade(r.Context(), body, r.idempotencyKey())
	}),
	routes.PauseLease: withJSON(func(r request, body api.PauseRequest) (any, error) {
		return r.lease.Pause(r.Context(), body)
	}),
	routes.GetUsage: withJSON(func(r request, _ httpio.NoBody) (any, error) {
		return r.lease.Usage(r.Context())
	}),
	routes.GetAccount: withJSON(func(r request, _ httpio.NoBody) (any, error) {
		user := r.URL.Query().Get("user")
		if err := api.CheckUser(user); err != nil {
			return nil, err
		}
		return r.lease.Account(r.Context(), user)
	}),
}
