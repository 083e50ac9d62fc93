package slots

import (
	"maps"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/meter"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// offeredLocked reports whether the slot can be reserved now.
func (t *Table) offeredLocked(s *Slot) bool { return s.available() && !withheld(t.closures, s) }

// changedLocked passes a change of the table on to the spares, the meter and the allocators.
func (t *Table) changedLocked() {
	if t.active {
		t.cfg.Spares.Want(t.demandLocked())
		unleased := map[meter.Pool]int{}
		for _, s := range t.slots {
			if s.service != stopped && s.occupancy != leased {
				unleased[meter.Pool{Tenant: s.Pool.Tenant, Name: s.Pool.Name}]++
			}
		}
		t.cfg.Unleased(unleased)
	}
	t.cfg.Changed()
}

// demandLocked wants a spare for each free slot. The budget for resets goes to the leases that got a sandbox most recently.
func (t *Table) demandLocked() spares.Demand {
	demand := spares.Demand{Slots: map[instance.Origin]int{}, Resets: map[instance.Origin]int{}}
	var mayReset []*Slot
	budget := 0
	for _, s := range t.slots {
		if s.service != open {
			continue
		}
		budget = t.cfg.ResetSpares
		if origin, known := t.idleOriginLocked(s); known && t.offeredLocked(s) {
			demand.Slots[origin]++
		} else if s.lease != nil && wantsSpare(s.lease.Origin, s.wasReset) {
			mayReset = append(mayReset, s)
		}
	}
	slices.SortFunc(mayReset, func(a, b *Slot) int { return b.sandboxAt.Compare(a.sandboxAt) })
	mayReset = mayReset[:min(len(mayReset), budget)]
	for _, s := range mayReset {
		demand.Resets[s.lease.Origin]++
	}
	demand.Surplus = budget - len(mayReset)
	return demand
}

// wantsSpare is false with volumes or GPUs, which a second sandbox must not touch. A copy of a lease's snapshot
// is expensive and most forks never reset, so those get a spare only after their first reset.
func wantsSpare(origin instance.Origin, wasReset bool) bool {
	return origin.Mounted == "" && !origin.HasGPUs() && (origin.Snapshot == "" || wasReset)
}

// Status returns what the node offers. A later status has a higher Seq, also across restarts.
func (t *Table) Status() nodeapi.Status {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.seq = max(t.seq+1, time.Now().UnixNano())
	status := t.cfg.Describe()
	status.Seq, status.Pools, status.Leaving = t.seq, []nodeapi.Pool{}, map[string]int{}
	ready := t.cfg.Spares.Ready()
	uncounted := maps.Clone(ready)
	pools := map[string]*nodeapi.Pool{}
	for _, s := range t.slots {
		if s.service == closing && s.lease != nil {
			status.Leaving[s.Pool.Name]++
		}
		if s.service != open {
			continue
		}
		status.Name = s.NodeName
		pool := pools[s.Pool.Name]
		if pool == nil {
			pool = new(s.Pool)
			pool.Warm, pool.ShortOfDisk = map[string]int{}, t.cfg.ShortOfDisk(pool.Shape.DiskMB)
			pools[pool.Name] = pool
		}
		if pool.Slots == 0 || s.Base.HasGPUs() { // a slot with GPUs has spares of its own
			for origin, count := range ready {
				if origin == s.origin(origin.Template) {
					pool.Warm[origin.Template] += count
				}
			}
		}
		pool.Slots++
		switch {
		case s.occupancy != free:
			pool.Leased++
		case withheld(t.closures, s):
			pool.Withheld++
		case t.cfg.CanRun(s.Pool.Runtime):
			pool.Free++
			if pool.Free == 1 || s.Index < pool.LowestFree {
				pool.LowestFree = s.Index
			}
			if origin, _ := t.idleOriginLocked(s); uncounted[origin] > 0 {
				uncounted[origin]--
				pool.Idle++
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(pools)) {
		status.Pools = append(status.Pools, *pools[name])
	}
	return status
}

// States counts the running slots by the states that the node's metrics show.
func (t *Table) States() map[string]int {
	states := map[string]int{"warm": 0, "cold": 0, "held": 0, "leased": 0, "standby": 0, "failed": 0, "closed": 0}
	var leases []*lease.Lease
	t.mu.Lock()
	ready := t.cfg.Spares.Ready()
	for _, s := range t.slots {
		switch origin, _ := t.idleOriginLocked(s); {
		case s.service == stopped:
		case s.occupancy == leased:
			leases = append(leases, s.lease)
		case s.occupancy != free:
			states["held"]++
		case !t.offeredLocked(s):
			states["closed"]++
		case ready[origin] > 0:
			ready[origin]--
			states["warm"]++
		default:
			states["cold"]++
		}
	}
	t.mu.Unlock()
	for _, l := range leases {
		switch inst := l.Instance(); {
		case inst == nil:
			states["failed"]++
		case inst.Asleep():
			states["standby"]++
		default:
			states["leased"]++
		}
	}
	return states
}
