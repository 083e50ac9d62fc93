// Package pools counts the slots that nodes offer, and hands the free ones to the requests that wait for them.
//
// Scheduler has the counts and the queues, and knows nothing of Consul. Directory adds what Consul knows: it
// refuses requests that no wait can help, chooses among pools, and shares the queues with the other allocators.
package pools

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/placement"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Scheduler has each pool's slots and queue. It is the fleet.Observer, and never holds its lock during a call.
type Scheduler struct {
	mu    sync.Mutex
	nodes map[string]*node
	pools map[string]*pool
	// turns is what the other allocators have announced about their queues.
	turns []ledger.Turn
}

// node is what a node last reported.
type node struct {
	*fleet.Node
	up     bool
	status nodeapi.Status
	// live counts the node's confirmed leases.
	live int
	// cached has the digests of the templates on the node's disk. It is replaced, never changed.
	cached map[string]bool
	// avoided keeps requests away from a node that has failed one, until its next event.
	avoided bool
}

type pool struct {
	name    string
	shares  map[*node]nodeapi.Pool
	queue   placement.Queue
	waiters map[*placement.Ticket]*Waiter
	// elastic is nil unless the pool is sized by demand.
	elastic *ledger.Elastic
	// refusedNeed is the size with which the pool would not have refused a request at refusedAt.
	refusedNeed int
	refusedAt   time.Time
}

// NewScheduler returns a Scheduler with no nodes.
func NewScheduler() *Scheduler {
	return &Scheduler{nodes: map[string]*node{}, pools: map[string]*pool{}}
}

// Report takes in an event of a node's watch.
func (s *Scheduler) Report(from *fleet.Node, event nodeapi.Event, first bool, live int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.nodes[from.ID]
	if n == nil {
		n = &node{Node: from}
		s.nodes[from.ID] = n
	}
	n.up, n.avoided, n.live = true, false, live
	if first || event.Cached != nil {
		n.cached = make(map[string]bool, len(event.Cached))
		for _, digest := range event.Cached {
			n.cached[digest] = true
		}
	}
	// A new watch is believed whatever its Seq, in case the node has lost count.
	if first || event.Seq >= n.status.Seq {
		s.setStatus(n, event.Status)
	} else {
		s.serveOn(n)
	}
}

// update calls change under the lock, unless the node has never reported or has been replaced since.
func (s *Scheduler) update(of *fleet.Node, change func(*node)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := s.nodes[of.ID]; n != nil && n.Node == of {
		change(n)
	}
}

// Down stops offering a node's slots.
func (s *Scheduler) Down(of *fleet.Node) {
	s.update(of, func(n *node) {
		n.up = false
		s.serveOn(n)
	})
}

// Remove forgets a node.
func (s *Scheduler) Remove(of *fleet.Node) {
	s.update(of, func(n *node) {
		delete(s.nodes, n.ID)
		s.setStatus(n, nodeapi.Status{})
	})
}

// Learn takes in a status that came in a reply, which may be ahead of the watch.
func (s *Scheduler) Learn(of *fleet.Node, status nodeapi.Status) {
	s.update(of, func(n *node) {
		if status.Seq > n.status.Seq {
			s.setStatus(n, status)
		}
	})
}

// Avoid offers no slot of a node that has failed a request, until its next event. If the node was only full,
// another allocator was quicker, and the node is avoided only while the news of that is still on its way.
func (s *Scheduler) Avoid(share Share, full bool) {
	s.update(share.Node, func(n *node) { n.avoided = n.avoided || !full || n.status.Seq == share.seq })
}

// setStatus needs s.mu.
func (s *Scheduler) setStatus(n *node, status nodeapi.Status) {
	old := n.status.Pools
	n.status = status
	for _, share := range status.Pools {
		s.pool(share.Name).shares[n] = share
	}
	for _, share := range old {
		if !slices.ContainsFunc(status.Pools, func(p nodeapi.Pool) bool { return p.Name == share.Name }) {
			p := s.pool(share.Name)
			delete(p.shares, n)
			s.serve(p)
		}
	}
	s.serveOn(n)
}

// serveOn serves the queue of each pool that has slots on n. It needs s.mu.
func (s *Scheduler) serveOn(n *node) {
	for _, share := range n.status.Pools {
		s.serve(s.pool(share.Name))
	}
}

// pool needs s.mu. Only names that a node or a job has claimed come here, so the map is bounded.
func (s *Scheduler) pool(name string) *pool {
	if s.pools[name] == nil {
		s.pools[name] = &pool{name: name, shares: map[*node]nodeapi.Pool{}, waiters: map[*placement.Ticket]*Waiter{}}
	}
	return s.pools[name]
}

