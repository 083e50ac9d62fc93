package driver

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// watcher is one allocator's watch. Its lists are guarded by the node's mutex.
type watcher struct {
	changed chan struct{}
	granted []nodeapi.Route
	gone    []string
	cached  []string // nil once sent
}

func (w *watcher) wake() {
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

// watch sends the node's offer, and then every change to it, until ctx is done or send fails.
func (n *Node) watch(ctx context.Context, send func(nodeapi.Event) error) {
	w := &watcher{changed: make(chan struct{}, 1)}
	n.mu.Lock()
	for _, t := range n.leases {
		if t.confirmed {
			w.granted = append(w.granted, routeOf(t.lease))
		}
	}
	n.watchers[w], w.cached = struct{}{}, n.cached
	n.mu.Unlock()
	defer func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		delete(n.watchers, w)
	}()

	for {
		n.mu.Lock()
		event := nodeapi.Event{Status: n.statusLocked(), Granted: w.granted, Gone: w.gone}
		event.Cached = w.cached
		w.granted, w.gone, w.cached = nil, nil, nil
		n.mu.Unlock()
		if send(event) != nil {
			return
		}
		select {
		case <-w.changed:
		case <-time.After(nodeapi.Heartbeat):
		case <-ctx.Done():
			return
		}
	}
}

// changedLocked tells the stock and the allocators that slots or leases have changed.
func (n *Node) changedLocked() {
	if n.open {
		n.stock.Want(n.demandLocked())
		n.host.Meter.SetUnleased(n.unleasedLocked())
	}
	for w := range n.watchers {
		w.wake()
	}
}

// demandLocked wants a sandbox for each free slot, and one for each lease as far as the budget goes.
func (n *Node) demandLocked() spares.Demand {
	demand := spares.Demand{Slots: map[instance.Origin]int{}, Resets: map[instance.Origin]int{}}
	var leased []*tenancy
	budget := 0
	for _, s := range n.slots {
		if !s.openLocked() {
			continue
		}
		budget = n.cfg.Spares
		if origin, known := s.idleOriginLocked(); known && s.freeLocked() && !s.withheldLocked() {
			demand.Slots[origin]++
		} else if t := n.tenancyLocked(s); t != nil && t.wantsSpare() {
			leased = append(leased, t)
		}
	}
	slices.SortFunc(leased, func(a, b *tenancy) int { return b.resetAt.Compare(a.resetAt) })
	leased = leased[:min(len(leased), budget)]
	for _, t := range leased {
		demand.Resets[t.lease.Origin]++
	}
	demand.Surplus = budget - len(leased)
	return demand
}

func (n *Node) tenancyLocked(s *slot) *tenancy {
	if s.lease == nil {
		return nil
	}
	return n.leases[s.lease.ID]
}

// wantsSpare is false with volumes or GPUs, which a second sandbox must not touch. A copy of a lease's snapshot
// is dear and most forks never reset, so those earn a spare with their first reset.
func (t *tenancy) wantsSpare() bool {
	origin := t.lease.Origin
	return origin.Mounted == "" && !origin.HasGPUs() && (origin.Snapshot == "" || t.resets)
}

func (n *Node) statusLocked() nodeapi.Status {
	n.seq = max(n.seq+1, time.Now().UnixNano())
	status := nodeapi.Status{Seq: n.seq, Pools: []nodeapi.Pool{}, Builds: n.runtimes.Builds(), VolumeStore: n.volumeStore}
	status.Leaving, status.Saturated = map[string]int{}, n.cpu.Saturated()
	ready := n.stock.Ready()
	unspoken := maps.Clone(ready)
	pools := map[string]*nodeapi.Pool{}
	for _, s := range n.slots {
		if !s.openLocked() {
			if s.running() && s.lease != nil {
				status.Leaving[s.spec.Config.Pool]++
			}
			continue
		}
		status.Name = s.spec.NodeName
		config := s.spec.Config
		pool := pools[config.Pool]
		if pool == nil {
			pool = &nodeapi.Pool{Name: config.Pool, Runtime: config.Runtime, Template: config.Template, Warm: map[string]int{}}
			pools[config.Pool], pool.Secrets, pool.Shape = pool, len(config.Secrets) > 0, s.base.PublicShape()
			pool.Tenant, pool.NodeClass = s.spec.tenant(), n.cfg.NodeClass
			pool.GPUs, pool.ShortOfDisk = len(s.spec.Grant.IDs()), n.shortOfDisk(pool.Shape.DiskMB)
		}
		if pool.Slots == 0 || s.base.HasGPUs() { // a slot with GPUs has spares of its own
			for origin, count := range ready {
				if origin == s.origin(origin.Template) {
					pool.Warm[origin.Template] += count
				}
			}
		}
		pool.Slots++
		if !s.freeLocked() {
			pool.Leased++
			continue
		}
		if s.withheldLocked() {
			pool.Withheld++
			continue
		}
		if !n.canRun(config.Runtime) || n.store.foreign != nil { // the driver came back without it, and other nodes should get the leases
			continue
		}
		if pool.Free++; pool.Free == 1 || s.index < pool.LowestFree {
			pool.LowestFree = s.index
		}
		if origin, _ := s.idleOriginLocked(); unspoken[origin] > 0 {
			unspoken[origin]--
			pool.Idle++
		}
	}
	for _, name := range slices.Sorted(maps.Keys(pools)) {
		status.Pools = append(status.Pools, *pools[name])
	}
	return status
}

func (n *Node) offerChanged() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for w := range n.watchers {
		w.wake()
	}
}

func (n *Node) spareFailed(origin instance.Origin, err error) {
	n.log.Error("a spare has failed", "template", origin.Template, "error", err)
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, s := range n.slots {
		if idle, _ := s.idleOriginLocked(); idle == origin && s.freeLocked() {
			s.complainLocked(err.Error())
		}
	}
}
