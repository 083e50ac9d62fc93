package core

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/paddock-rl/paddock/api"
)

// NodesOf returns, by name, the nodes that have slots of a tenant's pools, each with only those.
func (a *Allocator) NodesOf(ctx context.Context, tenant string) []api.Node {
	f := a.fleet
	f.catchUp(ctx)
	f.mu.Lock()
	defer f.mu.Unlock()
	nodes := []api.Node{}
	for _, id := range slices.Sorted(maps.Keys(f.members)) {
		m := f.members[id]
		n := api.Node{Name: m.status.Name, Up: m.up}
		for _, share := range m.status.Pools {
			if cmp.Or(share.Tenant, api.DefaultTenant) != tenant || share.Slots == 0 {
				continue
			}
			own := api.NodePool{Name: share.Name, Slots: share.Slots, Leased: share.Leased}
			if m.up {
				own.Warm = share.Idle
			}
			n.NodeClass, n.Pools = share.NodeClass, append(n.Pools, own)
		}
		if n.Pools != nil {
			slices.SortFunc(n.Pools, func(a, b api.NodePool) int { return cmp.Compare(a.Name, b.Name) })
			nodes = append(nodes, n)
		}
	}
	slices.SortStableFunc(nodes, func(a, b api.Node) int { return cmp.Compare(a.Name, b.Name) })
	return nodes
}