// summary counts the slots of unreachable nodes too, but none of them as warm.
func (p *pool) summary() api.Pool {
	sum := api.Pool{Name: p.name, Waiting: p.queue.Len() - p.queue.Reserved()}
	// While a job is updated its nodes can disagree. The one with the most slots describes the pool.
	most, chosen, mixed := -1, "", false
	for n, share := range p.shares {
		sum.Slots += share.Slots
		sum.Leased += share.Leased
		if n.up {
			sum.Warm += share.Idle
		}
		mixed = mixed || most >= 0 && share.NodeClass != sum.NodeClass
		if cmp.Or(cmp.Compare(share.Slots, most), cmp.Compare(chosen, n.ID)) > 0 {
			most, chosen = share.Slots, n.ID
			sum.Runtime, sum.Template, sum.Shape = share.Runtime, share.Template, share.Shape
			sum.Tenant, sum.NodeClass, sum.GPUs = share.Tenant, share.NodeClass, share.GPUs
		}
	}
	if mixed {
		sum.NodeClass = ""
	}
	if e := p.elastic; e != nil {
		sum.Scaling = new(e.Scaling)
		if len(p.shares) == 0 { // Only its job can describe it.
			sum.Tenant, sum.Runtime, sum.Template, sum.Shape = e.Tenant, e.Shape.Runtime, e.Template, e.Shape
			sum.NodeClass, sum.GPUs = e.NodeClass, e.GPUs
		}
	}
	return sum
}

func (p *pool) offers() (offers []placement.Offer, slots int) {
	offers = make([]placement.Offer, 0, len(p.shares))
	for n, share := range p.shares {
		if !n.up {
			continue
		}
		if n.avoided {
			share.Free = 0
		}
		slots += share.Slots
		offers = append(offers, placement.Offer{
			Node: n.ID, Slots: share.Slots, Free: share.Free, Warm: share.Warm, Cached: n.cached, LowestFree: share.LowestFree,
			Saturated: n.status.Saturated, ShortOfDisk: share.ShortOfDisk,
		})
	}
	return offers, slots
}

// Summary describes a pool. It returns one without slots for a name that no node offers.
func (s *Scheduler) Summary(name string) api.Pool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.pools[name]; p != nil {
		return p.summary()
	}
	return api.Pool{Name: name}
}

// summaries describes every pool that has slots, that is elastic, or that a request waits for.
func (s *Scheduler) summaries() []api.Pool {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := []api.Pool{}
	for _, name := range slices.Sorted(maps.Keys(s.pools)) {
		if sum := s.pools[name].summary(); sum.Slots > 0 || sum.Waiting > 0 || sum.Scaling != nil {
			all = append(all, sum)
		}
	}
	return all
}

func (s *Scheduler) nodesOf(tenant string) []api.Node {
	s.mu.Lock()
	defer s.mu.Unlock()
	nodes := []api.Node{}
	for _, id := range slices.Sorted(maps.Keys(s.nodes)) {
		n := s.nodes[id]
		view := api.Node{Name: n.status.Name, Up: n.up}
		for _, share := range n.status.Pools {
			if share.Tenant != tenant || share.Slots == 0 {
				continue
			}
			own := api.NodePool{Name: share.Name, Slots: share.Slots, Leased: share.Leased}
			if n.up {
				own.Warm = share.Idle
			}
			view.NodeClass, view.Pools = share.NodeClass, append(view.Pools, own)
		}
		if view.Pools != nil {
			slices.SortFunc(view.Pools, func(a, b api.NodePool) int { return cmp.Compare(a.Name, b.Name) })
			nodes = append(nodes, view)
		}
	}
	slices.SortStableFunc(nodes, func(a, b api.Node) int { return cmp.Compare(a.Name, b.Name) })
	return nodes
}

// hasHeard says whether each of the nodes that have claimed a pool has reported its share.
func (s *Scheduler) hasHeard(claim ledger.Pool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !slices.ContainsFunc(claim.Nodes, func(id string) bool {
		_, heard := s.pool(claim.Name).shares[s.nodes[id]]
		return !heard
	})
}

// HasHolds says whether a node of the pool has more slots taken than leases confirmed.
func (s *Scheduler) HasHolds(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for n := range s.pool(name).shares {
		taken := 0
		for _, share := range n.status.Pools {
			taken += share.Slots - share.Free - share.Withheld
		}
		if n.up && taken > n.live {
			return true
		}
	}
	return false
}

// FreeOn counts a pool's free slots on one node.
func (s *Scheduler) FreeOn(of *fleet.Node, name string) (free int) {
	s.update(of, func(n *node) { free = s.pool(name).shares[n].Free })
	return free
}

// WithVolumeStore returns a node that is up and has a store of volumes, or nil.
func (s *Scheduler) WithVolumeStore(store string) *fleet.Node {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, n := range s.nodes {
		if n.up && store != "" && n.status.VolumeStore == store {
			return n.Node
		}
	}
	return nil
}

// CheckNoSecrets keeps builds from a pool with secrets: whoever may build could otherwise use them.
func (s *Scheduler) CheckNoSecrets(name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, share := range s.pool(name).shares {
		if share.Secrets {
			return api.Errorf(api.CodeUnsatisfiable,
				"the allocator's --build-pool %q has secrets, which builds must not reach; the operator must name a pool with none", name)
		}
	}
	return nil
}

// homes assigns each of digests to the node of a pool that should cache it.
func (s *Scheduler) homes(name string, digests []string) map[*fleet.Node][]string {
	s.mu.Lock()
	defer s.mu.Unlock()
	offers, _ := s.pool(name).offers()
	homes := map[*fleet.Node][]string{}
	for _, digest := range slices.Compact(slices.Sorted(slices.Values(digests))) {
		if n := s.nodes[placement.Home(offers, digest)]; n != nil {
			homes[n.Node] = append(homes[n.Node], digest)
		}
	}
	return homes
}
