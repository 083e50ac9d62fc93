package core

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// errElsewhere says that another pool has room for an order that waits.
var errElsewhere = errors.New("another pool has room")

// PoolsOf is Pools as one tenant sees them.
func (a *Allocator) PoolsOf(ctx context.Context, tenant string) []api.Pool {
	return slices.DeleteFunc(a.Pools(ctx), func(p api.Pool) bool { return p.Tenant != tenant })
}

// checkOwner answers for another tenant's pool as for none. The node checks again, since a name can change hands.
func (a *Allocator) checkOwner(ctx context.Context, tenant, name string) error {
	if a.fleet.summary(name).Tenant == tenant {
		return nil
	}
	// A pool that has never had a slot is known only to the view.
	if a.fleet.catchUp(ctx); a.fleet.summary(name).Tenant == tenant {
		return nil
	}
	own, err := a.claimedBy(ctx, tenant)
	if err != nil || slices.ContainsFunc(own, func(p ledger.Pool) bool { return p.Name == name }) {
		return err
	}
	return noSuchPool(name, own)
}

func (a *Allocator) claimedBy(ctx context.Context, tenant string) ([]ledger.Pool, error) {
	pools, err := a.ledger.Pools.List(ctx)
	return slices.DeleteFunc(pools, func(p ledger.Pool) bool { return p.Namespace != tenant }), err
}

// placeByNeed waits in the best pool that meets the order's needs, and moves over if another has room first.
func (a *Allocator) placeByNeed(ctx context.Context, o *order) (api.Group, error) {
	for {
		pool, err := a.choose(ctx, o)
		if err != nil {
			return api.Group{}, err
		}
		elsewhere := make(chan struct{})
		try := *o
		try.request.Pool, try.request.Needs, try.elsewhere = pool, nil, elsewhere

		look, stop := context.WithCancel(ctx)
		var looker sync.WaitGroup
		looker.Go(func() {
			for clock.Sleep(look, a.config.RetryEvery) == nil {
				if fit, _ := a.fleet.candidates(o); len(fit) > 0 && fit[0].Name != pool && fit[0].delay == hasRoom {
					close(elsewhere)
					return
				}
			}
		})
		group, err := a.place(ctx, &try)
		stop()
		looker.Wait()
		if !errors.Is(err, errElsewhere) {
			return group, err
		}
	}
}

// choose returns the pool to try, or says of each of the tenant's pools why it can never do.
func (a *Allocator) choose(ctx context.Context, o *order) (string, error) {
	if fit, _ := a.fleet.candidates(o); len(fit) > 0 {
		return fit[0].Name, nil
	}
	a.fleet.catchUp(ctx)
	own, err := a.claimedBy(ctx, o.key.Tenant)
	if err != nil {
		return "", err
	}
	fit, reasons := a.fleet.candidates(o)
	if len(fit) > 0 {
		return fit[0].Name, nil
	}
	for _, p := range own {
		if !a.fleet.hasHeard(p.Name, p.Nodes) {
			return "", api.Errorf(api.CodeUnavailable, "no pool meets these needs so far, but a node of pool %q has not answered; try again", p.Name)
		}
	}
	if len(reasons) == 0 {
		return "", api.Errorf(api.CodeUnsatisfiable, "no pool meets these needs, since none is running; run a pool's job with Nomad first")
	}
	return "", api.Errorf(api.CodeUnsatisfiable, "no pool meets these needs: %s", strings.Join(reasons, "; "))
}

// candidate is a pool that meets an order's needs.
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

// candidates returns the tenant's pools that meet the order's needs, best first, and why the others do not.
// Of those that are equally quick, the best is the one that wastes least.
func (f *fleet) candidates(o *order) (fit []candidate, reasons []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, p := range f.pools {
		sum := p.summary()
		if sum.Tenant != o.key.Tenant {
			continue
		}
		if why := o.unmet(sum); why != "" {
			reasons = append(reasons, fmt.Sprintf("pool %q: %s", sum.Name, why))
		} else {
			fit = append(fit, candidate{sum, p.delay(sum, o.count)})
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

// delay needs fleet.mu.
func (p *pool) delay(sum api.Pool, count int) int {
	free := 0
	for m, share := range p.shares {
		if m.up {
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

// unmet says why no wait would get the order its leases from a pool, or returns "".
func (o *order) unmet(p api.Pool) string {
	switch why := o.request.Needs.Unmet(p); {
	case why != "":
		return why
	case p.Capacity() < o.count:
		return fmt.Sprintf("it has at most %d slots, and count is %d", p.Capacity(), o.count)
	case o.start != nil && o.start.Needs.Shape != p.Shape:
		return fmt.Sprintf("it runs %v, and the snapshot needs %v", p.Shape, o.start.Needs.Shape)
	}
	return ""
}
