package simulation

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// simNode is a driver with no sandboxes: every free slot is warm at once, and nothing expires.
// To allocators and to Consul it makes the calls and sends the events that a driver does.
type simNode struct {
	cluster *Cluster
	id      string
	// Each node has connections of its own, so that no two nodes' writes share a transaction.
	ledger *ledger.Ledger

	mu       sync.Mutex
	seq      int64
	taken    int
	digest   string
	holds    map[string]nodeapi.HoldRequest
	leases   map[string]*simLease
	watchers map[*watcher]struct{}
}

type simLease struct {
	api.Lease
	route nodeapi.Route
}

// watcher is one allocator's watch. Its lists are guarded by the node's mutex.
type watcher struct {
	changed chan struct{}
	granted []nodeapi.Route
	gone    []string
}

// startNode returns once the node is entered in Consul. It runs until the cluster closes.
func (c *Cluster) startNode(id string) error {
	n := &simNode{
		cluster: c, id: id,
		holds: map[string]nodeapi.HoldRequest{}, leases: map[string]*simLease{}, watchers: map[*watcher]struct{}{},
	}
	var err error
	if n.ledger, err = ledger.Open(ledger.Config{Address: c.config.ConsulAddr}); err != nil {
		return err
	}
	if err := n.resolve(); err != nil {
		return err
	}
	listener, err := tls.Listen("tcp", "127.0.0.1:0", c.nodeTLS)
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /node/v1/health", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("GET /node/v1/watch", n.watch)
	mux.Handle("POST /node/v1/holds", httpio.Handler(n.hold))
	mux.Handle("POST /node/v1/holds/{grant}/confirm", httpio.Handler(n.confirm))
	mux.Handle("POST /v1/leases/{id}/renew", httpio.Handler(n.renew))
	mux.Handle("DELETE /v1/leases/{id}", httpio.Handler(n.release))
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		// An allocator makes the other calls only after a failure, which must not pass for a slow sample.
		err := errors.New("a simulated node got the call " + r.Method + " " + r.URL.Path)
		c.fail(err)
		httpio.Fail(w, err)
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: time.Minute, ErrorLog: log.New(io.Discard, "", 0)}
	c.work.Go(func() { _ = server.Serve(listener) })
	c.work.Go(func() {
		<-c.ctx.Done()
		_ = server.Close()
	})
	if err := n.ledger.Nodes.Register(c.ctx, id, listener.Addr().String()); err != nil {
		return err
	}
	c.work.Go(func() { c.fail(n.attend()) })
	return n.ledger.Pools.Claim(c.ctx, Pool, api.DefaultTenant, Pool, id)
}

func (n *simNode) attend() error {
	ctx := n.cluster.ctx
	// Real nodes do not all start in the same second.
	if err := pause(ctx, rand.N(ledger.HeartbeatEvery)); err != nil {
		return err
	}
	tick := time.NewTicker(ledger.HeartbeatEvery)
	defer tick.Stop()
	for {
		// Consul's one agent takes every node's heartbeat in turn, and falls behind on a busy machine.
		if err := n.ledger.Nodes.Heartbeat(ctx, n.id); errors.Is(err, context.DeadlineExceeded) {
			n.cluster.missed.Add(1)
		} else if err != nil {
			return err
		}
		if err := n.resolve(); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-tick.C:
		}
	}
}

func (n *simNode) resolve() error {
	digest, err := n.ledger.Templates.Digest(n.cluster.ctx, api.DefaultTenant, template)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.digest = digest
	return err
}

func (n *simNode) statusLocked() nodeapi.Status {
	n.seq++
	slots := n.cluster.config.SlotsPerNode
	free := slots - n.taken
	return nodeapi.Status{Seq: n.seq, Name: n.id, Builds: []string{"simulated"}, Pools: []nodeapi.Pool{{
		Name: Pool, Tenant: api.DefaultTenant, Runtime: "gvisor", Template: template, Shape: api.Shape{VCPUs: 1, MemoryMB: 1024, DiskMB: 4096},
		Slots: slots, Free: free, Leased: n.taken, Idle: free, Warm: map[string]int{n.digest: free}, LowestFree: n.taken,
	}}}
}

func (n *simNode) changedLocked() {
	for w := range n.watchers {
		select {
		case w.changed <- struct{}{}:
		default:
		}
	}
}

