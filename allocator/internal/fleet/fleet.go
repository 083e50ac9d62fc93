// Package fleet keeps a watch on every node that Consul lists, and so knows which nodes are up and which has each lease.
package fleet

import (
	"context"
	"crypto/tls"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

const (
	// FanOut bounds the calls to nodes that one request makes at once.
	FanOut = 32
	// ProbeTimeout is how long a node has to answer a call of the elected allocator's loops.
	ProbeTimeout = 2 * time.Second
	// callTimeout bounds the other calls to a node that do not wait for anything.
	callTimeout = 10 * time.Second
)

// Observer is told what nodes report. It is called with the Fleet's lock held, so that its view and the
// routes change together. It must not call the Fleet.
type Observer interface {
	// Report passes on an event. first marks the first of a new watch, and live counts the node's leases.
	Report(n *Node, event nodeapi.Event, first bool, live int)
	// Down says that the node's watch has broken.
	Down(n *Node)
	// Remove says that the node was declared lost or has changed its address.
	Remove(n *Node)
}

// Fleet is one allocator's view of the nodes. It is safe for concurrent use.
type Fleet struct {
	ledger   *ledger.Ledger
	tls      *tls.Config
	observer Observer
	loop     loop.Runner
	// listed is closed once Consul has been asked for the nodes, whatever came of it.
	listed chan struct{}

	mu    sync.Mutex
	nodes map[string]*Node
	// losing lists the nodes whose declaration of loss is not yet carried out.
	losing []string
	routes map[string]Target
	// pending has the leases that this allocator began or ended, until their node's watch says so too.
	pending map[string]change
	// pruned is when pending last lost the changes that are too old to wait for.
	pruned time.Time
}

// Node is one node at one address.
type Node struct {
	ID, Addr string
	Client   *nodeapi.Client
	// ctx ends when the node is declared lost or changes its address, or the allocator closes.
	ctx    context.Context
	cancel context.CancelFunc
	// tried is closed once the first watch has given an event or failed.
	tried chan struct{}

	// Guarded by Fleet.mu.
	up       bool
	heard    time.Time
	live     map[string]bool
	expiring []expiringRoute
}

// Bind returns a context for a call to n, which ends when n is lost.
func (n *Node) Bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(n.ctx, cancel)
	return ctx, func() { stop(); cancel() }
}

// BindShort is Bind for a call that should not take long.
func (n *Node) BindShort(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, unbind := n.Bind(ctx)
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	return ctx, func() { cancel(); unbind() }
}

// New returns a Fleet that knows no node until Run is called.
func New(records *ledger.Ledger, nodeTLS *tls.Config, observer Observer, runner loop.Runner) *Fleet {
	return &Fleet{
		ledger: records, tls: nodeTLS, observer: observer, loop: runner, listed: make(chan struct{}),
		nodes: map[string]*Node{}, routes: map[string]Target{}, pending: map[string]change{},
	}
}

// Run keeps a watch on each node until ctx is done. While Consul is down, its last list stands.
func (f *Fleet) Run(ctx context.Context) {
	var watches sync.WaitGroup
	defer watches.Wait()
	listed := sync.OnceFunc(func() { close(f.listed) })
	defer listed()
	var index uint64
	f.loop.Repeat(ctx, "list the nodes", func() (err error) {
		defer listed()
		var records []ledger.Node
		if records, index, err = f.ledger.Nodes.List(ctx, index); err != nil {
			return err
		}
		for _, n := range f.setNodes(ctx, records) {
			watches.Go(func() { f.watch(n) })
		}
		return nil
	})
}

// setNodes returns the nodes that are new.
func (f *Fleet) setNodes(ctx context.Context, records []ledger.Node) (added []*Node) {
	f.mu.Lock()
	defer f.mu.Unlock()
	addrs := map[string]string{}
	f.losing = nil
	for _, record := range records {
		if record.Lost {
			f.losing = append(f.losing, record.ID)
		} else {
			addrs[record.ID] = record.Addr
		}
	}
	for id, n := range f.nodes {
		if addrs[id] != n.Addr {
			n.cancel()
			delete(f.nodes, id)
			f.observer.Remove(n)
			maps.DeleteFunc(f.routes, func(_ string, t Target) bool { return t.Node == n })
		}
	}
	for id, addr := range addrs {
		if f.nodes[id] == nil {
			n := &Node{ID: id, Addr: addr, Client: nodeapi.NewClient(addr, f.tls), tried: make(chan struct{})}
			n.ctx, n.cancel = context.WithCancel(ctx)
			f.nodes[id] = n
			added = append(added, n)
		}
	}
	return added
}

