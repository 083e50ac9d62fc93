package store_test

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/store"
)

func testFiles(t *testing.T, s *store.Store, suffix string) {
	ctx := t.Context()
	list := func(folder, prefix string) []string {
		names, err := s.Files(ctx, folder, prefix)
		require.NoError(t, err)
		return names
	}
	require.Empty(t, list("notes", ""))
	for _, name := range []string{"notes/a/1/x", "notes/a/1/xy", "notes/a/1/z", "notes/ab/x", "notes/b/x"} {
		require.NoError(t, s.PutFile(ctx, name, strings.NewReader("what is replaced")))
		require.NoError(t, s.PutFile(ctx, name, strings.NewReader(name)))
	}
	require.Equal(t, []string{"a/", "ab/", "b/"}, list("notes", ""))
	require.Equal(t, []string{"x" + suffix, "xy" + suffix}, list("notes/a/1", "x"))

	_, err := s.Collect(ctx, nil, 0)
	require.NoError(t, err)
	require.NoError(t, s.RemoveFolder(ctx, "notes/a"))
	require.NoError(t, s.RemoveFolder(ctx, "notes/a"))
	_, err = s.OpenFile(ctx, "notes/a/1/x"+suffix)
	require.ErrorIs(t, err, store.ErrNotFound)
	file, err := s.OpenFile(ctx, "notes/ab/x"+suffix)
	require.NoError(t, err)
	defer file.Close()
	content, err := io.ReadAll(file)
	require.NoError(t, err)
	require.Equal(t, "notes/ab/x", string(content))

	for _, name := range []string{"", ".", "../x", "/x", "notes/../../x", "blobs/00/x", "blobs", "tmp/x", "kept/x", "paddock-store.json"} {
		require.ErrorContains(t, s.PutFile(ctx, name, strings.NewReader("")), "cannot name", name)
		require.ErrorContains(t, s.RemoveFolder(ctx, name), "cannot name", name)
	}
}
