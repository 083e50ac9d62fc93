package allocator_test

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

const simBuild = "sim"

// simNode speaks the node's protocol for one pool, with no sandbox behind it.
// It has no timers: a test calls settle where a real node would wait for HoldTTL.
type simNode struct {
	*cluster
	id, addr string
	slots    int
	kind     nodeapi.Pool
	server   *http.Server
	conns    atomic.Int64

	mu      sync.Mutex
	seq     int64
	changed chan struct{}
	holds   map[string]nodeapi.HoldRequest
	leases  map[string]*simLease
	warm    map[string]int
	// cached also gets what the node is told to prefetch.
	cached, inUse []string
	secrets       bool
	// intercept sees each call about a hold first. Setting it also makes every hold need a call to ready.
	intercept func(step string, w http.ResponseWriter, r *http.Request, next http.Handler)
	// guest serves a lease's routes other than GET and DELETE.
	guest http.HandlerFunc
}

type simLease struct {
	api.Lease
	route nodeapi.Route
	grant string
}

func (c *cluster) addNode(id string, slots int) *simNode {
	return c.addNodeOf(nodeapi.Pool{Name: "default", Runtime: "sim", Template: "base"}, id, slots)
}

func (c *cluster) addNodeOf(kind nodeapi.Pool, id string, slots int) *simNode {
	kind.Tenant = cmp.Or(kind.Tenant, api.DefaultTenant)
	n := &simNode{
		cluster: c, id: id, addr: c.freeAddr(), slots: slots, kind: kind, changed: make(chan struct{}),
		holds: map[string]nodeapi.HoldRequest{}, leases: map[string]*simLease{},
		guest: func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			httpio.Reply(w, http.StatusOK, api.ExecResult{Stdout: id, Disturbed: []string{}})
		},
	}
	n.start()
	c.t.Cleanup(n.stop)
	n.register()
	return n
}

func (n *simNode) register() {
	require.NoError(n.t, n.ledger.Nodes.Register(n.t.Context(), n.id, n.addr))
	require.NoError(n.t, n.ledger.Pools.Claim(n.t.Context(), n.kind.Name, n.kind.Tenant, "job", n.id))
}

func (n *simNode) start() {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /node/v1/health", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("GET /node/v1/watch", n.watch)
	mux.Handle("POST /node/v1/holds", n.step("hold", n.hold))
	mux.Handle("POST /node/v1/holds/{grant}/ready", n.step("ready", n.ready))
	mux.Handle("POST /node/v1/holds/{grant}/confirm", n.step("confirm", n.confirm))
	mux.Handle("DELETE /node/v1/holds/{grant}", n.step("drop", n.drop))
	mux.Handle("POST /node/v1/leases/read", httpio.Handler(n.read))
	mux.Handle("POST /node/v1/prefetch", httpio.Handler(n.prefetch))
	mux.HandleFunc("GET /node/v1/blobs", func(w http.ResponseWriter, _ *http.Request) {
		n.change(func() { httpio.Reply(w, http.StatusOK, nodeapi.Blobs{InUse: n.inUse}) })
	})
	mux.Handle("/v1/leases/{id}", httpio.Handler(n.forwarded))
	mux.Handle("/v1/leases/{id}/", httpio.Handler(n.forwarded))
	untidied := func(w http.ResponseWriter, r *http.Request) {
		if lease, _, ok := strings.Cut(r.URL.Path, "/ports/"); ok {
			r.SetPathValue("id", path.Base(lease))
			httpio.Handler(n.forwarded).ServeHTTP(w, r)
			return
		}
		mux.ServeHTTP(w, r)
	}
	config, err := n.nodeCerts.Server()
	require.NoError(n.t, err)
	listener, err := tls.Listen("tcp", n.addr, config)
	require.NoError(n.t, err)
	n.server = &http.Server{Handler: http.HandlerFunc(untidied), ErrorLog: log.New(io.Discard, "", 0), ConnState: func(_ net.Conn, s http.ConnState) {
		if s == http.StateNew {
			n.conns.Add(1)
		}
	}}
	go n.server.Serve(listener)
}

func (n *simNode) stop() { _ = n.server.Close() }

// change runs f under the lock and wakes the watches.
func (n *simNode) change(f func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.seq++
	f()
	close(n.changed)
	n.changed = make(chan struct{})
}

func (n *simNode) step(name string, next httpio.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		n.mu.Lock()
		intercept := n.intercept
		n.mu.Unlock()
		if intercept == nil {
			next.ServeHTTP(w, r)
		} else {
			intercept(name, w, r, next)
		}
	}
}

func (n *simNode) status() nodeapi.Status {
	pool := n.kind
	pool.Slots, pool.Warm, pool.Leased = n.slots, n.warm, len(n.live())
	pool.Free, pool.Secrets = n.slots-pool.Leased, n.secrets
	for _, hold := range n.holds {
		pool.Free -= len(hold.Leases)
	}
	pool.Idle, pool.LowestFree = pool.Free, n.slots-pool.Free
	return nodeapi.Status{Seq: n.seq, Name: n.id, Builds: []string{simBuild}, Pools: []nodeapi.Pool{pool}}
}

func (n *simNode) live() map[string]nodeapi.Route {
	live := map[string]nodeapi.Route{}
	for id, lease := range n.leases {
		if lease.State != api.StateEnded {
			live[id] = lease.route
		}
	}
	return live
}

func (n *simNode) free() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.status().Pools[0].Free
}

