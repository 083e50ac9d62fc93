package pools

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Directory answers questions about pools from a Scheduler's view. Before it refuses or counts anything, it lets
// that view catch up, and asks Consul about pools whose nodes have not reported.
type Directory struct {
	scheduler *Scheduler
	fleet     *fleet.Fleet
	ledger    *ledger.Ledger
	loop      loop.Runner
	// id names this allocator in its announcements.
	id string
	// listed is closed once Consul has been asked for the elastic pools, whatever came of it.
	listed chan struct{}
}

// NewDirectory returns a Directory, whose owner must call Run.
func NewDirectory(scheduler *Scheduler, nodes *fleet.Fleet, records *ledger.Ledger, runner loop.Runner) *Directory {
	return &Directory{scheduler: scheduler, fleet: nodes, ledger: records, loop: runner, id: api.NewID(), listed: make(chan struct{})}
}

// CatchUp is fleet.Fleet.CatchUp, and also waits for the list of elastic pools.
func (d *Directory) CatchUp(ctx context.Context) {
	loop.Wait(ctx, d.listed)
	d.fleet.CatchUp(ctx)
}

// All describes every pool that has slots, that is elastic, or that a request waits for.
func (d *Directory) All(ctx context.Context) []api.Pool {
	d.CatchUp(ctx)
	return d.scheduler.summaries()
}

// Of is All as one tenant sees them.
func (d *Directory) Of(ctx context.Context, tenant string) []api.Pool {
	return slices.DeleteFunc(d.All(ctx), func(p api.Pool) bool { return p.Tenant != tenant })
}

// NodesOf returns, by name, the nodes that have slots of a tenant's pools, each with only those.
func (d *Directory) NodesOf(ctx context.Context, tenant string) []api.Node {
	d.CatchUp(ctx)
	return d.scheduler.nodesOf(tenant)
}

// CheckOwner answers for another tenant's pool as for none. The node checks again, since a name can change hands.
func (d *Directory) CheckOwner(ctx context.Context, tenant, name string) error {
	if d.scheduler.Summary(name).Tenant == tenant {
		return nil
	}
	// An elastic pool that has never had a slot is known only to the view.
	d.CatchUp(ctx)
	if d.scheduler.Summary(name).Tenant == tenant {
		return nil
	}
	own, err := d.claimedBy(ctx, tenant)
	if err != nil {
		return err
	}
	var names []string
	for _, claim := range own {
		names = append(names, claim.Name)
	}
	switch {
	case slices.Contains(names, name):
		return nil
	case len(names) == 0:
		return api.Errorf(api.CodeNotFound, "there is no pool %q, nor any other; run a pool's job with Nomad first", name)
	}
	return api.Errorf(api.CodeNotFound, "there is no pool %q; the pools are: %s", name, strings.Join(names, ", "))
}

func (d *Directory) claimedBy(ctx context.Context, tenant string) ([]ledger.Pool, error) {
	claims, err := d.ledger.Pools.List(ctx)
	return slices.DeleteFunc(claims, func(p ledger.Pool) bool { return p.Namespace != tenant }), err
}

// CheckSize describes a pool, and refuses a count that it can never reach. A pool with no slots at present, or with
// nodes that are yet to be heard from, is worth waiting for.
func (d *Directory) CheckSize(ctx context.Context, name string, count int) (api.Pool, error) {
	if sum := d.scheduler.Summary(name); sum.Capacity() >= count {
		return sum, nil
	}
	d.CatchUp(ctx)
	if sum := d.scheduler.Summary(name); sum.Capacity() >= count {
		return sum, nil
	} else if sum.Scaling != nil {
		return sum, api.Errorf(api.CodeUnsatisfiable,
			"count is %d, but pool %q grows to %d slots at most; ask for fewer, or raise the max of its job", count, name, sum.Scaling.Max)
	}
	claims, err := d.ledger.Pools.List(ctx)
	if err != nil {
		return api.Pool{}, err
	}
	i := slices.IndexFunc(claims, func(p ledger.Pool) bool { return p.Name == name })
	if i < 0 {
		return api.Pool{}, api.Errorf(api.CodeNotFound, "there is no pool %q", name) // The others may be other tenants'.
	}
	complete := d.scheduler.hasHeard(claims[i])
	sum := d.scheduler.Summary(name)
	if complete && sum.Slots > 0 && sum.Slots < count {
		return sum, api.Errorf(api.CodeUnsatisfiable,
			"count is %d, but pool %q has %d slots; ask for fewer, or raise the count of its job", count, name, sum.Slots)
	}
	return sum, nil
}

// CheckFit refuses a request whose snapshot or volumes too few of the pool's slots could ever take. While a node of
// the pool has not been heard from, the request is worth a wait.
func (d *Directory) CheckFit(ctx context.Context, r Request) error {
	if !r.constrained() || d.scheduler.checkFit(r) == nil {
		return nil
	}
	d.CatchUp(ctx)
	claims, err := d.ledger.Pools.List(ctx)
	if err != nil || slices.ContainsFunc(claims, func(p ledger.Pool) bool { return p.Name == r.Pool && !d.scheduler.hasHeard(p) }) {
		return err
	}
	return d.scheduler.checkFit(r)
}

