package ledger_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
)

func TestDeletingATenantLeavesOnlyTheOthersRecords(t *testing.T) {
	l, kv := open(t)
	ctx := t.Context()
	require.ErrorIs(t, l.Tenants.AddToken(ctx, api.Token{Tenant: "t", ID: "id"}, "hash"), ledger.ErrNotFound)
	for _, tenant := range []string{"t", "tt"} {
		_, err := l.E2B.SetBuild(ctx, "", ledger.E2BBuild{Tenant: tenant, ID: "id"})
		require.NoError(t, errors.Join(err,
			l.Tenants.Put(ctx, tenant, api.Quota{}),
			l.Tenants.AddToken(ctx, api.Token{Tenant: tenant, ID: "id", Secret: "secret"}, "hash"),
			l.Templates.SetDigest(ctx, tenant, "name", "digest"),
			l.Layers.Put(ctx, tenant, false, api.Layer{Digest: "digest"}),
			l.Builds.SetStep(ctx, tenant, "key", "digest"),
			l.Builds.SetOutcome(ctx, tenant, "key", ledger.Outcome{}),
			l.E2B.SetFiles(ctx, tenant, "hash", "digest"),
			l.Quotas.Book(ctx, ledger.Booking{Tenant: tenant, Grant: "grant", Leases: []string{"a"}}, 1),
		))
	}
	require.NoError(t, l.Tenants.Delete(ctx, "t"))
	keys, _, err := kv.Keys("", "", nil)
	require.NoError(t, err)
	require.ElementsMatch(t, []string{
		"paddock/nodes/n1=", "paddock/access/tenants/tt=", "paddock/access/tokens/tt/id=", "paddock/templates/tt/name=",
		"paddock/layers/tt/digest=", "paddock/steps/tt/key=", "paddock/builds/tt/key=", "paddock/e2b/builds/tt/id=",
		"paddock/e2b/files/tt/hash=", "paddock/seats/tt/tally=", "paddock/seats/tt/bookings/grant=",
	}, keys)

	records, _, err := l.Tenants.List(ctx, 0)
	require.NoError(t, err)
	require.Len(t, records, 2)
	require.Empty(t, records[1].Token.Secret)
}
