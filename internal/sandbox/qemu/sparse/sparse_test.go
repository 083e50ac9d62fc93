package sparse_test

import (
	"bytes"
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu/sparse"
)

// elsewhere is a directory on another file system than t.TempDir.
func elsewhere(t *testing.T) string {
	dir := t.TempDir()
	require.NoError(t, unix.Mount("sparse", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

func stat(t *testing.T, path string) (info unix.Stat_t) {
	require.NoError(t, unix.Stat(path, &info))
	return info
}

func TestCopiesAreEqualAndKeepHoles(t *testing.T) {
	const most = 4 << 20
	dirs := []string{t.TempDir(), elsewhere(t)}
	for seed := range uint64(24) {
		random := rand.New(rand.NewPCG(seed, 0))
		src, dst := filepath.Join(dirs[seed%2], "src"), filepath.Join(dirs[seed/2%2], "dst")
		f, err := os.Create(src)
		require.NoError(t, err)
		for range random.IntN(5) {
			_, err := f.WriteAt(bytes.Repeat([]byte{byte(seed + 1)}, random.IntN(20_000)), random.Int64N(most))
			require.NoError(t, err)
		}
		require.NoError(t, f.Close())
		// A file may be shorter or longer than it should be, if QEMU has been taken over.
		size := random.Int64N(most)
		want, err := os.ReadFile(src)
		require.NoError(t, err)
		want = append(want, make([]byte, most)...)[:size]

		require.NoError(t, sparse.CopyFile(t.Context(), dst, src, size))
		got, err := os.ReadFile(dst)
		require.NoError(t, err)
		require.True(t, bytes.Equal(want, got), "seed %d", seed)
		require.Less(t, stat(t, dst).Blocks*512, int64(most/8))
		require.ErrorIs(t, sparse.CopyFile(t.Context(), dst, src, size), os.ErrExist)
		require.NoError(t, os.Remove(dst))
	}
}

func TestShareLinksWhereItCan(t *testing.T) {
	src := filepath.Join(t.TempDir(), "src")
	require.NoError(t, os.WriteFile(src, []byte("base"), 0o600))
	for _, dst := range []string{src + ".link", filepath.Join(elsewhere(t), "copy")} {
		require.NoError(t, sparse.Share(t.Context(), dst, src, 4))
		got, err := os.ReadFile(dst)
		require.NoError(t, err)
		require.Equal(t, "base", string(got))
	}
	require.EqualValues(t, 2, stat(t, src).Nlink)

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, sparse.CopyFile(cancelled, src+".copy", src, 4), context.Canceled)
}
