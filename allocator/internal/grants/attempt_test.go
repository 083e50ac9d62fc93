package grants

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/pools"
	"github.com/paddock-rl/paddock/allocator/internal/volumes"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/lifecycle"
)

func TestAGroupIsSpreadOverItsShares(t *testing.T) {
	r := newRequest("acme", "key", api.LeaseRequest{}, 3)
	shares := []pools.Share{{Node: &fleet.Node{ID: "a"}, Count: 2}, {Node: &fleet.Node{ID: "b"}, Count: 1}}
	grant := new(Granter).newAttempt(r, volumes.Mounts{}, shares).grant
	ids := map[string]bool{grant.ID: true}
	for i, record := range grant.Leases {
		ids[record.Lease.ID] = true
		require.Equal(t, []string{"a", "a", "b"}[i], record.NodeID)
		require.Equal(t, grant.ID, record.Group)
		require.Equal(t, api.DefaultPoolOf("acme"), record.Lease.Pool)
	}
	require.Len(t, ids, 4)
}

func TestALeaseThatIsPlacedAgainKeepsItsIDAndDropsItsCause(t *testing.T) {
	view, err := lifecycle.Apply(api.Lease{ID: "id", State: api.StateRunning}, lifecycle.RollBack, "", "lost")
	require.NoError(t, err)
	r := request{lease: api.LeaseRequest{Pool: "other"}, paused: &ledger.Lease{Epoch: 1, Lease: view}}
	require.Equal(t, ledger.Lease{
		Epoch: 2, Resumed: "grant", Request: r.lease, Lease: api.Lease{ID: "id", State: api.StateRunning, Pool: "other"},
	}, r.record("grant"))
}
