package ledger_test

import (
	"fmt"
	"testing"

	consul "github.com/hashicorp/consul/api"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/ledger"
)

func TestTemplateNamesAndRecordVersions(t *testing.T) {
	l, kv := open(t)
	ctx := t.Context()
	names := []string{"a", "ab", "a/", "a//b", "a/../b", "b", "a:1"}
	for _, name := range names {
		require.NoError(t, l.Templates.SetDigest(ctx, "t", name, "old"))
		require.NoError(t, l.Templates.SetDigest(ctx, "t", name, name))
	}
	for _, name := range names {
		digest, err := l.Templates.Digest(ctx, "t", name)
		require.NoError(t, err)
		require.Equal(t, name, digest)
	}
	_, err := l.Templates.Digest(ctx, "other", "a")
	require.ErrorIs(t, err, ledger.ErrNotFound)

	_, err = kv.Put(&consul.KVPair{Key: "paddock/templates/t/a=", Value: []byte(`{"version":2,"digest":[]}`)}, nil)
	require.NoError(t, err)
	_, err = l.Templates.Digest(ctx, "t", "a")
	require.ErrorIs(t, err, ledger.ErrNewer)
	require.ErrorIs(t, l.Templates.SetDigest(ctx, "t", "a", "x"), ledger.ErrNewer)
}

func TestANameKeepsTheEarlierDigestsThatWereUsedLast(t *testing.T) {
	l, _ := open(t)
	for i := range ledger.MaxEarlier + 3 {
		require.NoError(t, l.Templates.SetDigest(t.Context(), "t", "x", fmt.Sprint(i)))
		require.NoError(t, l.Templates.UseEarlier(t.Context(), "t", "x", "0"))
	}
	require.NoError(t, l.Templates.SetDigest(t.Context(), "t", "x", "5"))
	record, err := l.Templates.Get(t.Context(), "t", "x")
	require.NoError(t, err)
	var earlier []string
	for _, e := range record.Earlier {
		earlier = append(earlier, e.Digest)
	}
	require.Len(t, earlier, ledger.MaxEarlier)
	require.Subset(t, earlier, []string{"0", "3"})
	for _, gone := range []string{"1", "2", "5"} {
		require.NotContains(t, earlier, gone)
	}
}
