package disk_test

import (
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu/disk"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func layerWith(t *testing.T, text string) string {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), []byte(text), 0o644))
	return dir
}

func list(t *testing.T, dir string) []string {
	paths, err := filepath.Glob(filepath.Join(dir, "*"))
	require.NoError(t, err)
	return paths
}

func TestImageIsMadeOnce(t *testing.T) {
	dir, layer := t.TempDir(), randomLayer(t, 1, false)
	files := make([]os.FileInfo, 8)
	var callers sync.WaitGroup
	for i := range files {
		callers.Go(func() {
			cache, err := disk.OpenCache(dir)
			assert.NoError(t, err)
			if images, err := cache.Open(t.Context(), []string{layer}); assert.NoError(t, err) {
				files[i], _ = images[0].File.Stat()
				t.Cleanup(func() { images.Close() })
			}
		})
	}
	callers.Wait()
	for _, file := range files {
		require.True(t, os.SameFile(files[0], file))
	}
	require.Len(t, list(t, dir), 2)
}

func TestImageGoesWithItsLayer(t *testing.T) {
	dir, kept, replaced := t.TempDir(), layerWith(t, "kept"), layerWith(t, "first")
	cache := newCache(t, dir)
	open(t, cache, kept)
	want := list(t, dir)
	first := open(t, cache, replaced)[0]

	second := layerWith(t, "second")
	require.NoError(t, os.RemoveAll(replaced))
	require.NoError(t, os.Rename(second, replaced))
	require.NotEqual(t, first.Digest, open(t, cache, replaced)[0].Digest)

	require.NoError(t, os.RemoveAll(replaced))
	require.NoError(t, cache.Sweep())
	require.Equal(t, want, list(t, dir))
	data, err := io.ReadAll(first.File)
	require.NoError(t, err)
	require.Contains(t, string(data), "first")
}

func TestCacheRecovers(t *testing.T) {
	dir, layer := t.TempDir(), layerWith(t, "text")
	cache := newCache(t, dir)
	digests := open(t, cache, layer).Digests()
	whole := list(t, dir)
	for _, damage := range []func() error{
		func() error { return os.Remove(whole[0]) },
		func() error { return os.Remove(whole[1]) },
		func() error { return os.Truncate(whole[1], 20) },
	} {
		require.NoError(t, damage())
		require.Equal(t, digests, open(t, cache, layer).Digests())
		require.Equal(t, whole, list(t, dir))
	}

	// A crash left the first two. A newer release wrote the third.
	for name, text := range map[string]string{"x.json": "", "x.part": "half", "y.json": `{"format":99}`} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	newCache(t, dir)
	require.Equal(t, append(whole, filepath.Join(dir, "y.json")), list(t, dir))
}

func TestFailureLeavesNothing(t *testing.T) {
	dir, layer := t.TempDir(), layerWith(t, "text")
	cache := newCache(t, dir)
	_, err := cache.Open(t.Context(), []string{layer, filepath.Join(layer, "missing")})
	require.ErrorContains(t, err, `layer "`+layer+`/missing"`)
	_, err = cache.Open(t.Context(), []string{filepath.Join(layer, "file")})
	require.ErrorIs(t, err, syscall.ENOTDIR)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = cache.Open(ctx, []string{layer})
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorIs(t, disk.Blank(ctx, filepath.Join(dir, "blank"), 64), context.Canceled)
	require.ErrorContains(t, disk.Blank(t.Context(), filepath.Join(dir, "blank"), disk.MinBlankMB-1), "disk_mb")
	require.Empty(t, list(t, dir))
}

func TestBlank(t *testing.T) {
	for _, mb := range []int{disk.MinBlankMB, 129, 20 << 10} {
		path := filepath.Join(t.TempDir(), "-a disk?x=1")
		require.NoError(t, disk.Blank(t.Context(), path, mb))
		info, err := os.Stat(path)
		require.NoError(t, err)
		require.EqualValues(t, mb<<20, info.Size())
		require.Less(t, info.Sys().(*syscall.Stat_t).Blocks*512, int64(1<<20), "every copy of the disk pays for what it holds")
		require.ErrorIs(t, disk.Blank(t.Context(), path, mb), os.ErrExist)

		f, err := os.Open(path)
		require.NoError(t, err)
		defer f.Close()
		check := exec.CommandContext(t.Context(), toolchaintest.QEMU(t).Program("e2fsck"), "-fn", "/proc/self/fd/3")
		check.ExtraFiles = []*os.File{f}
		output, err := check.CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
}