// CheckBuildPool refuses a pool that does not exist, or that has secrets.
func (d *Directory) CheckBuildPool(ctx context.Context, name string) error {
	_, err := d.CheckSize(ctx, name, 1)
	if api.CodeOf(err) == api.CodeNotFound {
		return api.Errorf(api.CodeUnsatisfiable, "this build needs a sandbox from the allocator's --build-pool, but there is no pool %q", name)
	}
	if err != nil {
		return err
	}
	return d.scheduler.CheckNoSecrets(name)
}

// Prefetch has one node of a pool fetch each template, and placement then steers its leases there. Most are
// used only a few times, and would crowd each other out if every node fetched them.
func (d *Directory) Prefetch(ctx context.Context, name string, digests []string) error {
	if len(digests) == 0 {
		return nil
	}
	homes := d.scheduler.homes(name, digests)
	if len(homes) == 0 {
		return api.Errorf(api.CodeNoCapacity, "no node that answers has a slot of pool %q, so none can prefetch for it; try again", name)
	}
	var calls errgroup.Group
	calls.SetLimit(fleet.FanOut)
	for n, digests := range homes {
		calls.Go(func() error {
			call, cancel := n.BindShort(ctx)
			defer cancel()
			if err := n.Client.Prefetch(call, digests); err != nil {
				return api.Errorf(api.CodeUnavailable, "tell node %s to prefetch: %v", n.ID, err)
			}
			return nil
		})
	}
	return calls.Wait()
}

// Needs asks for any of a tenant's pools that would do.
type Needs struct {
	api.PoolNeeds
	Tenant string
	Count  int
	// Start is the snapshot that the leases start from, if any.
	Start *nodeapi.Snapshot
}

// Choose returns the best pool that meets needs, or says of each of the tenant's pools why it never can.
func (d *Directory) Choose(ctx context.Context, needs Needs) (string, error) {
	if fit, _ := d.scheduler.candidates(needs); len(fit) > 0 {
		return fit[0].Name, nil
	}
	d.CatchUp(ctx)
	own, err := d.claimedBy(ctx, needs.Tenant)
	if err != nil {
		return "", err
	}
	fit, reasons := d.scheduler.candidates(needs)
	if len(fit) > 0 {
		return fit[0].Name, nil
	}
	for _, claim := range own {
		if !d.scheduler.hasHeard(claim) {
			return "", api.Errorf(api.CodeUnavailable, "no pool meets these needs so far, but a node of pool %q has not answered; try again", claim.Name)
		}
	}
	if len(reasons) == 0 {
		return "", api.Errorf(api.CodeUnsatisfiable, "no pool meets these needs, since none is running; run a pool's job with Nomad first")
	}
	return "", api.Errorf(api.CodeUnsatisfiable, "no pool meets these needs: %s", strings.Join(reasons, "; "))
}

// AwaitBetter waits until the best pool for needs is another than current, and has room. It returns false if ctx ends first.
func (d *Directory) AwaitBetter(ctx context.Context, needs Needs, current string) bool {
	for clock.Sleep(ctx, d.loop.RetryEvery) == nil {
		if fit, _ := d.scheduler.candidates(needs); len(fit) > 0 && fit[0].Name != current && fit[0].delay == hasRoom {
			return true
		}
	}
	return false
}

// candidate is a pool that meets some Needs.
type candidate struct {
	api.Pool
	delay int
}

// How soon a candidate is likely to have slots.
const (
	hasRoom = iota
	canGrow
	isFull
)

// candidates returns the tenant's pools that meet needs, best first, and why the others do not.
// Of those that are equally quick, the best is the one that wastes least.
func (s *Scheduler) candidates(needs Needs) (fit []candidate, reasons []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.pools {
		sum := p.summary()
		if sum.Tenant != needs.Tenant {
			continue
		}
		if why := needs.unmet(sum); why != "" {
			reasons = append(reasons, fmt.Sprintf("pool %q: %s", sum.Name, why))
		} else {
			fit = append(fit, candidate{sum, p.delay(sum, needs.Count)})
		}
	}
	slices.Sort(reasons)
	slices.SortFunc(fit, func(a, b candidate) int {
		return cmp.Or(
			cmp.Compare(a.delay, b.delay),
			cmp.Compare(a.GPUs, b.GPUs),
			cmp.Compare(a.Shape.MemoryMB, b.Shape.MemoryMB),
			cmp.Compare(a.Shape.VCPUs, b.Shape.VCPUs),
			cmp.Compare(a.Waiting, b.Waiting),
			cmp.Compare(a.Name, b.Name),
		)
	})
	return fit, reasons
}

func (p *pool) delay(sum api.Pool, count int) int {
	free := 0
	for n, share := range p.shares {
		if n.up {
			free += share.Free
		}
	}
	switch {
	case free-p.queue.Len() >= count:
		return hasRoom
	case sum.Capacity() > sum.Slots && sum.Scaling.Blocked == "":
		return canGrow
	}
	return isFull
}

// unmet says why no wait would get the leases from a pool, or returns "".
func (n Needs) unmet(p api.Pool) string {
	switch why := n.Unmet(p); {
	case why != "":
		return why
	case p.Capacity() < n.Count:
		return fmt.Sprintf("it has at most %d slots, and count is %d", p.Capacity(), n.Count)
	case n.Start != nil && n.Start.Needs.Shape != p.Shape:
		return fmt.Sprintf("it runs %v, and the snapshot needs %v", p.Shape, n.Start.Needs.Shape)
	}
	return ""
}
