package driver

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/leasehttp"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

// leaseID is checked because a lease's id names its directory.
var leaseID = regexp.MustCompile(`^[a-z0-9]{1,64}$`)

// join serves the protocol of package node, and enters the node in Consul.
func (n *Node) join() error {
	if n.cfg.Listen == "" {
		return nil
	}
	config, err := nodeapi.Certs(n.cfg.TLS).Server()
	if err != nil {
		return fmt.Errorf("tls: %w", err)
	}
	listener, err := new(net.ListenConfig).Listen(n.ctx, "tcp", n.cfg.Listen)
	if err != nil {
		return fmt.Errorf("listen: %w", err)
	}
	// Every handler holds serving for reading, so that Close can wait for them.
	var serving sync.RWMutex
	routes := telemetry.Handler(n.routes())
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			serving.RLock()
			defer serving.RUnlock()
			if n.ctx.Err() != nil {
				panic(http.ErrAbortHandler)
			}
			routes.ServeHTTP(w, r)
		}),
		BaseContext:       func(net.Listener) context.Context { return n.ctx },
		ReadHeaderTimeout: time.Minute,
		ErrorLog:          n.log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
	}
	n.workers.Go(func() {
		if err := server.Serve(nodeapi.NewListener(listener, config)); !errors.Is(err, http.ErrServerClosed) {
			n.log.Error("the node no longer serves allocators", "error", err)
		}
	})
	n.closers = append(n.closers, func() error {
		err := server.Close()
		// A handler that waits on a sandbox, or has left the server for a tunnel, ends with its lease.
		for _, l := range n.liveLeases() {
			l.Detach()
		}
		serving.Lock()
		defer serving.Unlock()
		return err
	})
	n.workers.Go(func() { n.attend(cmp.Or(n.cfg.Advertise, listener.Addr().String())) })
	return nil
}

func (n *Node) routes() http.Handler {
	mux := http.NewServeMux()
	handle := func(pattern string, h httpio.Handler) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			h.ServeHTTP(w, telemetry.Follow(r, telemetry.Route(r), ""))
		})
	}
	handle("GET /node/v1/health", func(http.ResponseWriter, *http.Request) error { return nil })
	handle("GET /node/v1/watch", n.serveWatch)
	handle("POST /node/v1/holds", n.serveHold)
	handle("POST /node/v1/holds/{grant}/ready", func(w http.ResponseWriter, r *http.Request) error {
		return leasehttp.OK(w)(n.awaitHold(r.Context(), r.PathValue("grant")))
	})
	handle("POST /node/v1/holds/{grant}/confirm", func(w http.ResponseWriter, r *http.Request) error {
		return leasehttp.OK(w)(n.confirm(r.PathValue("grant")))
	})
	handle("DELETE /node/v1/holds/{grant}", func(w http.ResponseWriter, r *http.Request) error {
		n.dropHold(r.PathValue("grant"))
		w.WriteHeader(http.StatusNoContent)
		return nil
	})
	handle("POST /node/v1/leases/read", n.serveRead)
	handle("POST /node/v1/prefetch", n.servePrefetch)
	handle("GET /node/v1/blobs", func(w http.ResponseWriter, _ *http.Request) error {
		return leasehttp.OK(w)(nodeapi.Blobs{InUse: append(n.cache.InUse(), n.shelf.InUse()...)}, nil)
	})
	handle("POST /node/v1/closures", n.serveClosure)
	handle("POST /node/v1/trajectories/read", n.serveUnsent)
	handle("POST /node/v1/fork", n.serveFork)
	handle("POST /node/v1/volumes/remove", n.serveRemoveVolume)
	handle("/", func(_ http.ResponseWriter, r *http.Request) error {
		return api.Errorf(api.CodeNotFound, "the lease's node does not serve %s %s; it may need an upgrade", r.Method, r.URL.Path)
	})
	return leasehttp.Handler(mux, n.leaseOf)
}

func (n *Node) leaseOf(w http.ResponseWriter, r *http.Request) (*lease.Lease, error) {
	epoch, _ := strconv.ParseUint(r.Header.Get(nodeapi.EpochHeader), 10, 64) // no lease has epoch 0
	if l := n.find(nodeapi.Route{ID: r.PathValue("id"), Tenant: r.Header.Get(nodeapi.TenantHeader), Epoch: epoch}); l != nil {
		return l, nil
	}
	w.Header().Set(nodeapi.UnknownHeader, "1")
	return nil, api.Errorf(api.CodeNotFound, "this node has no such lease")
}

func (n *Node) serveWatch(w http.ResponseWriter, r *http.Request) error {
	w.Header().Set("Content-Type", "application/x-ndjson")
	encoder, control := json.NewEncoder(w), http.NewResponseController(w)
	n.watch(r.Context(), func(event nodeapi.Event) error {
		// An allocator that stops reading must not make its backlog grow for ever.
		return errors.Join(control.SetWriteDeadline(time.Now().Add(time.Minute)), encoder.Encode(event), control.Flush())
	})
	return nil
}

func (n *Node) serveHold(w http.ResponseWriter, r *http.Request) error {
	var req nodeapi.HoldRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	if len(req.Leases) == 0 {
		return api.Errorf(api.CodeInvalid, "leases must not be empty")
	}
	for _, route := range req.Leases {
		if !leaseID.MatchString(route.ID) {
			return api.Errorf(api.CodeInvalid, "leases: %q is no lease id", route.ID)
		}
	}
	return leasehttp.OK(w)(n.takeHold(req))
}

func (n *Node) serveRead(w http.ResponseWriter, r *http.Request) error {
	var req nodeapi.ReadRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	var reply nodeapi.Leases
	for _, route := range req.Leases {
		if l := n.find(route); l != nil {
			reply.Leases = append(reply.Leases, l.View())
		}
	}
	httpio.Reply(w, http.StatusOK, reply)
	return nil
}

func (n *Node) servePrefetch(w http.ResponseWriter, r *http.Request) error {
	var req nodeapi.PrefetchRequest
	err := httpio.Decode(w, r, &req)
	if err == nil {
		err = n.prefetch(req.Templates)
	}
	if err == nil {
		w.WriteHeader(http.StatusAccepted)
	}
	return err
}

func (n *Node) serveFork(w http.ResponseWriter, r *http.Request) error {
	var req nodeapi.ForkRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	l := n.find(req.Lease)
	if l == nil {
		return api.Errorf(api.CodeUnavailable, "the lease has just left its node; repeat the call")
	}
	return leasehttp.OK(w)(l.Snapshots.Fork(r.Context(), req))
}

func (n *Node) serveRemoveVolume(w http.ResponseWriter, r *http.Request) error {
	var req nodeapi.RemoveVolumeRequest
	err := httpio.Decode(w, r, &req)
	if err == nil {
		err = n.removeVolume(req.Dir)
	}
	if err == nil {
		w.WriteHeader(http.StatusNoContent)
	}
	return err
}
