package core

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// fleet is this allocator's view of the nodes, and the queues that wait on it.
type fleet struct {
	// listed is closed once Consul has been asked for the nodes, whatever came of it.
	listed chan struct{}
	// elasticListed is the same for the elastic pools.
	elasticListed chan struct{}

	mu      sync.Mutex
	members map[string]*member
	// losing lists the nodes whose declaration of loss is not yet carried out.
	losing []string
	pools  map[string]*pool
	routes map[string]Target
	// unseen has the leases that this allocator began or ended, until their node's watch says so too.
	unseen map[string]change
	// pruned is when unseen last lost the changes that are too old to wait for.
	pruned time.Time
	turns  []ledger.Turn
}

// member is one node.
type member struct {
	id, addr string
	client   *nodeapi.Client
	// ctx ends when the node is declared lost or changes its address, or the allocator closes.
	ctx    context.Context
	cancel context.CancelFunc
	// tried is closed once the first watch has given an event or failed.
	tried chan struct{}

	// Guarded by fleet.mu.
	up     bool
	heard  time.Time
	status nodeapi.Status
	// cached has the digests of the templates on the node's disk. It is replaced, never changed.
	cached map[string]bool
	// shunned keeps requests away from a node that has failed one, until its next event.
	shunned bool
	live    map[string]bool
	fading  []fade
}

func newFleet() *fleet {
	return &fleet{
		listed: make(chan struct{}), elasticListed: make(chan struct{}), members: map[string]*member{}, pools: map[string]*pool{},
		routes: map[string]Target{}, unseen: map[string]change{},
	}
}

// followNodes keeps a watch on each node that Consul lists. While Consul is down, the last list stands.
func (a *Allocator) followNodes(ctx context.Context) {
	listed := sync.OnceFunc(func() { close(a.fleet.listed) })
	defer listed()
	var index uint64
	a.repeat(ctx, "list the nodes", func() (err error) {
		defer listed()
		var nodes []ledger.Node
		if nodes, index, err = a.ledger.Nodes.List(ctx, index); err == nil {
			a.setMembers(ctx, nodes)
		}
		return err
	})
}

func (a *Allocator) setMembers(ctx context.Context, nodes []ledger.Node) {
	f := a.fleet
	f.mu.Lock()
	defer f.mu.Unlock()
	addrs := map[string]string{}
	f.losing = nil
	for _, n := range nodes {
		if n.Lost {
			f.losing = append(f.losing, n.ID)
		} else {
			addrs[n.ID] = n.Addr
		}
	}
	for id, m := range f.members {
		if addrs[id] != m.addr {
			f.remove(m)
		}
	}
	for id, addr := range addrs {
		if f.members[id] == nil {
			m := &member{id: id, addr: addr, client: nodeapi.NewClient(addr, a.config.NodeTLS), tried: make(chan struct{})}
			m.ctx, m.cancel = context.WithCancel(ctx)
			f.members[id] = m
			a.loops.Go(func() { a.watch(m) })
		}
	}
}

// remove needs f.mu.
func (f *fleet) remove(m *member) {
	m.cancel()
	delete(f.members, m.id)
	f.setStatus(m, nodeapi.Status{})
	f.forgetRoutes(m)
}

func (a *Allocator) watch(m *member) {
	defer m.client.Close()
	tried := sync.OnceFunc(func() { close(m.tried) })
	defer tried()
	f := a.fleet
	a.repeat(m.ctx, "watch the node at "+m.addr, func() error {
		defer tried()
		first := true
		err := m.client.Watch(m.ctx, func(event nodeapi.Event) {
			if first {
				a.log.Info("watching a node", "node", m.id, "addr", m.addr)
			}
			f.apply(m, event, first)
			first = false
			tried()
		})
		f.mu.Lock()
		defer f.mu.Unlock()
		m.up = false
		f.serveOn(m)
		return err
	})
}

func (f *fleet) apply(m *member, event nodeapi.Event, first bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.members[m.id] != m {
		return
	}
	m.up, m.shunned, m.heard = true, false, time.Now()
	f.applyRoutes(m, event, first)
	if first || event.Cached != nil {
		m.cached = make(map[string]bool, len(event.Cached))
		for _, digest := range event.Cached {
			m.cached[digest] = true
		}
	}
	// A new watch is believed whatever its Seq, in case the node has lost count.
	if first || event.Seq >= m.status.Seq {
		f.setStatus(m, event.Status)
	} else {
		f.serveOn(m)
	}
}

// setStatus needs f.mu.
func (f *fleet) setStatus(m *member, status nodeapi.Status) {
	old := m.status.Pools
	m.status = status
	for _, share := range status.Pools {
		f.pool(share.Name).shares[m] = share
	}
	for _, share := range old {
		if !slices.ContainsFunc(status.Pools, func(p nodeapi.Pool) bool { return p.Name == share.Name }) {
			p := f.pool(share.Name)
			delete(p.shares, m)
			f.serve(p)
		}
	}
	f.serveOn(m)
}

// serveOn serves the queue of each pool that has slots on m. It needs f.mu.
func (f *fleet) serveOn(m *member) {
	for _, share := range m.status.Pools {
		f.serve(f.pool(share.Name))
	}
}

// member returns nil for a node that is not in the view.
func (f *fleet) member(id string) *member {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.members[id]
}

// catchUp waits until the view has loaded, and shows all that this allocator had done before the
// call. Nothing is refused or counted without it.
func (f *fleet) catchUp(ctx context.Context) {
	for _, listed := range []chan struct{}{f.listed, f.elasticListed} {
		select {
		case <-listed:
		case <-ctx.Done():
		}
	}
	var loading []chan struct{}
	var changes []change
	f.mu.Lock()
	for _, m := range f.members {
		if m.heard.IsZero() {
			loading = append(loading, m.tried)
		}
	}
	for _, c := range f.unseen {
		changes = append(changes, c)
	}
	f.mu.Unlock()
	for _, tried := range loading {
		select {
		case <-tried:
		case <-ctx.Done():
		}
	}
	for _, c := range changes {
		select {
		case <-c.seen:
		case <-time.After(time.Until(c.at.Add(watchLag))):
		case <-ctx.Done():
		}
	}
}

// Nodes counts the nodes that this allocator hears from, and those that it does not.
func (a *Allocator) Nodes() (up, down int) {
	a.fleet.mu.Lock()
	defer a.fleet.mu.Unlock()
	for _, m := range a.fleet.members {
		if m.up {
			up++
		}
	}
	return up, len(a.fleet.members) - up
}

// bind returns a context for a call to m, which ends when m is lost.
func (m *member) bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(m.ctx, cancel)
	return ctx, func() { stop(); cancel() }
}

// brief is bind for a call that should not take long.
func (m *member) brief(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, unbind := m.bind(ctx)
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	return ctx, func() { cancel(); unbind() }
}
