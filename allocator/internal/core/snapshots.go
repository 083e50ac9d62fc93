package core

import (
	"cmp"
	"context"
	"errors"
	"maps"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Snapshot returns a tenant's snapshot by its id or name.
func (a *Allocator) Snapshot(ctx context.Context, tenant, ref string) (nodeapi.Snapshot, error) {
	found, err := a.ledger.Snapshots.Find(ctx, tenant, ref)
	if errors.Is(err, ledger.ErrNotFound) {
		err = api.NoSuchSnapshot(ref)
	}
	return found, err
}

// Snapshots returns a page of a tenant's snapshots in the order of their creation: all, or those of one lease.
func (a *Allocator) Snapshots(ctx context.Context, tenant, lease, after string, limit int) (api.SnapshotList, error) {
	list := api.SnapshotList{Snapshots: []api.Snapshot{}}
	for record, err := range a.ledger.Snapshots.List(ctx, after) {
		if err != nil {
			return api.SnapshotList{}, err
		}
		if record.Tenant != tenant || !record.Visible() || lease != "" && record.Snapshot.Lease != lease {
			continue
		}
		if len(list.Snapshots) == limit {
			list.Next = list.Snapshots[limit-1].ID
			break
		}
		list.Snapshots = append(list.Snapshots, record.Snapshot.Snapshot)
	}
	return list, nil
}

// DeleteSnapshot takes a snapshot from callers' sight. Leases that started from it can still reset to it.
func (a *Allocator) DeleteSnapshot(ctx context.Context, tenant, ref string) error {
	found, err := a.ledger.Snapshots.Find(ctx, tenant, ref)
	if err == nil {
		err = a.ledger.Snapshots.Delete(ctx, found.ID)
	}
	if errors.Is(err, ledger.ErrNotFound) {
		return nil
	}
	return err
}

// findStart fills in an order whose request names a snapshot.
func (a *Allocator) findStart(ctx context.Context, o *order) error {
	start, err := a.Snapshot(ctx, o.key.Tenant, o.request.Snapshot)
	if err != nil {
		return err
	}
	env := map[string]string{}
	maps.Copy(env, start.Env)
	maps.Copy(env, o.request.Env)
	r := &o.request
	r.Snapshot, r.Pool, r.Env = start.ID, cmp.Or(r.Pool, start.Pool), env
	if r.Volumes == nil {
		r.Volumes = start.Volumes
		for _, mount := range r.Volumes { // a writer would make a deleted one anew, empty
			if _, err := a.Volume(ctx, o.key.Tenant, mount.Name); err != nil {
				return err
			}
		}
	}
	o.startFrom(start)
	return nil
}

func (o *order) startFrom(start nodeapi.Snapshot) {
	o.start, o.request.Template, o.digest = &start, start.Template, start.TemplateDigest
}

// Fork grants leases that start from one snapshot of a lease, on its node as far as that has room.
func (a *Allocator) Fork(ctx context.Context, tenant, key, id string, request api.ForkRequest) (api.Group, error) {
	o := &order{
		request: api.LeaseRequest{WaitSeconds: request.WaitSeconds}, count: request.Count, group: true,
		key: ledger.Key{Tenant: tenant, Text: key}, asked: []any{id, request},
	}
	o.prepare = func(ctx context.Context) error { return a.snapshotParent(ctx, o, id, request) }
	group, err := a.acquire(ctx, o)
	if o.start != nil { // the wait for slots is over
		_ = a.ledger.Snapshots.Release(context.WithoutCancel(ctx), o.start.ID) // else it only stays longer
	}
	if o.start != nil && err == nil {
		a.noteChildren(tenant, id, o.start.ID, group)
	}
	return group, err
}

// snapshotParent fills in the order of a fork. The snapshot is of the moment of the call, however
// long the children then wait for slots.
func (a *Allocator) snapshotParent(ctx context.Context, o *order, id string, request api.ForkRequest) error {
	parent, err := a.awake(ctx, o.key.Tenant, id)
	if err != nil {
		return err
	}
	target, err := a.locate(ctx, parent)
	if err != nil {
		return err
	}
	child := parent.Request
	if api.Writes(child.Volumes) {
		return api.Errorf(api.CodeConflict, "lease %s has a writable volume, which no second lease can have, so it cannot be forked", id)
	}
	child.Snapshot, child.Egress, child.WaitSeconds = "", nil, request.WaitSeconds
	child.TTLSeconds = cmp.Or(request.TTLSeconds, child.TTLSeconds)
	if request.Labels != nil {
		child.Labels = request.Labels
	}
	if _, err := a.admit(ctx, child.Pool, o.count+1); api.CodeOf(err) == api.CodeUnsatisfiable {
		return api.Errorf(api.CodeUnsatisfiable, "count is %d, but pool %q has %d slots and the parent holds one",
			o.count, child.Pool, a.fleet.summary(child.Pool).Capacity())
	}

	call, cancel := target.Bind(ctx)
	defer cancel()
	start, err := target.Node().Fork(call, nodeapi.ForkRequest{
		Lease: target.Route, Remote: a.fleet.freeOn(target.member, child.Pool) < o.count,
		Keep: api.Duration(request.WaitSeconds, api.DefaultWait) + a.config.LoadTimeout, DropConnections: request.DropConnections,
	})
	if err == nil {
		o.request = child
		o.startFrom(start)
	}
	return err
}

func (f *fleet) freeOn(m *member, pool string) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.pool(pool).shares[m].Free
}
