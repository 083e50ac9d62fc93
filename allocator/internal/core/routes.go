package core

import (
	"context"
	"maps"
	"time"

	"github.com/paddock-rl/paddock/internal/nodeapi"
)

const (
	// fadeAfter is how long a route outlasts its lease. The node still answers for the lease, so
	// its end can be read while Consul is down.
	fadeAfter = time.Minute
	// watchLag is the longest wait for a watch to report what its node has already replied.
	watchLag = time.Second
)

// Target is where a lease's calls go.
type Target struct {
	nodeapi.Route
	member *member
}

// Node returns the client of the lease's node.
func (t Target) Node() *nodeapi.Client { return t.member.client }

// Bind returns a context for a call to the node, which ends if the node is declared lost.
func (t Target) Bind(ctx context.Context) (context.Context, context.CancelFunc) {
	return t.member.bind(ctx)
}

// fade is a route to drop after fadeAfter, unless the watch then lists its lease as live.
type fade struct {
	id string
	at time.Time
}

// change is the beginning or end of a lease, which a watch has yet to report.
type change struct {
	live bool
	at   time.Time
	seen chan struct{}
}

// applyRoutes needs f.mu.
func (f *fleet) applyRoutes(m *member, event nodeapi.Event, first bool) {
	if first {
		for id := range m.live {
			m.fading = append(m.fading, fade{id, m.heard})
		}
		m.live = map[string]bool{}
	}
	for _, route := range event.Granted {
		m.live[route.ID] = true
		f.setRoute(Target{route, m})
		if f.unseen[route.ID].live {
			f.see(route.ID)
		}
	}
	for _, id := range event.Gone {
		delete(m.live, id)
		m.fading = append(m.fading, fade{id, m.heard})
		f.see(id)
	}
	for len(m.fading) > 0 && m.heard.Sub(m.fading[0].at) > fadeAfter {
		if id := m.fading[0].id; !m.live[id] && f.routes[id].member == m {
			delete(f.routes, id)
		}
		m.fading = m.fading[1:]
	}
	if m.heard.Sub(f.pruned) > watchLag/4 {
		f.pruned = m.heard
		maps.DeleteFunc(f.unseen, func(_ string, c change) bool { return m.heard.Sub(c.at) > watchLag })
	}
}

// setRoute needs f.mu. A node that still lists a lease of an earlier epoch does not get its calls.
func (f *fleet) setRoute(target Target) {
	if target.Epoch >= f.routes[target.ID].Epoch {
		f.routes[target.ID] = target
	}
}

// see needs f.mu.
func (f *fleet) see(id string) {
	if c, ok := f.unseen[id]; ok {
		close(c.seen)
		delete(f.unseen, id)
	}
}

// forgetRoutes needs f.mu.
func (f *fleet) forgetRoutes(m *member) {
	maps.DeleteFunc(f.routes, func(_ string, t Target) bool { return t.member == m })
}

// note records what a node has replied about a lease, which may be ahead of its watch.
func (f *fleet) note(target Target, live bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	m, now := target.member, time.Now()
	if live && f.members[m.id] == m {
		f.setRoute(target) // a lease that comes back to its node has a new epoch
	}
	pending, isPending := f.unseen[target.ID]
	if f.members[m.id] != m || isPending && pending.live == live || !isPending && m.live[target.ID] == live {
		return
	}
	f.see(target.ID)
	f.unseen[target.ID] = change{live: live, at: now, seen: make(chan struct{})}
	if live {
		m.fading = append(m.fading, fade{target.ID, now})
	}
}

func (f *fleet) route(id string) (Target, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	target, ok := f.routes[id]
	return target, ok
}

// host returns the id of the node whose watch is up and lists a lease, or "".
func (f *fleet) host(id string) string {
	f.mu.Lock()
	defer f.mu.Unlock()
	if m := f.routes[id].member; m != nil && m.up && m.live[id] {
		return m.id
	}
	return ""
}
