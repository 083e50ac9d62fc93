package volumes

import (
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/allocator/internal/pools"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestVolumes(t *testing.T) {
	ctx, logger := t.Context(), hclog.NewNullLogger()
	records, err := ledger.Open(ledger.Config{Address: toolchaintest.Consul(t).Addr})
	require.NoError(t, err)
	slots := pools.NewScheduler()
	nodes := fleet.New(records, nil, slots, loop.Runner{Log: logger, RetryEvery: 10 * time.Millisecond})
	var running sync.WaitGroup
	running.Go(func() { nodes.Run(ctx) })
	t.Cleanup(running.Wait)
	vs := &Volumes{
		Ledger: records, Tenants: tenants.New(records), Fleet: nodes, Scheduler: slots, Log: logger,
		Leases: &leases.Locator{Fleet: nodes, Ledger: records, Log: logger},
	}
	// mount records a lease with a volume. It is a paused one, which keeps its claims and needs no node.
	mount := func(t *testing.T, tenant, store string, m api.VolumeMount) string {
		id, request := api.NewID(), api.LeaseRequest{Volumes: []api.VolumeMount{m}}
		found, err := vs.Find(ctx, tenant, request.Volumes, 1, false)
		require.NoError(t, err)
		require.Len(t, found.Claims, 1)
		found.Claims[0].Store = store
		record := ledger.Lease{Tenant: tenant, Epoch: 1, Request: request, Lease: api.Lease{ID: id, State: api.StatePaused}}
		require.NoError(t, records.Grants.Commit(ctx, ledger.Grant{ID: id, Tenant: tenant, Leases: []ledger.Lease{record}, Claims: found.Claims}))
		return id
	}
	refusal := func(tenant string, count int, mounts ...api.VolumeMount) api.Code {
		_, err := vs.Find(ctx, tenant, mounts, count, false)
		return api.CodeOf(err)
	}
	write, read := api.VolumeMount{Name: "data"}, api.VolumeMount{Name: "data", ReadOnly: true}

	t.Run("a volume has one writer or many readers", func(t *testing.T) {
		require.Equal(t, api.CodeNotFound, refusal("acme", 1, read), "only a writer makes a volume")
		require.Equal(t, api.CodeInvalid, refusal("acme", 2, write))
		writer := mount(t, "acme", "disk", write)
		require.Equal(t, api.CodeConflict, refusal("acme", 1, write))
		require.Equal(t, api.CodeConflict, refusal("acme", 1, read))
		kept, err := vs.Find(ctx, "acme", []api.VolumeMount{write}, 1, true)
		require.NoError(t, err, "a lease that is placed again does not conflict with itself")
		require.Empty(t, kept.Claims)
		require.Equal(t, "disk", kept.Store)
		require.NoError(t, vs.Leases.Release(ctx, "acme", writer))

		for _, reader := range []string{mount(t, "acme", "disk", read), mount(t, "acme", "disk", read)} {
			require.Equal(t, api.CodeConflict, refusal("acme", 1, write))
			require.Equal(t, api.CodeConflict, api.CodeOf(vs.Delete(ctx, "acme", "data")))
			require.NoError(t, vs.Leases.Release(ctx, "acme", reader))
		}
		require.NoError(t, vs.Delete(ctx, "acme", "data"))
		_, err = vs.Get(ctx, "acme", "data")
		require.Equal(t, api.CodeNotFound, api.CodeOf(err))
	})

	t.Run("each tenant has its own names", func(t *testing.T) {
		mount(t, "owner", "disk", write)
		require.Equal(t, api.CodeNotFound, refusal("other", 1, read))
		require.NoError(t, vs.Delete(ctx, "other", "data"))
		_, err := vs.Get(ctx, "owner", "data")
		require.NoError(t, err)
		mount(t, "other", "disk", write)
	})

	t.Run("no lease can have volumes from two stores", func(t *testing.T) {
		here, there := api.VolumeMount{Name: "here"}, api.VolumeMount{Name: "there"}
		require.NoError(t, vs.Leases.Release(ctx, "split", mount(t, "split", "one", here)))
		require.NoError(t, vs.Leases.Release(ctx, "split", mount(t, "split", "two", there)))
		require.Equal(t, api.CodeUnsatisfiable, refusal("split", 1, here, there))
	})

	t.Run("the quota counts the volumes that a lease would make", func(t *testing.T) {
		require.NoError(t, vs.Tenants.Put(ctx, "small", api.Quota{Volumes: new(int64(1))}))
		require.Equal(t, api.CodeQuota, refusal("small", 1, write, api.VolumeMount{Name: "more"}))
		for range 2 {
			_, err := vs.Create(ctx, "small", "data")
			require.NoError(t, err)
		}
		_, err := vs.Create(ctx, "small", "more")
		require.Equal(t, api.CodeQuota, api.CodeOf(err))
	})
}