func (n *simNode) watch(w http.ResponseWriter, r *http.Request) {
	own := &watcher{changed: make(chan struct{}, 1)}
	n.mu.Lock()
	for _, lease := range n.leases {
		own.granted = append(own.granted, lease.route)
	}
	n.watchers[own] = struct{}{}
	cached := []string{n.digest}
	n.mu.Unlock()
	defer func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		delete(n.watchers, own)
	}()
	for encoder := json.NewEncoder(w); r.Context().Err() == nil; {
		n.mu.Lock()
		event := nodeapi.Event{Status: n.statusLocked(), Granted: own.granted, Gone: own.gone}
		event.Cached, own.granted, own.gone, cached = cached, nil, nil, nil
		n.mu.Unlock()
		if encoder.Encode(event) != nil || http.NewResponseController(w).Flush() != nil {
			return
		}
		select {
		case <-own.changed:
		case <-time.After(nodeapi.Heartbeat):
		case <-r.Context().Done():
		}
	}
}

func (n *simNode) hold(w http.ResponseWriter, r *http.Request) error {
	var request nodeapi.HoldRequest
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.taken+len(request.Leases) > n.cluster.config.SlotsPerNode {
		return api.Errorf(api.CodeNoCapacity, "the node has too few free slots")
	}
	n.taken += len(request.Leases)
	n.holds[request.Grant] = request
	n.changedLocked()
	httpio.Reply(w, http.StatusOK, nodeapi.Hold{Ready: true, Status: n.statusLocked()})
	return nil
}

func (n *simNode) confirm(w http.ResponseWriter, r *http.Request) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	hold, ok := n.holds[r.PathValue("grant")]
	if !ok {
		return api.Errorf(api.CodeNotFound, "the node has no such hold")
	}
	delete(n.holds, hold.Grant)
	var reply nodeapi.Leases
	for _, route := range hold.Leases {
		lease := api.Lease{
			ID: route.ID, Pool: Pool, Template: template, TemplateDigest: hold.TemplateDigest, Node: n.id,
			Labels: hold.Request.Labels, CreatedAt: hold.CreatedAt, ExpiresAt: time.Now().UTC().Add(api.DefaultTTL),
			State: api.StateRunning, Disturbed: []string{},
		}
		n.leases[route.ID], reply.Leases = &simLease{lease, route}, append(reply.Leases, lease)
	}
	for w := range n.watchers {
		w.granted = append(w.granted, hold.Leases...)
	}
	n.changedLocked()
	httpio.Reply(w, http.StatusOK, reply)
	return nil
}

func (n *simNode) findLocked(w http.ResponseWriter, r *http.Request) (*simLease, error) {
	epoch, _ := strconv.ParseUint(r.Header.Get(nodeapi.EpochHeader), 10, 64) // no lease has epoch 0
	route := nodeapi.Route{ID: r.PathValue("id"), Tenant: r.Header.Get(nodeapi.TenantHeader), Epoch: epoch}
	if lease := n.leases[route.ID]; lease != nil && lease.route == route {
		return lease, nil
	}
	w.Header().Set(nodeapi.UnknownHeader, "1")
	return nil, api.Errorf(api.CodeNotFound, "this node has no such lease")
}

func (n *simNode) renew(w http.ResponseWriter, r *http.Request) error {
	var request api.RenewRequest
	if err := httpio.Decode(w, r, &request); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	lease, err := n.findLocked(w, r)
	if err == nil {
		lease.ExpiresAt = time.Now().UTC().Add(api.DefaultTTL)
		httpio.Reply(w, http.StatusOK, lease.Lease)
	}
	return err
}

func (n *simNode) release(w http.ResponseWriter, r *http.Request) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	lease, err := n.findLocked(w, r)
	if err != nil {
		return err
	}
	if lease.State != api.StateEnded {
		lease.State, lease.Reason = api.StateEnded, api.ReasonReleased
		n.taken--
		n.changedLocked()
		final := *lease
		n.cluster.ending.Go(func() { n.cluster.fail(n.report(n.cluster.ctx, final)) })
	}
	w.WriteHeader(http.StatusNoContent)
	return nil
}

// report tells Consul of a lease's end after the caller has its reply, and only then the watches.
func (n *simNode) report(ctx context.Context, final simLease) error {
	err := n.ledger.Leases.End(ctx, final.route.Epoch, final.Lease)
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.leases, final.ID)
	for w := range n.watchers {
		w.gone = append(w.gone, final.ID)
	}
	n.changedLocked()
	return err
}
