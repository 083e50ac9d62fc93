package ledger_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
)

func TestOnlyARegisteredNodeIsListedAndPasses(t *testing.T) {
	l, _ := open(t)
	ctx := t.Context()
	require.Error(t, l.Nodes.Register(ctx, "n2", "127.0.0.1:port"))
	require.Error(t, l.Nodes.Heartbeat(ctx, "n2"))
	lost, err := l.Nodes.Lost(ctx, "n2")
	require.NoError(t, err)
	require.True(t, lost)

	nodes, _, err := l.Nodes.List(ctx, 0)
	require.NoError(t, err)
	require.Equal(t, []ledger.Node{{Version: ledger.Version, Tenant: api.DefaultTenant, ID: "n1", Addr: "127.0.0.1:1"}}, nodes)
	require.Eventually(t, func() bool {
		err := l.Nodes.Heartbeat(ctx, "n1")
		passing, _ := l.Nodes.Passing(ctx)
		return err == nil && len(passing) == 1 && passing["n1"]
	}, 2*time.Minute, 10*time.Millisecond)
}
