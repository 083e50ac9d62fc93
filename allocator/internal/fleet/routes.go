package fleet

import (
	"maps"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/internal/nodeapi"
)

const (
	// keepRoute is how long a route outlasts its lease. The node still answers for the lease, so
	// its end can be read while Consul is down.
	keepRoute = time.Minute
	// WatchLag is the longest wait for a watch to report what its node has already replied.
	WatchLag = time.Second
)

// Target is where a lease's calls go.
type Target struct {
	nodeapi.Route
	Node *Node
}

// expiringRoute is a route to drop keepRoute after at, unless the watch then lists its lease as live.
type expiringRoute struct {
	id string
	at time.Time
}

// change is the beginning or end of a lease, which a watch has yet to report.
type change struct {
	live bool
	at   time.Time
	seen chan struct{}
}

// apply takes in an event of n's watch.
func (f *Fleet) apply(n *Node, event nodeapi.Event, first bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.nodes[n.ID] != n {
		return
	}
	n.up, n.heard = true, time.Now()
	if first {
		for id := range n.live {
			n.expiring = append(n.expiring, expiringRoute{id, n.heard})
		}
		n.live = map[string]bool{}
	}
	reported := slices.Clone(event.Gone)
	for _, route := range event.Granted {
		n.live[route.ID] = true
		f.setRoute(Target{route, n})
		if f.pending[route.ID].live {
			reported = append(reported, route.ID)
		}
	}
	for _, id := range event.Gone {
		delete(n.live, id)
		n.expiring = append(n.expiring, expiringRoute{id, n.heard})
	}
	// The observer hears first, so that whoever returns from CatchUp finds the event in its view too.
	f.observer.Report(n, event, first, len(n.live))
	for _, id := range reported {
		f.resolve(id)
	}
	f.prune(n)
}

// prune drops n's expired routes, and the pending changes that nobody waits for any more. It needs f.mu.
func (f *Fleet) prune(n *Node) {
	for len(n.expiring) > 0 && n.heard.Sub(n.expiring[0].at) > keepRoute {
		if id := n.expiring[0].id; !n.live[id] && f.routes[id].Node == n {
			delete(f.routes, id)
		}
		n.expiring = n.expiring[1:]
	}
	if n.heard.Sub(f.pruned) > WatchLag/4 {
		f.pruned = n.heard
		maps.DeleteFunc(f.pending, func(_ string, c change) bool { return n.heard.Sub(c.at) > WatchLag })
	}
}

// setRoute needs f.mu. A node that still lists a lease of an earlier epoch does not get its calls.
func (f *Fleet) setRoute(target Target) {
	if target.Epoch >= f.routes[target.ID].Epoch {
		f.routes[target.ID] = target
	}
}

// resolve ends the waits for a lease's pending change. It needs f.mu.
func (f *Fleet) resolve(id string) {
	if c, ok := f.pending[id]; ok {
		close(c.seen)
		delete(f.pending, id)
	}
}

// Note records that a node has replied that it has a lease, or no longer has it. The reply may be ahead of the watch.
func (f *Fleet) Note(target Target, live bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	n, now := target.Node, time.Now()
	if f.nodes[n.ID] != n {
		return
	}
	if live {
		f.setRoute(target) // A lease that comes back to its node has a new epoch.
	}
	known := n.live[target.ID]
	if c, ok := f.pending[target.ID]; ok {
		known = c.live
	}
	if known == live {
		return
	}
	f.resolve(target.ID)
	f.pending[target.ID] = change{live: live, at: now, seen: make(chan struct{})}
	if live {
		n.expiring = append(n.expiring, expiringRoute{target.ID, now})
	}
}

// Route returns the last known place of a lease, whose Node is nil if there is none. usable is false then, and
// also if the lease has left a node that no longer answers, as when that was drained and shut down.
func (f *Fleet) Route(id string) (target Target, usable bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	target = f.routes[id]
	return target, target.Node != nil && (target.Node.up || target.Node.live[id])
}

// Host returns the id of the node whose watch is up and lists a lease, or "".
func (f *Fleet) Host(id string) string {
	f.mu.Lock()
	defer f.mu.Unlock()
	if n := f.routes[id].Node; n != nil && n.up && n.live[id] {
		return n.ID
	}
	return ""
}
