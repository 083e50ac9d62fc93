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
	handle("POST /node/v1/holds", h.serveHold)
	handle("POST /node/v1/holds/{grant}/ready", func(w http.ResponseWriter, r *http.Request) error {
		return leasehttp.OK(w)(h.holds.Await(r.Context(), r.PathValue("grant")))
	})
	handle("POST /node/v1/holds/{grant}/confirm", func(w http.ResponseWriter, r *http.Request) error {
		return leasehttp.OK(w)(h.holds.Confirm(r.PathValue("grant")))
	})
	handle("DELETE /node/v1/holds/{grant}", func(w http.ResponseWriter, r *http.Request) error {
		h.holds.Drop(r.PathValue("grant"))
		w.WriteHeader(http.StatusNoContent)
		return nil
	})
	handle("POST /node/v1/leases/read", h.serveRead)
	handle("POST /node/v1/prefetch", h.servePrefetch)
	handle("GET /node/v1/blobs", func(w http.ResponseWriter, _ *http.Request) error {
		return leasehttp.OK(w)(nodeapi.Blobs{InUse: append(h.images.InUse(), h.snapshots.InUse()...)}, nil)
	})
	handle("POST /node/v1/closures", h.serveClosure)
	handle("POST /node/v1/trajectories/read", h.serveUnsent)
	handle("POST /node/v1/fork", h.serveFork)
	handle("POST /node/v1/volumes/remove", h.serveRemoveVolume)
	handle("/", func(_ http.ResponseWriter, r *http.Request) error {
		return api.Errorf(api.CodeNotFound, "the lease's node does not serve %s %s; it may need an upgrade", r.Method, r.URL.Path)
	})
	return leasehttp.Handler(mux, h.leaseOf)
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

func (h *handlers) serveHold(w http.ResponseWriter, r *http.Request) error {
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
	mounts, err := h.volumes.Mounts(req.Volumes)
	if err != nil {
		return err
	}
	switch _, foreign := h.storeCheck.Err(); {
	case h.disk.low(): // else its free slots would draw every retry of the episodes that fail here
		return api.Errorf(api.CodeUnavailable, "the node has under %d MiB of disk left", lowDiskBytes>>20)
	case h.stopping() != nil:
		return errStopping
	case foreign != nil:
		return api.Errorf(api.CodeUnavailable, "the node's store: %v", foreign)
	}
	return leasehttp.OK(w)(h.holds.Take(req, mounts))
}

func (h *handlers) serveRead(w http.ResponseWriter, r *http.Request) error {
	var req nodeapi.ReadRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	var reply nodeapi.Leases
	for _, route := range req.Leases {
		if l := h.leases.Find(route); l != nil {
			reply.Leases = append(reply.Leases, l.View())
		}
	}
	httpio.Reply(w, http.StatusOK, reply)
	return nil
}

func (h *handlers) servePrefetch(w http.ResponseWriter, r *http.Request) error {
	var req nodeapi.PrefetchRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	for _, digest := range req.Templates {
		if err := store.CheckDigest(digest); err != nil {
			return api.Errorf(api.CodeInvalid, "templates: %v", err)
		}
	}
	for _, digest := range req.Templates {
		select {
		case h.prefetches <- digest:
		default:
		}
	}
	w.WriteHeader(http.StatusAccepted)
	return nil
}

func (h *handlers) serveFork(w http.ResponseWriter, r *http.Request) error {
	var req nodeapi.ForkRequest
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	l := h.leases.Find(req.Lease)
	if l == nil {
		return api.Errorf(api.CodeUnavailable, "the lease has just left its node; repeat the call")
	}
	return leasehttp.OK(w)(l.Snapshots.Fork(r.Context(), req))
}

func (h *handlers) serveRemoveVolume(w http.ResponseWriter, r *http.Request) error {
	var req nodeapi.RemoveVolumeRequest
	err := httpio.Decode(w, r, &req)
	if err == nil {
		err = h.volumes.Remove(req.Dir)
	}
	if err == nil {
		w.WriteHeader(http.StatusNoContent)
	}
	return err
}

func (h *handlers) serveClosure(w http.ResponseWriter, r *http.Request) error {
	var req nodeapi.Closure
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	return leasehttp.OK(w)(h.closures.Set(req))
}

func (h *handlers) serveUnsent(w http.ResponseWriter, r *http.Request) error {
	var route nodeapi.Route
	if err := httpio.Decode(w, r, &route); err != nil {
		return err
	}
	placements, err := h.spool.Unsent(route.Tenant, route.ID)
	return leasehttp.OK(w)(nodeapi.Unsent{Placements: placements}, err)
}
