package ledger_test

import (
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// A Consul server that has just been elected answers plain reads before it has replayed its log.
// A node that believed it would kill every lease.
func TestNoReadSeesThePastWhileConsulStarts(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), toolchaintest.Consul(t)
	l, err := ledger.Open(ledger.Config{Address: server.Addr})
	require.NoError(t, err)
	for i := range 40 {
		require.NoError(t, l.Grants.Commit(ctx, newGrant(fmt.Sprint("filler", i), 50)))
	}
	require.NoError(t, l.Nodes.Register(ctx, "n1", "127.0.0.1:1"))
	require.NoError(t, l.Pools.Claim(ctx, "pool", "t", "job", "n1"))
	require.NoError(t, l.Grants.Commit(ctx, newGrant("last", 1)))
	server.Stop()

	var readers sync.WaitGroup
	for name, read := range map[string]func() (found bool, err error){
		"a record": func() (bool, error) {
			_, err := l.Leases.Get(ctx, "last")
			if errors.Is(err, ledger.ErrNotFound) {
				return false, nil
			}
			return true, err
		},
		"a list": func() (bool, error) {
			pools, err := l.Pools.List(ctx)
			return len(pools) == 1, err
		},
		"a watch": func() (bool, error) {
			nodes, _, err := l.Nodes.List(ctx, 0)
			return len(nodes) == 1, err
		},
	} {
		readers.Go(func() {
			var found bool
			assert.Eventually(t, func() bool {
				var err error
				found, err = read()
				return err == nil
			}, 2*time.Minute, time.Millisecond)
			assert.True(t, found, name)
		})
	}
	server.Start()
	readers.Wait()
}