func (f *Fleet) watch(n *Node) {
	defer n.Client.Close()
	tried := sync.OnceFunc(func() { close(n.tried) })
	defer tried()
	f.loop.Repeat(n.ctx, "watch the node at "+n.Addr, func() error {
		defer tried()
		first := true
		err := n.Client.Watch(n.ctx, func(event nodeapi.Event) {
			if first {
				f.loop.Log.Info("watching a node", "node", n.ID, "addr", n.Addr)
			}
			f.apply(n, event, first)
			first = false
			tried()
		})
		f.mu.Lock()
		defer f.mu.Unlock()
		n.up = false
		f.observer.Down(n)
		return err
	})
}

// CatchUp waits until the view has loaded, and shows all that this allocator had done before the
// call. Nothing is refused or counted without it.
func (f *Fleet) CatchUp(ctx context.Context) {
	loop.Wait(ctx, f.listed)
	var loading []chan struct{}
	f.mu.Lock()
	for _, n := range f.nodes {
		if n.heard.IsZero() {
			loading = append(loading, n.tried)
		}
	}
	changes := slices.Collect(maps.Values(f.pending))
	f.mu.Unlock()
	for _, tried := range loading {
		loop.Wait(ctx, tried)
	}
	for _, c := range changes {
		select {
		case <-c.seen:
		case <-time.After(time.Until(c.at.Add(WatchLag))):
		case <-ctx.Done():
		}
	}
}

// Node returns nil for a node that is not in the view.
func (f *Fleet) Node(id string) *Node {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.nodes[id]
}

// Find is Node for one that a record names, and waits for the view to load. It returns nil only if the node was declared lost.
func (f *Fleet) Find(ctx context.Context, id string) (*Node, error) {
	if n := f.Node(id); n != nil {
		return n, nil
	}
	if lost, err := f.ledger.Nodes.Lost(ctx, id); lost || err != nil {
		return nil, err
	}
	f.CatchUp(ctx)
	if n := f.Node(id); n != nil {
		return n, nil
	}
	return nil, fmt.Errorf("this allocator has not yet heard of node %s; try again", id)
}

// Count counts the nodes that this allocator hears from, and those that it does not.
func (f *Fleet) Count() (up, down int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, n := range f.nodes {
		if n.up {
			up++
		}
	}
	return up, len(f.nodes) - up
}

// Suspects returns the nodes whose watch is down or late, and the ids of those whose loss is half carried out.
func (f *Fleet) Suspects() (quiet []*Node, losing []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, n := range f.nodes {
		if !n.up || time.Since(n.heard) > 2*nodeapi.Heartbeat {
			quiet = append(quiet, n)
		}
	}
	return quiet, slices.Clone(f.losing)
}

// SilentSince is when n was last heard, but at most lag before now.
func (f *Fleet) SilentSince(n *Node, now time.Time, lag time.Duration) time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	if n.heard.IsZero() {
		return now
	}
	return now.Add(-min(now.Sub(n.heard), lag))
}

// BlobsInUse returns the blobs that nodes depend on, and fails unless every node has answered.
// It takes the nodes from Consul, since this allocator's view may lack a new one.
func (f *Fleet) BlobsInUse(ctx context.Context) ([]string, error) {
	f.CatchUp(ctx)
	records, _, err := f.ledger.Nodes.List(ctx, 0)
	if err != nil {
		return nil, err
	}
	inUse := make([][]string, len(records))
	var calls errgroup.Group
	calls.SetLimit(FanOut)
	for i, record := range records {
		calls.Go(func() error {
			n, err := f.Find(ctx, record.ID)
			if n != nil {
				call, cancel := n.BindShort(ctx)
				defer cancel()
				inUse[i], err = n.Client.Blobs(call)
			}
			if err != nil {
				return api.Errorf(api.CodeUnavailable, "ask node %s for its blobs: %v", record.ID, err)
			}
			return nil
		})
	}
	if err := calls.Wait(); err != nil {
		return nil, err
	}
	return slices.Concat(inUse...), nil
}