func (n *simNode) watch(w http.ResponseWriter, r *http.Request) {
	var told map[string]nodeapi.Route
	var cached []string
	for r.Context().Err() == nil {
		n.mu.Lock()
		event, live, changed := nodeapi.Event{Status: n.status()}, n.live(), n.changed
		if !slices.Equal(cached, n.cached) {
			cached = append([]string{}, n.cached...)
			event.Cached = cached
		}
		n.mu.Unlock()
		for id, route := range live {
			if _, ok := told[id]; !ok {
				event.Granted = append(event.Granted, route)
			}
			delete(told, id)
		}
		event.Gone, told = slices.Collect(maps.Keys(told)), live
		_ = json.NewEncoder(w).Encode(event)
		_ = http.NewResponseController(w).Flush()
		select {
		case <-changed:
		case <-time.After(nodeapi.Heartbeat):
		case <-r.Context().Done():
		}
	}
}

func (n *simNode) prefetch(w http.ResponseWriter, r *http.Request) error {
	var request nodeapi.PrefetchRequest
	if err := httpio.Decode(w, r, &request); err != nil {
		return err
	}
	n.change(func() { n.cached = append(n.cached, request.Templates...) })
	w.WriteHeader(http.StatusAccepted)
	return nil
}

func (n *simNode) has(digest string) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Contains(n.cached, digest)
}

func (n *simNode) hold(w http.ResponseWriter, r *http.Request) (err error) {
	var request nodeapi.HoldRequest
	if err := httpio.Decode(w, r, &request); err != nil {
		return err
	}
	n.change(func() {
		if n.status().Pools[0].Free < len(request.Leases) {
			err = api.Errorf(api.CodeNoCapacity, "full")
			return
		}
		n.holds[request.Grant] = request
		httpio.Reply(w, http.StatusOK, nodeapi.Hold{Ready: n.intercept == nil, Status: n.status()})
	})
	return err
}

func (n *simNode) ready(w http.ResponseWriter, r *http.Request) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if _, ok := n.holds[r.PathValue("grant")]; !ok {
		return api.Errorf(api.CodeNotFound, "no such hold")
	}
	httpio.Reply(w, http.StatusOK, nodeapi.Hold{Ready: true, Status: n.status()})
	return nil
}

func (n *simNode) confirm(w http.ResponseWriter, r *http.Request) error {
	leases := n.promote(r.PathValue("grant"))
	if leases == nil {
		return api.Errorf(api.CodeNotFound, "no such hold")
	}
	httpio.Reply(w, http.StatusOK, nodeapi.Leases{Leases: leases})
	return nil
}

func (n *simNode) promote(grant string) (leases []api.Lease) {
	n.change(func() {
		hold := n.holds[grant]
		delete(n.holds, grant)
		for _, route := range hold.Leases {
			labels := map[string]string{}
			maps.Copy(labels, hold.Request.Labels)
			n.leases[route.ID] = &simLease{route: route, grant: grant, Lease: api.Lease{
				ID: route.ID, Pool: hold.Request.Pool, Template: hold.Request.Template, TemplateDigest: hold.TemplateDigest,
				Node: n.id, Labels: labels, CreatedAt: hold.CreatedAt, State: api.StateRunning, Disturbed: []string{},
			}}
		}
		for _, lease := range n.leases {
			if lease.grant == grant {
				leases = append(leases, lease.Lease)
			}
		}
	})
	return leases
}

func (n *simNode) drop(w http.ResponseWriter, r *http.Request) error {
	n.change(func() { delete(n.holds, r.PathValue("grant")) })
	w.WriteHeader(http.StatusNoContent)
	return nil
}

func (n *simNode) settle() {
	n.mu.Lock()
	holds := maps.Clone(n.holds)
	n.mu.Unlock()
	for grant, hold := range holds {
		committed, err := n.ledger.Grants.Settle(n.t.Context(), grant, hold.Group)
		require.NoError(n.t, err)
		if committed {
			n.promote(grant)
		} else {
			n.change(func() { delete(n.holds, grant) })
		}
	}
}

func (n *simNode) read(w http.ResponseWriter, r *http.Request) error {
	var request nodeapi.ReadRequest
	if err := httpio.Decode(w, r, &request); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	var reply nodeapi.Leases
	for _, route := range request.Leases {
		if lease := n.leases[route.ID]; lease != nil && lease.route == route {
			reply.Leases = append(reply.Leases, lease.Lease)
		}
	}
	httpio.Reply(w, http.StatusOK, reply)
	return nil
}

func (n *simNode) end(id string, reason api.Reason) {
	var final simLease
	n.change(func() {
		if lease := n.leases[id]; lease.State != api.StateEnded {
			lease.State, lease.Reason, lease.Fault = api.StateEnded, reason, reason.Fault()
		}
		final = *n.leases[id]
	})
	_ = n.ledger.Leases.End(context.Background(), final.route.Epoch, final.Lease) // Consul may be down on purpose.
}

func (n *simNode) forwarded(w http.ResponseWriter, r *http.Request) error {
	id := r.PathValue("id")
	n.mu.Lock()
	var lease simLease
	if n.leases[id] != nil {
		lease = *n.leases[id]
	}
	guest := n.guest
	n.mu.Unlock()
	switch bare := r.URL.Path == "/v1/leases/"+id; {
	case lease.route.Tenant != r.Header.Get(nodeapi.TenantHeader) || fmt.Sprint(lease.route.Epoch) != r.Header.Get(nodeapi.EpochHeader):
		w.Header().Set(nodeapi.UnknownHeader, "true")
		return api.Errorf(api.CodeNotFound, "unknown lease")
	case bare && r.Method == http.MethodGet, path.Base(r.URL.Path) == "reset" && lease.route.Epoch > 1:
		httpio.Reply(w, http.StatusOK, lease.Lease)
	case bare:
		n.end(id, api.ReasonReleased)
		w.WriteHeader(http.StatusNoContent)
	case lease.Err() != nil:
		return lease.Err()
	default:
		guest(w, r)
	}
	return nil
}
