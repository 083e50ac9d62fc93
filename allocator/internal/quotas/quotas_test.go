package quotas

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestRoomIsHeldFromTheGateToTheCommit(t *testing.T) {
	ctx := t.Context()
	records, err := ledger.Open(ledger.Config{Address: toolchaintest.Consul(t).Addr})
	require.NoError(t, err)
	q := &Quotas{Ledger: records, Tenants: tenants.New(records), Leases: new(leases.Locator)}
	require.NoError(t, q.Tenants.Put(ctx, "acme", api.Quota{Leases: new(int64(1))}))
	claim := func() *Claim { return &Claim{Tenant: "acme", Count: 1} }
	book := func(c *Claim, id string) (bool, error) {
		return q.Book(ctx, c, ledger.Grant{ID: id, Leases: []ledger.Lease{{Epoch: 1, Lease: api.Lease{ID: id}}}})
	}

	first, second := claim(), claim()
	require.NoError(t, q.Await(ctx, first))
	require.Equal(t, api.CodeQuota, api.CodeOf(q.Await(ctx, second)))
	first.Cancel()
	require.NoError(t, q.Await(ctx, second))
	booked, err := book(second, "a")
	require.NoError(t, err)
	require.True(t, booked)
	second.Cancel()
	require.Equal(t, api.CodeQuota, api.CodeOf(q.Await(ctx, claim())), "the booking waits for its commit")
	_, err = book(claim(), "b")
	require.Equal(t, api.CodeQuota, api.CodeOf(err), "the booking decides, whatever the gate said")

	booked, err = book(&Claim{Tenant: "acme", Count: 1, Exempt: true}, "c")
	require.NoError(t, err)
	require.False(t, booked)
	booked, err = book(&Claim{Tenant: "acme", Count: 1, Counted: true}, "d")
	require.NoError(t, err)
	require.True(t, booked)

	require.NoError(t, q.Recount(ctx, "acme", "a", "d"))
	require.NoError(t, q.Await(ctx, claim()))
}
