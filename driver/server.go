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
	"github.com/paddock-rl/paddock/driver/internal/cluster"
	"github.com/paddock-rl/paddock/driver/internal/holds"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/leasehttp"
	"github.com/paddock-rl/paddock/driver/internal/leasetable"
	"github.com/paddock-rl/paddock/driver/internal/slots"
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
	"github.com/paddock-rl/paddock/driver/internal/volumes"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/telemetry"
	"github.com/paddock-rl/paddock/internal/trajectory"
)

// leaseID is checked because a lease's id names its directory.
var leaseID = regexp.MustCompile(`^[a-z0-9]{1,64}$`)

// serveAllocators serves the protocol of package nodeapi, and enters the node in Consul.
func (n *Node) serveAllocators() error {
	if n.cfg.Listen == "" {
		return nil
	}
	ctx := n.workers.Ctx
	config, err := nodeapi.Certs(n.cfg.TLS).Server()
	if err != nil {
		return fmt.Errorf("tls: %w", err)
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", n.cfg.Listen)
	if err != nil {
		return fmt.Errorf("listen: %w", err)
	}
	// Every handler holds serving for reading, so that Close can wait for them.
	var serving sync.RWMutex
	handlers := &handlers{
		holds: n.holds, leases: n.leases, slots: n.slots, closures: n.closures, volumes: n.volumes, disk: &n.disk, storeCheck: n.storeCheck,
		images: n.images, snapshots: n.snapshots, spool: n.leaseHost.Spool, prefetches: n.prefetches, stopping: ctx.Err,
	}
	routes := telemetry.Handler(handlers.routes())
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			serving.RLock()
			defer serving.RUnlock()
			if ctx.Err() != nil {
				panic(http.ErrAbortHandler)
			}
			routes.ServeHTTP(w, r)
		}),
		BaseContext:       func(net.Listener) context.Context { return ctx },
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
		for _, l := range n.leases.Live() {
			l.Detach()
		}
		serving.Lock()
		defer serving.Unlock()
		return err
	})
	n.workers.Go(func() { n.presence.Run(ctx, cmp.Or(n.cfg.Advertise, listener.Addr().String())) })
	return nil
}

// handlers turns the calls of allocators into calls of the node's parts. It has no state of its own.
type handlers struct {
	holds      *holds.Table
	leases     *leasetable.Table
	slots      *slots.Table
	closures   *slots.Closures
	volumes    volumes.Store
	disk       *diskGauge
	storeCheck *cluster.StoreCheck
	images     *image.Cache
	snapshots  *snapshots.Cache
	spool      *trajectory.Spool
	prefetches chan<- string
	// stopping returns an error once the node has begun to close.
	stopping func() error
}

func (h *handlers) routes() http.Handler {
	mux := http.NewServeMux()
	handle := func(pattern string, serve httpio.Handler) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			serve.ServeHTTP(w, telemetry.Follow(r, telemetry.Route(r), ""))
		})
	}
	handle("GET /node/v1/health", func(http.ResponseWriter, *http.Request) error { return nil })
	handle("GET /node/v1/watch", h.serveWatch)
	handle("POST /node/v1/holds", withJSON(http.StatusOK, h.serveHold))
	handle("POST /node/v1/holds/{grant}/ready", withJSON(http.StatusOK, func(r *http.Request, _ httpio.NoBody) (any, error) {
		return h.holds.Await(r.Context(), r.PathValue("grant"))
	}))
	handle("POST /node/v1/holds/{grant}/confirm", withJSON(http.StatusOK, func(r *http.Request, _ httpio.NoBody) (any, error) {
		return h.holds.Confirm(r.PathValue("grant"))
	}))
	handle("DELETE /node/v1/holds/{grant}", withJSON(http.StatusNoContent, func(r *http.Request, _ httpio.NoBody) (any, error) {
		h.holds.Drop(r.PathValue("grant"))
		return nil, nil
	}))
	handle("POST /node/v1/leases/read", withJSON(http.StatusOK, h.serveRead))
	handle("POST /node/v1/prefetch", withJSON(http.StatusAccepted, h.servePrefetch))
	handle("GET /node/v1/blobs", withJSON(http.StatusOK, func(*http.Request, httpio.NoBody) (any, error) {
		return nodeapi.Blobs{InUse: append(h.images.InUse(), h.snapshots.InUse()...)}, nil
	}))
	handle("POST /node/v1/closures", withJSON(http.StatusOK, func(_ *http.Request, req nodeapi.Closure) (any, error) {
		return h.closures.Set(req)
	}))
	handle("POST /node/v1/trajectories/read", withJSON(http.StatusOK, func(_ *http.Request, route nodeapi.Route) (any, error) {
		placements, err := h.spool.Unsent(route.Tenant, route.ID)
		return nodeapi.Unsent{Placements: placements}, err
	}))
	handle("POST /node/v1/fork", withJSON(http.StatusOK, h.serveFork))
	handle("POST /node/v1/volumes/remove", withJSON(http.StatusNoContent, func(_ *http.Request, req nodeapi.RemoveVolumeRequest) (any, error) {
		return nil, h.volumes.Remove(req.Dir)
	}))
	handle("/", func(_ http.ResponseWriter, r *http.Request) error {
		return api.Errorf(api.CodeNotFound, "the lease's node does not serve %s %s; it may need an upgrade", r.Method, r.URL.Path)
	})
	return leasehttp.Handler(mux, h.leaseOf)
}

