package admin

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/quotas"
	"github.com/paddock-rl/paddock/allocator/internal/snapshots"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/allocator/internal/volumes"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestTenants(t *testing.T) {
	ctx := t.Context()
	records, err := ledger.Open(ledger.Config{Address: toolchaintest.Consul(t).Addr})
	require.NoError(t, err)
	directory, locator := tenants.New(records), &leases.Locator{Ledger: records}
	admin := &Tenants{
		Directory: directory,
		Leases:    locator,
		Quotas:    &quotas.Quotas{Ledger: records, Tenants: directory, Leases: locator},
		Volumes:   &volumes.Volumes{Ledger: records, Tenants: directory},
		Snapshots: &snapshots.Snapshots{Records: records.Snapshots},
		Catalog:   templates.NewCatalog(templates.Config{}, records, directory),
	}
	// create makes a tenant with a lease, a volume and a snapshot, all of the tenant's name.
	// The lease is moving, so it counts against a quota and needs no node.
	create := func(t *testing.T, name string) {
		_, err := admin.Put(ctx, name, api.Quota{})
		require.NoError(t, err)
		record := ledger.Lease{Tenant: name, Epoch: 1, Lease: api.Lease{ID: name, State: api.StatePaused, Reason: api.ReasonDrained}}
		require.NoError(t, records.Grants.Commit(ctx, ledger.Grant{ID: name, Tenant: name, Leases: []ledger.Lease{record}}))
		_, err = admin.Volumes.Create(ctx, name, name)
		require.NoError(t, err)
		require.NoError(t, records.Snapshots.Add(ctx, name, nodeapi.Snapshot{Snapshot: api.Snapshot{ID: name, Bytes: 100}}, 0))
	}
	create(t, "bystander")
	requireUntouched := func(t *testing.T, name string) {
		t.Helper()
		tenant, err := admin.Describe(ctx, name)
		require.NoError(t, err)
		require.Equal(t, &api.Used{Leases: 1, Volumes: 1, StorageBytes: 100}, tenant.Used)
	}

	t.Run("a new quota counts the leases that came before it", func(t *testing.T) {
		create(t, "limited")
		_, err := admin.Put(ctx, "limited", api.Quota{Leases: new(int64(1))})
		require.NoError(t, err)
		require.Equal(t, api.CodeQuota, api.CodeOf(admin.Quotas.Await(ctx, &quotas.Claim{Tenant: "limited", Count: 1})))
		requireUntouched(t, "limited")
	})

	t.Run("leases and volumes hold up a deletion, and snapshots go with it", func(t *testing.T) {
		create(t, "acme")
		require.ErrorContains(t, admin.Delete(ctx, "acme"), "still has leases")
		requireUntouched(t, "acme")
		require.NoError(t, locator.Release(ctx, "acme", "acme"))
		require.ErrorContains(t, admin.Delete(ctx, "acme"), "still has volumes")
		volume, err := records.Volumes.Get(ctx, "acme", "acme")
		require.NoError(t, err)
		require.NoError(t, records.Volumes.Delete(ctx, volume))

		require.NoError(t, admin.Delete(ctx, "acme"))
		require.Equal(t, api.CodeNotFound, api.CodeOf(admin.Delete(ctx, "acme")))
		_, err = admin.Snapshots.Get(ctx, "acme", "acme")
		require.Equal(t, api.CodeNotFound, api.CodeOf(err))
		requireUntouched(t, "bystander")
	})

	t.Run("the default tenant cannot be deleted", func(t *testing.T) {
		require.Equal(t, api.CodeInvalid, api.CodeOf(admin.Delete(ctx, api.DefaultTenant)))
	})
}
