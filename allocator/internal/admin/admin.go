// Package admin changes, describes and deletes a tenant together with all that it owns.
package admin

import (
	"context"
	"math"

	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/quotas"
	"github.com/paddock-rl/paddock/allocator/internal/snapshots"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/allocator/internal/volumes"
	"github.com/paddock-rl/paddock/api"
)

// Tenants is the operator's calls on tenants. It has no state of its own.
type Tenants struct {
	Directory *tenants.Directory
	Quotas    *quotas.Quotas
	Leases    *leases.Locator
	Volumes   *volumes.Volumes
	Snapshots *snapshots.Snapshots
	Catalog   *templates.Catalog
}

// Put makes a tenant, or replaces its quota. What it holds beyond a new quota, it keeps.
func (t *Tenants) Put(ctx context.Context, name string, quota api.Quota) (api.Tenant, error) {
	err := t.Directory.Put(ctx, name, quota)
	if err == nil && quota.Leases != nil {
		err = t.Quotas.Audit(ctx, name)
	}
	return api.Tenant{Name: name, Quota: quota}, err
}

// Describe returns a tenant, with what it uses.
func (t *Tenants) Describe(ctx context.Context, name string) (api.Tenant, error) {
	tenant, err := t.Directory.Get(ctx, name)
	if err != nil {
		return tenant, err
	}
	owned, err := t.Volumes.List(ctx, name)
	if err != nil {
		return tenant, err
	}
	tenant.Used = &api.Used{Volumes: int64(len(owned))}
	if tenant.Used.Leases, err = t.Quotas.Used(ctx, name); err != nil {
		return tenant, err
	}
	tenant.Used.StorageBytes, err = t.Catalog.Storage(ctx, name)
	return tenant, err
}

// Delete deletes a tenant that has no leases and no volumes, with its tokens, templates and snapshots.
func (t *Tenants) Delete(ctx context.Context, name string) error {
	if name == api.DefaultTenant {
		return api.Errorf(api.CodeInvalid, "the tenant %q is the operator's, and cannot be deleted", name)
	}
	if _, err := t.Directory.Get(ctx, name); err != nil {
		return err
	}
	live, err := t.Leases.List(ctx, name, leases.Filter{States: []api.State{api.StateRunning, api.StateFailed, api.StatePaused}, Limit: 1})
	if err != nil {
		return err
	}
	if len(live.Leases) > 0 {
		return api.Errorf(api.CodeConflict, "tenant %q still has leases, such as %s; release them with a token of that tenant", name, live.Leases[0].ID)
	}
	owned, err := t.Volumes.List(ctx, name)
	if err != nil {
		return err
	}
	if len(owned) > 0 {
		return api.Errorf(api.CodeConflict, "tenant %q still has volumes, such as %q; delete them with a token of that tenant", name, owned[0].Name)
	}
	all, err := t.Snapshots.List(ctx, name, "", "", math.MaxInt)
	if err != nil {
		return err
	}
	for _, snapshot := range all.Snapshots {
		if err := t.Snapshots.Delete(ctx, name, snapshot.ID); err != nil {
			return err
		}
	}
	return t.Directory.Delete(ctx, name)
}