// withJSON makes a handler of a function from a request's body to its reply.
func withJSON[Body any](status int, serve func(*http.Request, Body) (any, error)) httpio.Handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		return httpio.JSON(w, r, status, func(body Body) (any, error) { return serve(r, body) })
	}
}

func (h *handlers) leaseOf(w http.ResponseWriter, r *http.Request) (*lease.Lease, error) {
	epoch, _ := strconv.ParseUint(r.Header.Get(nodeapi.EpochHeader), 10, 64) // no lease has epoch 0
	if l := h.leases.Find(nodeapi.Route{ID: r.PathValue("id"), Tenant: r.Header.Get(nodeapi.TenantHeader), Epoch: epoch}); l != nil {
		return l, nil
	}
	w.Header().Set(nodeapi.UnknownHeader, "1")
	return nil, api.Errorf(api.CodeNotFound, "this node has no such lease")
}

func (h *handlers) serveWatch(w http.ResponseWriter, r *http.Request) error {
	w.Header().Set("Content-Type", "application/x-ndjson")
	encoder, control := json.NewEncoder(w), http.NewResponseController(w)
	h.leases.Watch().Run(r.Context(), h.slots.Status, func(event nodeapi.Event) error {
		// An allocator that stops reading must not make its backlog grow for ever.
		return errors.Join(control.SetWriteDeadline(time.Now().Add(time.Minute)), encoder.Encode(event), control.Flush())
	})
	return nil
}

func (h *handlers) serveHold(_ *http.Request, req nodeapi.HoldRequest) (any, error) {
	if len(req.Leases) == 0 {
		return nil, api.Errorf(api.CodeInvalid, "leases must not be empty")
	}
	for _, route := range req.Leases {
		if !leaseID.MatchString(route.ID) {
			return nil, api.Errorf(api.CodeInvalid, "leases: %q is no lease id", route.ID)
		}
	}
	mounts, err := h.volumes.Mounts(req.Volumes)
	if err != nil {
		return nil, err
	}
	switch _, foreign := h.storeCheck.Err(); {
	case h.disk.low(): // else its free slots would draw every retry of the episodes that fail here
		return nil, api.Errorf(api.CodeUnavailable, "the node has under %d MiB of disk left", lowDiskBytes>>20)
	case h.stopping() != nil:
		return nil, errStopping
	case foreign != nil:
		return nil, api.Errorf(api.CodeUnavailable, "the node's store: %v", foreign)
	}
	return h.holds.Take(req, mounts)
}

func (h *handlers) serveRead(_ *http.Request, req nodeapi.ReadRequest) (any, error) {
	var reply nodeapi.Leases
	for _, route := range req.Leases {
		if l := h.leases.Find(route); l != nil {
			reply.Leases = append(reply.Leases, l.View())
		}
	}
	return reply, nil
}

func (h *handlers) servePrefetch(_ *http.Request, req nodeapi.PrefetchRequest) (any, error) {
	for _, digest := range req.Templates {
		if err := store.CheckDigest(digest); err != nil {
			return nil, api.Errorf(api.CodeInvalid, "templates: %v", err)
		}
	}
	for _, digest := range req.Templates {
		select {
		case h.prefetches <- digest:
		default:
		}
	}
	return nil, nil
}

func (h *handlers) serveFork(r *http.Request, req nodeapi.ForkRequest) (any, error) {
	l := h.leases.Find(req.Lease)
	if l == nil {
		return nil, api.Errorf(api.CodeUnavailable, "the lease has just left its node; repeat the call")
	}
	return l.Snapshots.Fork(r.Context(), req)
}
