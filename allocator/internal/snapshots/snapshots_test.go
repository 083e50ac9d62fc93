package snapshots

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestSnapshots(t *testing.T) {
	ctx := t.Context()
	records, err := ledger.Open(ledger.Config{Address: toolchaintest.Consul(t).Addr})
	require.NoError(t, err)
	s := &Snapshots{Records: records.Snapshots}
	add := func(t *testing.T, tenant string, snapshot api.Snapshot, hidden bool) {
		require.NoError(t, records.Snapshots.Add(ctx, tenant, nodeapi.Snapshot{Snapshot: snapshot, Hidden: hidden}, 0))
	}

	t.Run("a tenant can neither find nor delete another's", func(t *testing.T) {
		add(t, "owner", api.Snapshot{ID: "owned", Name: "best"}, false)
		for _, ref := range []string{"owned", "best"} {
			_, err := s.Get(ctx, "other", ref)
			require.Equal(t, api.NoSuchSnapshot(ref), err)
			require.NoError(t, s.Delete(ctx, "other", ref))
			found, err := s.Get(ctx, "owner", ref)
			require.NoError(t, err)
			require.Equal(t, "owned", found.ID)
		}
	})

	t.Run("a deleted one is still there for its leases", func(t *testing.T) {
		add(t, "acme", api.Snapshot{ID: "deleted"}, false)
		for range 2 {
			require.NoError(t, s.Delete(ctx, "acme", "deleted"))
		}
		_, err := s.Get(ctx, "acme", "deleted")
		require.Equal(t, api.CodeNotFound, api.CodeOf(err))
		found, err := s.OfLease(ctx, "deleted")
		require.NoError(t, err)
		require.Equal(t, "deleted", found.ID)
	})

	t.Run("a lease may have none, but a missing record is the platform's fault", func(t *testing.T) {
		found, err := s.OfLease(ctx, "")
		require.NoError(t, err)
		require.Nil(t, found)
		_, err = s.OfLease(ctx, "missing")
		var refusal *api.Error
		require.ErrorAs(t, err, &refusal)
		require.Equal(t, api.CodeUnsatisfiable, refusal.Code)
		require.Equal(t, api.FaultPlatform, refusal.Fault)
	})

	t.Run("a page has only what its tenant can see", func(t *testing.T) {
		add(t, "lister", api.Snapshot{ID: "s1", Lease: "a"}, false)
		add(t, "lister", api.Snapshot{ID: "s2", Lease: "a"}, true)
		add(t, "other", api.Snapshot{ID: "s3", Lease: "a"}, false)
		add(t, "lister", api.Snapshot{ID: "s4", Lease: "b"}, false)
		add(t, "lister", api.Snapshot{ID: "s5", Lease: "a"}, false)
		requirePage := func(lease, after, next string, want ...string) {
			t.Helper()
			list, err := s.List(ctx, "lister", lease, after, 2)
			require.NoError(t, err)
			var ids []string
			for _, snapshot := range list.Snapshots {
				ids = append(ids, snapshot.ID)
			}
			require.Equal(t, want, ids)
			require.Equal(t, next, list.Next)
		}
		requirePage("", "", "s4", "s1", "s4")
		requirePage("", "s4", "", "s5")
		requirePage("a", "", "", "s1", "s5")
	})
}
