package ledger_test

import (
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/store"
)

func TestAClusterHasOneStore(t *testing.T) {
	l, kv := open(t)
	ctx := t.Context()
	at := func(dir string) *store.Store {
		s, err := store.Open(ctx, dir)
		require.NoError(t, err)
		return s
	}
	check := func(dir string) error { return l.Store.Check(ctx, at(dir), dir) }

	// Four nodes on each of two stores start at once.
	dirs, verdicts := []string{t.TempDir(), t.TempDir()}, make([]error, 8)
	var nodes sync.WaitGroup
	for i := range verdicts {
		s := at(dirs[i%2])
		nodes.Go(func() { verdicts[i] = l.Store.Check(ctx, s, dirs[i%2]) })
	}
	nodes.Wait()
	won := slices.Index(verdicts, nil)
	require.Contains(t, []int{0, 1}, won, verdicts)
	first, other := dirs[won], dirs[1-won]
	for i, err := range verdicts {
		if i%2 == won {
			require.NoError(t, err)
		} else {
			require.ErrorIs(t, err, ledger.ErrOtherStore)
			require.ErrorContains(t, err, first)
		}
	}

	_, err := at(first).Collect(ctx, nil, 0)
	require.NoError(t, err)
	moved := filepath.Join(t.TempDir(), "moved")
	require.NoError(t, os.CopyFS(moved, os.DirFS(first)))
	require.NoError(t, check(moved))

	marks, err := filepath.Glob(filepath.Join(moved, "marks", "*"))
	require.NoError(t, err)
	for _, mark := range marks {
		require.NoError(t, os.WriteFile(mark, []byte(`{"version": 2}`), 0o600))
	}
	require.ErrorContains(t, check(moved), "upgrade")

	require.ErrorContains(t, check(other), "consul kv delete paddock/store=")
	_, err = kv.Delete("paddock/store=", nil)
	require.NoError(t, err)
	require.NoError(t, check(other))
	require.ErrorIs(t, check(first), ledger.ErrOtherStore)
}
