package core

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/placement"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// pool is one pool's slots and queue. All of it is guarded by fleet.mu.
type pool struct {
	name    string
	shares  map[*member]nodeapi.Pool
	queue   placement.Queue
	waiters map[*placement.Ticket]*waiter
	// elastic is nil unless the pool is sized by demand.
	elastic *ledger.Elastic
	// refusedNeed is the size with which the pool would not have refused a request at refusedAt.
	refusedNeed int
	refusedAt   time.Time
}

// pool needs f.mu. Only names that a node or a job has claimed come here, so the map is bounded.
func (f *fleet) pool(name string) *pool {
	if f.pools[name] == nil {
		f.pools[name] = &pool{name: name, shares: map[*member]nodeapi.Pool{}, waiters: map[*placement.Ticket]*waiter{}}
	}
	return f.pools[name]
}

// summary counts the slots of unreachable nodes too, but none of them as warm.
func (p *pool) summary() api.Pool {
	sum := api.Pool{Name: p.name, Waiting: p.queue.Len() - p.queue.Reserved()}
	// While a job is updated its nodes can disagree. The one with the most slots speaks for it.
	most, speaker, mixed := -1, "", false
	for m, share := range p.shares {
		sum.Slots += share.Slots
		sum.Leased += share.Leased
		if m.up {
			sum.Warm += share.Idle
		}
		mixed = mixed || most >= 0 && share.NodeClass != sum.NodeClass
		if cmp.Or(cmp.Compare(share.Slots, most), cmp.Compare(speaker, m.id)) > 0 {
			most, speaker = share.Slots, m.id
			sum.Runtime, sum.Template, sum.Shape = share.Runtime, share.Template, share.Shape
			sum.Tenant, sum.NodeClass, sum.GPUs = cmp.Or(share.Tenant, api.DefaultTenant), share.NodeClass, share.GPUs
		}
	}
	if mixed {
		sum.NodeClass = ""
	}
	p.describeElastic(&sum)
	return sum
}

func (p *pool) offers() (offers []placement.Offer, slots int) {
	offers = make([]placement.Offer, 0, len(p.shares))
	for m, share := range p.shares {
		if !m.up {
			continue
		}
		if m.shunned {
			share.Free = 0
		}
		slots += share.Slots
		offers = append(offers, placement.Offer{
			Node: m.id, Slots: share.Slots, Free: share.Free, Warm: share.Warm, Cached: m.cached, LowestFree: share.LowestFree,
			Saturated: m.status.Saturated, ShortOfDisk: share.ShortOfDisk,
		})
	}
	return offers, slots
}

// summary returns a pool without slots for a name that no node offers.
func (f *fleet) summary(name string) api.Pool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if p := f.pools[name]; p != nil {
		return p.summary()
	}
	return api.Pool{Name: name}
}

// Pools counts the slots of every pool that has any, that is elastic, or that a request waits for.
func (a *Allocator) Pools(ctx context.Context) []api.Pool {
	f := a.fleet
	f.catchUp(ctx)
	f.mu.Lock()
	defer f.mu.Unlock()
	pools := []api.Pool{}
	for _, name := range slices.Sorted(maps.Keys(f.pools)) {
		if sum := f.pools[name].summary(); sum.Slots > 0 || sum.Waiting > 0 || sum.Scaling != nil {
			pools = append(pools, sum)
		}
	}
	return pools
}

// admit refuses a request that no wait can help. A pool with no slots at present, or with nodes
// that are yet to be heard from, is worth waiting for.
func (a *Allocator) admit(ctx context.Context, name string, count int) (api.Pool, error) {
	if sum := a.fleet.summary(name); sum.Capacity() >= count {
		return sum, nil
	}
	a.fleet.catchUp(ctx)
	if sum := a.fleet.summary(name); sum.Capacity() >= count {
		return sum, nil
	} else if sum.Scaling != nil {
		return sum, api.Errorf(api.CodeUnsatisfiable,
			"count is %d, but pool %q grows to %d slots at most; ask for fewer, or raise the max of its job", count, name, sum.Scaling.Max)
	}
	pools, err := a.ledger.Pools.List(ctx)
	if err != nil {
		return api.Pool{}, err
	}
	i := slices.IndexFunc(pools, func(p ledger.Pool) bool { return p.Name == name })
	if i < 0 {
		return api.Pool{}, api.Errorf(api.CodeNotFound, "there is no pool %q", name) // the others may be other tenants'
	}
	complete := a.fleet.hasHeard(name, pools[i].Nodes)
	sum := a.fleet.summary(name)
	if complete && sum.Slots > 0 && sum.Slots < count {
		return sum, api.Errorf(api.CodeUnsatisfiable,
			"count is %d, but pool %q has %d slots; ask for fewer, or raise the count of its job", count, name, sum.Slots)
	}
	return sum, nil
}

// hasHeard says whether each of nodes has reported its share of a pool.
func (f *fleet) hasHeard(name string, nodes []string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return !slices.ContainsFunc(nodes, func(id string) bool {
		_, heard := f.pool(name).shares[f.members[id]]
		return !heard
	})
}

func noSuchPool(name string, pools []ledger.Pool) error {
	if len(pools) == 0 {
		return api.Errorf(api.CodeNotFound, "there is no pool %q, nor any other; run a pool's job with Nomad first", name)
	}
	names := make([]string, len(pools))
	for i, p := range pools {
		names[i] = p.Name
	}
	return api.Errorf(api.CodeNotFound, "there is no pool %q; the pools are: %s", name, strings.Join(names, ", "))
}

// yieldTo returns when the oldest group that waits for a pool at another allocator arrived. It needs f.mu.
func (f *fleet) yieldTo(name string) (oldest time.Time) {
	for _, turn := range f.turns {
		since, waits := turn.Since[name]
		if waits && time.Now().Before(turn.Until) && (oldest.IsZero() || since.Before(oldest)) {
			oldest = since
		}
	}
	return oldest
}
