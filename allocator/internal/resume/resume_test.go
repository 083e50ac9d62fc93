package resume

import (
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/grants"
	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/allocator/internal/snapshots"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// Consul has no record of these leases' snapshot, so every attempt to place one fails before it needs a node.
func TestLeasesWithoutASlot(t *testing.T) {
	ctx := t.Context()
	records, err := ledger.Open(ledger.Config{Address: toolchaintest.Consul(t).Addr})
	require.NoError(t, err)
	r := &Resumer{
		Ledger: records, Leases: &leases.Locator{Ledger: records}, Loop: loop.Runner{Log: hclog.NewNullLogger()}, MoveWait: time.Hour,
		Grants: &grants.Granter{Snapshots: &snapshots.Snapshots{Records: records.Snapshots}},
	}
	// after records a lease that ran until event, and returns its id.
	after := func(t *testing.T, event lifecycle.Event) string {
		running := api.Lease{ID: api.NewID(), State: api.StateRunning, ExpiresAt: time.Now().Add(time.Hour)}
		view, err := lifecycle.Apply(running, event, "", "")
		require.NoError(t, err)
		record := ledger.Lease{Tenant: "acme", Epoch: 1, Lease: view, ResumeKey: "last", Saved: &nodeapi.Saved{Snapshot: "missing", TTL: time.Hour}}
		require.NoError(t, records.Grants.Commit(ctx, ledger.Grant{ID: view.ID, Tenant: "acme", Leases: []ledger.Lease{record}}))
		return view.ID
	}
	read := func(t *testing.T, id string) ledger.Lease {
		record, err := records.Leases.Get(ctx, id)
		require.NoError(t, err)
		return record
	}

	t.Run("a renewal sets the TTL of a moving lease, though it finds no slot", func(t *testing.T) {
		id, began := after(t, lifecycle.Move), time.Now()
		lease, err := r.RenewMoving(ctx, "acme", id, api.RenewRequest{TTLSeconds: new(7200.0)})
		require.NoError(t, err)
		require.True(t, lease.Moving())
		require.WithinRange(t, lease.ExpiresAt, began.Add(2*time.Hour), time.Now().Add(2*time.Hour))
	})

	t.Run("a pause stops the TTL of a moving lease, and no call wakes it", func(t *testing.T) {
		id := after(t, lifecycle.Move)
		lease, err := r.PauseMoving(ctx, "acme", id, api.PauseRequest{})
		require.NoError(t, err)
		require.Zero(t, lease.ExpiresAt)
		require.NoError(t, r.Wake(ctx, "acme", id))
		_, err = r.RenewMoving(ctx, "acme", id, api.RenewRequest{})
		require.ErrorIs(t, err, ledger.ErrNotMoving)
		require.Equal(t, lifecycle.Paused, read(t, id).Phase())
	})

	t.Run("a moving lease ends as drained if no slot can take it, or if it is abandoned", func(t *testing.T) {
		woken, abandoned := after(t, lifecycle.Move), after(t, lifecycle.Move)
		require.NoError(t, r.Wake(ctx, "acme", woken))
		require.Equal(t, api.CodeLeaseEnded, api.CodeOf(r.Abandon(ctx, "acme", abandoned, "it must not move")))
		for _, id := range []string{woken, abandoned} {
			record := read(t, id)
			require.Equal(t, lifecycle.Ended, record.Phase())
			require.Equal(t, api.ReasonDrained, record.Lease.Reason)
		}
	})

	t.Run("the repeat of a resume does not acknowledge a later rollback", func(t *testing.T) {
		id := after(t, lifecycle.RollBack)
		_, err := r.Resume(ctx, "acme", "last", id, api.ResumeRequest{})
		require.Equal(t, api.CodeRolledBack, api.CodeOf(err))
		_, err = r.Resume(ctx, "acme", "new", id, api.ResumeRequest{})
		require.Equal(t, api.CodeUnsatisfiable, api.CodeOf(err), "a new key gets as far as the snapshot")
		require.Equal(t, lifecycle.RolledBack, read(t, id).Phase())
	})

	t.Run("another tenant changes nothing", func(t *testing.T) {
		id := after(t, lifecycle.Move)
		before := read(t, id)
		_, resumed := r.Resume(ctx, "other", "", id, api.ResumeRequest{})
		_, renewed := r.RenewMoving(ctx, "other", id, api.RenewRequest{})
		_, paused := r.PauseMoving(ctx, "other", id, api.PauseRequest{})
		for _, err := range []error{resumed, renewed, paused, r.Wake(ctx, "other", id), r.Abandon(ctx, "other", id, "")} {
			require.Equal(t, api.CodeNotFound, api.CodeOf(err))
		}
		require.Equal(t, before, read(t, id))
	})
}
