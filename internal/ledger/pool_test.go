package ledger_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/ledger"
)

func TestAnElasticPoolKeepsItsNameWithNoNode(t *testing.T) {
	l, _ := open(t)
	ctx, pools := t.Context(), l.Pools
	own := ledger.Elastic{Tenant: "t", Name: "p", Job: "own"}
	rival := ledger.Elastic{Tenant: "t", Name: "p", Job: "rival"}
	require.NoError(t, pools.SetElastic(ctx, own))
	require.NoError(t, pools.RemoveElastic(ctx, rival))
	require.ErrorIs(t, pools.SetElastic(ctx, rival), ledger.ErrPoolTaken)
	require.ErrorIs(t, pools.Claim(ctx, "p", "t", "rival", "n1"), ledger.ErrPoolTaken)

	require.NoError(t, pools.Claim(ctx, "p", "t", "own", "n1"))
	require.NoError(t, pools.RemoveElastic(ctx, own))
	require.ErrorIs(t, pools.SetElastic(ctx, rival), ledger.ErrPoolTaken, "a node still claims it")
	require.NoError(t, pools.Release(ctx, "p", "n1"))
	require.NoError(t, pools.SetElastic(ctx, rival))
	listed, _, err := pools.ListElastic(ctx, 0)
	require.NoError(t, err)
	require.Len(t, listed, 1)
	require.Equal(t, "rival", listed[0].Job)
}
