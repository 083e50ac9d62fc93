package ledger_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
)

func TestLayersBelongToATenantUntilTheyAreUnused(t *testing.T) {
	l, _ := open(t)
	ctx := t.Context()
	layers := make([]api.Layer, 70) // more than one transaction holds
	for i := range layers {
		layers[i].Digest = fmt.Sprint("sha256:", i)
	}
	require.NoError(t, l.Layers.Put(ctx, "t", true, layers...))
	_, err := l.Layers.Get(ctx, "other", "sha256:0")
	require.ErrorIs(t, err, ledger.ErrNotFound)

	cutoff := time.Now()
	require.NoError(t, l.Layers.Put(ctx, "t", false, layers[69]))
	require.NoError(t, l.Layers.Sweep(ctx, cutoff))
	var kept []ledger.Layer
	require.NoError(t, l.Layers.Each(ctx, "t", func(record ledger.Layer) { kept = append(kept, record) }))
	require.Len(t, kept, 1)
	require.Equal(t, layers[69], kept[0].Layer)
	require.False(t, kept[0].Loose)
}
