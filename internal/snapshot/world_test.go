package snapshot_test

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/snapshot"
	"github.com/paddock-rl/paddock/internal/store"
)

const (
	page = 4 << 10
	mib  = 1 << 20
)

type files map[string][]byte

func (f files) write(dir string) error {
	for name, data := range f {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o600); err != nil {
			return err
		}
	}
	return nil
}

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// world is a store in a directory, for caches to share.
type world struct {
	*testing.T
	dir   string
	store *store.Store
}

func newWorld(t *testing.T) *world { return worldIn(t, t.TempDir()) }

func worldIn(t *testing.T, dir string) *world {
	s, err := store.Open(t.Context(), dir)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return &world{T: t, dir: dir, store: s}
}

func smallDisk(t *testing.T, size string) string {
	dir := t.TempDir()
	require.NoError(t, unix.Mount("small", dir, "tmpfs", 0, "size="+size))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

func (w *world) cache(dir string, limit int64) *snapshot.Cache {
	w.Helper()
	c, err := snapshot.OpenCache(dir, w.store, limit, hclog.NewNullLogger())
	require.NoError(w, err)
	w.Cleanup(c.Close)
	return c
}

func (w *world) take(c *snapshot.Cache, id string, f files) {
	w.Helper()
	local, err := c.Take(id, f.write)
	require.NoError(w, err)
	local.Release()
}

func (w *world) upload(c *snapshot.Cache, id string, f files) string {
	w.Helper()
	w.take(c, id, f)
	stored, err := c.Upload(w.Context(), id)
	require.NoError(w, err)
	return stored.Digest
}

func (w *world) requireFiles(c *snapshot.Cache, id, digest string, want files) {
	w.Helper()
	local, err := c.Acquire(w.Context(), id, digest)
	require.NoError(w, err)
	defer local.Release()
	found, err := os.ReadDir(local.Dir)
	require.NoError(w, err)
	require.Len(w, found, len(want))
	for name, data := range want {
		got, err := os.ReadFile(filepath.Join(local.Dir, name))
		require.NoError(w, err)
		require.True(w, bytes.Equal(data, got), "file %q differs", name)
	}
}

func (w *world) glob(parts ...string) []string {
	paths, err := filepath.Glob(filepath.Join(parts...))
	require.NoError(w, err)
	return paths
}

// copies lists what lies in a cache's directory, whole or not.
func (w *world) copies(dir string) []string { return w.glob(dir, "*", "*") }

func (w *world) blobs() []string { return w.glob(w.dir, "blobs", "*", "*") }

func (w *world) path(digest string) string {
	hex := strings.TrimPrefix(digest, "sha256:")
	return filepath.Join(w.dir, "blobs", hex[:2], hex)
}

// room is what the store's blobs take on disk.
func (w *world) room() (n int64) {
	for _, path := range w.blobs() {
		n += w.stat(path).Blocks * 512
	}
	return n
}

func (w *world) stat(path string) (st unix.Stat_t) {
	require.NoError(w, unix.Stat(path, &st))
	return st
}
