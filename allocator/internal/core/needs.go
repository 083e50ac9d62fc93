package core

import (
	"cmp"
	"context"
	"slices"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// restores returns the snapshot that the order's sandboxes come from, or nil for a template.
func (o *order) restores() *nodeapi.Snapshot { return cmp.Or(o.resumeFrom, o.start) }

// constrained says whether some nodes of the pool may be of no use to the order.
func (o *order) constrained() bool { return o.restores() != nil || len(o.volumes) > 0 }

// misfit says why m cannot take the order, or returns nil. It needs fleet.mu.
func (o *order) misfit(m *member, share nodeapi.Pool) error {
	if from := o.restores(); from != nil {
		if err := from.Fits(share.Shape, o.request.Volumes); err != nil {
			return err
		}
		if !slices.Contains(m.status.Builds, from.Needs.Build) {
			return api.Errorf(api.CodeUnsatisfiable,
				"no node of pool %q has build %s, which the snapshot needs: the same programs of its runtime, and the same CPU features", share.Name, from.Needs.Build)
		}
	}
	switch store := m.status.VolumeStore; {
	case len(o.volumes) == 0:
	case store == "" && o.volumeStore == "":
		return api.Errorf(api.CodeUnsatisfiable, "volumes: no node of pool %q has a volume_dir in its plugin's config", share.Name)
	case o.volumeStore != "" && store != o.volumeStore:
		return api.Errorf(api.CodeUnsatisfiable, "volumes: no node of pool %q has the volume_dir that holds them", share.Name)
	}
	return nil
}

// checkFit refuses an order for which too few of the pool's slots would ever do. While a node of the
// pool has not been heard from, the order is worth a wait.
func (a *Allocator) checkFit(ctx context.Context, o *order) error {
	if !o.constrained() || a.fleet.misfit(o) == nil {
		return nil
	}
	a.fleet.catchUp(ctx)
	pools, err := a.ledger.Pools.List(ctx)
	if err != nil {
		return err
	}
	for _, p := range pools {
		if p.Name == o.request.Pool && !a.fleet.hasHeard(p.Name, p.Nodes) {
			return nil
		}
	}
	return a.fleet.misfit(o)
}

func (f *fleet) misfit(o *order) (why error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	slots := 0
	for m, share := range f.pool(o.request.Pool).shares {
		if err := o.misfit(m, share); err != nil {
			why = err
		} else {
			slots += share.Slots
		}
	}
	switch {
	case slots >= o.count || why == nil:
		return nil
	case slots > 0:
		return api.Errorf(api.CodeUnsatisfiable, "count is %d, but only %d slots of pool %q can take these leases", o.count, slots, o.request.Pool)
	}
	return why
}
