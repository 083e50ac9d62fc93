package ledger_test

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func open(t *testing.T) (*ledger.Ledger, *consul.KV) {
	t.Parallel()
	addr := toolchaintest.Consul(t).Addr
	l, err := ledger.Open(ledger.Config{Address: addr})
	require.NoError(t, err)
	require.NoError(t, l.Nodes.Register(t.Context(), "n1", "127.0.0.1:1"))
	client, err := consul.NewClient(&consul.Config{Address: addr})
	require.NoError(t, err)
	return l, client.KV()
}

// newGrant returns a group if count is over one.
func newGrant(id string, count int) ledger.Grant {
	grant := ledger.Grant{ID: id, Group: count > 1, Tenant: "t", Key: id}
	for i := range count {
		lease := ledger.Lease{Tenant: "t", Epoch: 1, NodeID: "n1", Lease: api.Lease{ID: id, CreatedAt: time.Now(), State: api.StateRunning}}
		if grant.Group {
			lease.Group, lease.Lease.ID = id, fmt.Sprint(id, "x", i)
		}
		grant.Leases = append(grant.Leases, lease)
	}
	return grant
}

func count(t *testing.T, l *ledger.Ledger, within ledger.Range) (n int) {
	for _, err := range l.Leases.List(t.Context(), within) {
		require.NoError(t, err)
		n++
	}
	return n
}

// race runs calls at once, and returns their errors in order.
func race(calls ...func() error) []error {
	errs := make([]error, len(calls))
	var group sync.WaitGroup
	for i, call := range calls {
		group.Go(func() { errs[i] = call() })
	}
	group.Wait()
	return errs
}

// winner requires that one of errs is nil and that the others are lost, and returns that one's index.
func winner(t *testing.T, errs []error, lost error) int {
	won := slices.Index(errs, nil)
	require.GreaterOrEqual(t, won, 0, "%v", errs)
	for i, err := range errs {
		if i != won {
			require.ErrorIs(t, err, lost)
		}
	}
	return won
}

func requireNoKeys(t *testing.T, kv *consul.KV, prefix string) {
	keys, _, err := kv.Keys(prefix, "", nil)
	require.NoError(t, err)
	require.Empty(t, keys)
}
