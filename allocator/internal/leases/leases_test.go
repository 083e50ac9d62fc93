package leases

import (
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestLeases(t *testing.T) {
	ctx := t.Context()
	records, err := ledger.Open(ledger.Config{Address: toolchaintest.Consul(t).Addr})
	require.NoError(t, err)
	l := &Locator{Fleet: fleet.New(records, nil, nil, loop.Runner{}), Ledger: records, Log: hclog.NewNullLogger()}
	commit := func(t *testing.T, record ledger.Lease) {
		record.Epoch = 1
		require.NoError(t, records.Grants.Commit(ctx, ledger.Grant{ID: record.Lease.ID, Tenant: record.Tenant, Leases: []ledger.Lease{record}}))
	}
	paused := func(tenant, id string, labels map[string]string) ledger.Lease {
		return ledger.Lease{Tenant: tenant, Lease: api.Lease{ID: id, State: api.StatePaused, Labels: labels}}
	}
	requireAbsent := func(t *testing.T, tenant, id string, want lifecycle.Phase, reason api.Reason) {
		t.Helper()
		_, err := l.Route(ctx, tenant, id)
		lease, phase := AbsentPhase(err)
		require.Equal(t, want, phase, "%v", err)
		require.Equal(t, reason, lease.Reason)
	}

	t.Run("another tenant's lease reads the same as none", func(t *testing.T) {
		_, none := l.Route(ctx, "other", "owned")
		require.Equal(t, api.CodeNotFound, api.CodeOf(none))
		commit(t, paused("owner", "owned", nil))
		_, err := l.Route(ctx, "other", "owned")
		require.Equal(t, none, err)
		require.Equal(t, none, l.Release(ctx, "other", "owned"))
		requireAbsent(t, "owner", "owned", lifecycle.Paused, "")
	})

	t.Run("a lease that is paused past its limit ends when it is read", func(t *testing.T) {
		record := paused("acme", "overdue", nil)
		record.Lease.ExpiresAt = time.Now().Add(-time.Hour)
		commit(t, record)
		requireAbsent(t, "acme", "overdue", lifecycle.Ended, api.ReasonExpired)
	})

	t.Run("a lease on a lost node ends, unless it keeps checkpoints", func(t *testing.T) {
		record := ledger.Lease{Tenant: "acme", NodeID: "gone", Lease: api.Lease{ID: "plain", State: api.StateRunning}}
		commit(t, record)
		requireAbsent(t, "acme", "plain", lifecycle.Ended, api.ReasonNodeLost)
		record.Lease.ID, record.Request.Checkpoint = "saved", true
		commit(t, record)
		requireAbsent(t, "acme", "saved", lifecycle.RolledBack, api.ReasonNodeLost)
	})

	t.Run("a released lease no longer waits for a slot", func(t *testing.T) {
		commit(t, paused("acme", "waiting", nil))
		before, err := l.Record(ctx, "acme", "waiting")
		require.NoError(t, err)
		require.NoError(t, l.CheckWaiting(ctx, before))
		for range 2 {
			require.NoError(t, l.Release(ctx, "acme", "waiting"))
		}
		require.ErrorIs(t, l.CheckWaiting(ctx, before), ErrResumed)
	})

	t.Run("labels select among a tenant's own leases", func(t *testing.T) {
		run := map[string]string{"run": "7"}
		commit(t, paused("lister", "l1", run))
		commit(t, paused("other", "l2", run))
		commit(t, paused("lister", "l3", map[string]string{"run": "8"}))
		commit(t, paused("lister", "l4", run))
		requirePage := func(filter Filter, next string, want ...string) {
			t.Helper()
			list, err := l.List(ctx, "lister", filter)
			require.NoError(t, err)
			var ids []string
			for _, lease := range list.Leases {
				ids = append(ids, lease.ID)
			}
			require.Equal(t, want, ids)
			require.Equal(t, next, list.Next)
		}
		live := []api.State{api.StatePaused}
		requirePage(Filter{States: live, Labels: run, Limit: 1}, "l1", "l1")
		requirePage(Filter{States: live, Labels: run, Limit: 1, After: "l1"}, "", "l4")
		requirePage(Filter{States: live, Limit: 2, NewestFirst: true}, "l3", "l4", "l3")

		require.Equal(t, api.CodeInvalid, api.CodeOf(l.ReleaseLabelled(ctx, "lister", nil)))
		require.NoError(t, l.ReleaseLabelled(ctx, "lister", run))
		requirePage(Filter{States: live, Limit: 9}, "", "l3")
		requirePage(Filter{States: []api.State{api.StateEnded}, Limit: 9}, "", "l1", "l4")
		requireAbsent(t, "other", "l2", lifecycle.Paused, "")
	})
}
