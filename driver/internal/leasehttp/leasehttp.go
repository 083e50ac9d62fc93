// Package leasehttp serves the routes of one lease, which allocators forward to its node.
package leasehttp

import (
	"errors"
	"net/http"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

type handler func(http.ResponseWriter, *http.Request, *lease.Lease) error

var routes = []struct {
	method, path string
	serve        handler
}{
	{"GET", "", show},
	{"DELETE", "", release},
	{"POST", "/renew", renew},
	{"POST", "/reset", reset},
	{"POST", "/snapshots", takeSnapshot},
	{"POST", "/pause", pause},
	{"POST", "/exec", exec},
	{"GET", "/execs/{exec}", execResult},
	{"DELETE", "/sessions/{session}", recorded(api.KindCall, endSession)},
	{"PUT", "/egress", setEgress},
	{"DELETE", "/egress", resetEgress},
	{"GET", "/connections", connections},
	{"POST", "/tunnels/{port}", noted(tunnel)},
	{"GET", "/diff", readDiff},
	{"PUT", "/files", recorded(api.KindWrite, writeFile)},
	{"GET", "/files", recorded(api.KindRead, readFile)},
	{"DELETE", "/files", recorded(api.KindCall, removeFile)},
	{"PUT", "/archive", recorded(api.KindWrite, writeArchive)},
	{"GET", "/archive", readArchive},
	{"GET", "/stat", describing((*guest.Client).Stat)},
	{"GET", "/directory", listDirectory},
	{"PUT", "/directory", recorded(api.KindCall, describing((*guest.Client).MakeDir))},
	{"POST", "/move", recorded(api.KindCall, move)},
	{"PUT", "/attributes", recorded(api.KindCall, setAttributes)},
	{"POST", "/watches", startWatch},
	{"GET", "/watches/{watch}/events", watchEvents},
	{"DELETE", "/watches/{watch}", endWatch},
	{"GET", "/account", account},
	{"GET", "/usage", usage},
	{"POST", "/processes", startProcess},
	{"GET", "/processes", listProcesses},
	{"DELETE", "/processes", recorded(api.KindCall, killAll)},
	{"GET", "/processes/{process}", showProcess},
	{"DELETE", "/processes/{process}", recorded(api.KindCall, removeProcess)},
	{"GET", "/processes/{process}/output", output},
	{"POST", "/processes/{process}/stdin", recorded(api.KindCall, input)},
	{"POST", "/processes/{process}/signal", recorded(api.KindCall, signal)},
	{"POST", "/processes/{process}/resize", recorded(api.KindCall, resize)},
}

// Handler adds the routes to mux, and returns it with the route of ports in front.
// find returns the lease that a request's {id} names.
func Handler(mux *http.ServeMux, find func(http.ResponseWriter, *http.Request) (*lease.Lease, error)) http.Handler {
	onLease := func(serve handler) httpio.Handler {
		return func(w http.ResponseWriter, r *http.Request) error {
			r = telemetry.Follow(r, telemetry.Route(r), r.Header.Get(nodeapi.TenantHeader))
			l, err := find(w, r)
			if err != nil {
				return err
			}
			if err = serve(w, r, l); err != nil && l.View().Moving() && (!errors.Is(err, lease.ErrInterrupted) || idempotent(r)) {
				w.Header().Set(nodeapi.UnknownHeader, "1") // the allocator repeats the call where the lease goes on
			}
			if err != nil && r.Header.Get("Expect") != "" {
				refuseUpload(w, r, err)
				return nil
			}
			return err
		}
	}
	for _, route := range routes {
		mux.Handle(route.method+" /v1/leases/{id}"+route.path, onLease(route.serve))
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if id, _, _, ok := portRoute(r.URL.EscapedPath()); ok {
			r.SetPathValue("id", id)
			onLease(noted(proxyPort)).ServeHTTP(w, r)
			return
		}
		mux.ServeHTTP(w, r)
	})
}

// idempotent says whether a call can be made twice. Only the server behind a port knows that of its own.
func idempotent(r *http.Request) bool {
	_, _, _, toPort := portRoute(r.URL.EscapedPath())
	return !toPort && r.Method != http.MethodPost
}

// OK returns a function that replies with the result of a call, or passes its error on.
func OK(w http.ResponseWriter) func(any, error) error { return reply(w, http.StatusOK) }

func reply(w http.ResponseWriter, status int) func(any, error) error {
	return func(body any, err error) error {
		if err == nil {
			httpio.Reply(w, status, body)
		}
		return err
	}
}

func noContent(w http.ResponseWriter, err error) error {
	return reply(w, http.StatusNoContent)(nil, err)
}

func key(r *http.Request) string { return r.Header.Get("Idempotency-Key") }

func show(w http.ResponseWriter, _ *http.Request, l *lease.Lease) error { return OK(w)(l.View(), nil) }

func release(w http.ResponseWriter, _ *http.Request, l *lease.Lease) error {
	return noContent(w, l.Release())
}

func renew(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	var req api.RenewRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	return OK(w)(l.Renew(req))
}

func reset(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	var req api.ResetRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	return OK(w)(l.Reset(r.Context(), req, key(r)))
}

func takeSnapshot(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	var req api.SnapshotRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	return reply(w, http.StatusCreated)(l.Snapshot(r.Context(), req, key(r)))
}

func pause(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	var req api.PauseRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	return OK(w)(l.Pause(r.Context(), req))
}

func exec(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	var req api.ExecRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	return OK(w)(l.Exec(r.Context(), req, key(r)))
}

func execResult(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	return OK(w)(l.Result(r.Context(), r.PathValue("exec")))
}

func endSession(w http.ResponseWriter, r *http.Request, l *lease.Lease) error {
	return noContent(w, l.EndSession(r.PathValue("session")))
}
