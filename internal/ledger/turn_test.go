package ledger_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/ledger"
)

func TestATurnGoesWhenItIsEmptyOrHasLapsed(t *testing.T) {
	l, _ := open(t)
	ctx, now := t.Context(), time.Now()
	for allocator, until := range map[string]time.Time{"served": now.Add(time.Hour), "waiting": now.Add(time.Hour), "dead": now.Add(-time.Hour)} {
		require.NoError(t, l.Turns.Set(ctx, ledger.Turn{Allocator: allocator, Since: map[string]time.Time{"pool": now}, Until: until}))
	}
	turns, index, err := l.Turns.List(ctx, 0)
	require.NoError(t, err)
	require.Len(t, turns, 3)

	require.NoError(t, l.Turns.Set(ctx, ledger.Turn{Allocator: "served"}))
	require.NoError(t, l.Sweeper(nil).Sweep(ctx, now))
	turns, _, err = l.Turns.List(ctx, index)
	require.NoError(t, err)
	require.Len(t, turns, 1)
	require.Equal(t, "waiting", turns[0].Allocator)
}
