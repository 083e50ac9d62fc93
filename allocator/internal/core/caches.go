package core

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/allocator/internal/placement"
	"github.com/paddock-rl/paddock/api"
)

func (c cluster) CheckPool(ctx context.Context, tenant, pool string) error {
	return c.checkOwner(ctx, tenant, pool)
}

// Prefetch gives each template to one node, to which placement will then steer its leases. Most are
// used only a few times, and would crowd each other out if every node fetched them.
func (c cluster) Prefetch(ctx context.Context, pool string, digests []string) error {
	if len(digests) == 0 {
		return nil
	}
	homes := c.fleet.homes(pool, digests)
	if len(homes) == 0 {
		return api.Errorf(api.CodeNoCapacity, "no node that answers has a slot of pool %q, so none can prefetch for it; try again", pool)
	}
	var calls errgroup.Group
	calls.SetLimit(fanOut)
	for m, digests := range homes {
		calls.Go(func() error {
			call, cancel := m.brief(ctx)
			defer cancel()
			if err := m.client.Prefetch(call, digests); err != nil {
				return api.Errorf(api.CodeUnavailable, "tell node %s to prefetch: %v", m.id, err)
			}
			return nil
		})
	}
	return calls.Wait()
}

func (f *fleet) homes(pool string, digests []string) map[*member][]string {
	f.mu.Lock()
	defer f.mu.Unlock()
	offers, _ := f.pool(pool).offers()
	homes := map[*member][]string{}
	for _, digest := range slices.Compact(slices.Sorted(slices.Values(digests))) {
		if m := f.members[placement.Home(offers, digest)]; m != nil {
			homes[m] = append(homes[m], digest)
		}
	}
	return homes
}

// InUse takes the nodes from Consul, since this allocator's view may lack a new one.
func (c cluster) InUse(ctx context.Context) ([]string, error) {
	c.fleet.catchUp(ctx)
	nodes, _, err := c.ledger.Nodes.List(ctx, 0)
	if err != nil {
		return nil, err
	}
	inUse := make([][]string, len(nodes))
	var calls errgroup.Group
	calls.SetLimit(fanOut)
	for i, n := range nodes {
		calls.Go(func() error {
			m, err := c.nodeOf(ctx, n.ID)
			if m != nil {
				call, cancel := m.brief(ctx)
				defer cancel()
				inUse[i], err = m.client.Blobs(call)
			}
			if err != nil {
				return api.Errorf(api.CodeUnavailable, "ask node %s for its blobs: %v", n.ID, err)
			}
			return nil
		})
	}
	if err := calls.Wait(); err != nil {
		return nil, err
	}
	return slices.Concat(inUse...), nil
}
