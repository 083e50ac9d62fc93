package core

import (
	"context"

	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// Tenants returns this allocator's view of tenants and tokens.
func (a *Allocator) Tenants() *tenants.Directory { return a.tenants }

// followTenants pauses between queries, since Consul wakes one on an empty directory at every write beside it.
func (a *Allocator) followTenants(ctx context.Context) {
	var index uint64
	a.repeat(ctx, "follow tenants and tokens", func() (err error) {
		if index, err = a.tenants.Follow(ctx, index); err != nil {
			return err
		}
		return clock.Sleep(ctx, a.config.RetryEvery)
	})
}

func (c cluster) Quota(ctx context.Context, tenant string) (api.Quota, error) {
	return c.tenants.Quota(ctx, tenant)
}

// PutTenant makes a tenant, or replaces its quota. What it holds beyond a new quota, it keeps.
func (a *Allocator) PutTenant(ctx context.Context, name string, quota api.Quota) (api.Tenant, error) {
	err := a.tenants.Put(ctx, name, quota)
	if err == nil && quota.Leases != nil {
		err = a.audit(ctx, name)
	}
	return api.Tenant{Name: name, Quota: quota}, err
}

// Tenant describes a tenant, with what it uses.
func (a *Allocator) Tenant(ctx context.Context, name string) (api.Tenant, error) {
	tenant, err := a.tenants.Get(ctx, name)
	if err != nil {
		return tenant, err
	}
	seated, err := a.seated(ctx, name)
	if err != nil {
		return tenant, err
	}
	volumes, err := a.ledger.Volumes.List(ctx, name)
	if err != nil {
		return tenant, err
	}
	tenant.Used = &api.Used{Volumes: int64(len(volumes))}
	for _, lease := range a.current(ctx, seated[name]) {
		if keepsSeat(lease) {
			tenant.Used.Leases++
		}
	}
	tenant.Used.StorageBytes, err = a.templates.Storage(ctx, name)
	return tenant, err
}

// DeleteTenant deletes a tenant that has no leases and no volumes, with its tokens, templates and snapshots.
func (a *Allocator) DeleteTenant(ctx context.Context, name string) error {
	if name == api.DefaultTenant {
		return api.Errorf(api.CodeInvalid, "the tenant %q is the operator's, and cannot be deleted", name)
	}
	if _, err := a.tenants.Get(ctx, name); err != nil {
		return err
	}
	live := []api.State{api.StateRunning, api.StateFailed, api.StatePaused}
	list, err := a.List(ctx, name, Filter{States: live, Limit: 1})
	if err != nil {
		return err
	}
	if len(list.Leases) > 0 {
		return api.Errorf(api.CodeConflict, "tenant %q still has leases, such as %s; release them with a token of that tenant", name, list.Leases[0].ID)
	}
	volumes, err := a.ledger.Volumes.List(ctx, name)
	if err != nil {
		return err
	}
	if len(volumes) > 0 {
		return api.Errorf(api.CodeConflict, "tenant %q still has volumes, such as %q; delete them with a token of that tenant", name, volumes[0].Name)
	}
	for record, err := range a.ledger.Snapshots.List(ctx, "") {
		if err == nil && record.Tenant == name && record.Visible() {
			err = a.DeleteSnapshot(ctx, name, record.Snapshot.ID)
		}
		if err != nil {
			return err
		}
	}
	return a.tenants.Delete(ctx, name)
}

// checkNewVolume refuses a volume that does not exist yet, if its tenant has no room for it and others more.
func (a *Allocator) checkNewVolume(ctx context.Context, v ledger.Volume, others int) error {
	quota, err := a.tenants.Quota(ctx, v.Tenant)
	if err != nil || quota.Volumes == nil || v.Exists() {
		return err
	}
	volumes, err := a.ledger.Volumes.List(ctx, v.Tenant)
	if err == nil && int64(len(volumes)+others) >= *quota.Volumes {
		err = api.Errorf(api.CodeQuota, "tenant %q may have %d volumes, which leaves no room for %q; delete one, or have the operator raise the quota",
			v.Tenant, *quota.Volumes, v.Volume.Name)
	}
	return err
}
