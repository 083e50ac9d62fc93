package image_test

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/store"
)

// entry is one of a tar.
type entry struct {
	tar.Header
	content string
}

func newEntry(kind byte, name, link string, mode int64) entry {
	return entry{Header: tar.Header{Typeflag: kind, Name: name, Linkname: link, Mode: mode, ModTime: time.Unix(1e9, 0), Format: tar.FormatPAX}}
}

func dir(name string) entry              { return newEntry(tar.TypeDir, name, "", 0o755) }
func symlink(name, target string) entry  { return newEntry(tar.TypeSymlink, name, target, 0o777) }
func hardlink(name, target string) entry { return newEntry(tar.TypeLink, name, target, 0o644) }

func file(name, content string) entry {
	e := newEntry(tar.TypeReg, name, "", 0o644)
	e.Size, e.content = int64(len(content)), content
	return e
}

func (e entry) as(mode int64, owner int) entry {
	e.Mode, e.Uid, e.Gid = mode, owner, owner
	return e
}

func (e entry) xattrs(pairs ...string) entry {
	e.PAXRecords = make(map[string]string)
	for pair := range slices.Chunk(pairs, 2) {
		e.PAXRecords["SCHILY.xattr."+pair[0]] = pair[1]
	}
	return e
}

type layer []entry

func (l layer) tar(t testing.TB) []byte {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, e := range l {
		require.NoError(t, w.WriteHeader(&e.Header))
		w.Write([]byte(e.content))
	}
	w.Close()
	return b.Bytes()
}

// node is a store and a cache.
type node struct {
	t                  *testing.T
	storeDir, cacheDir string
	store              *store.Store
	cache              *image.Cache
}

func newNode(t *testing.T, limit int64) *node {
	n := &node{t: t, storeDir: t.TempDir(), cacheDir: t.TempDir()}
	// A store on tmpfs spares the tests the wait for a busy disk.
	mountTmpfs(t, n.storeDir, "")
	var err error
	n.store, err = store.Open(t.Context(), n.storeDir)
	require.NoError(t, err)
	n.restart(limit)
	t.Cleanup(func() { n.cache.Close() })
	return n
}

func mountTmpfs(t *testing.T, dir, options string) {
	require.NoError(t, unix.Mount("tmpfs", dir, "tmpfs", 0, options))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
}

func (n *node) restart(limit int64) {
	if n.cache != nil {
		require.NoError(n.t, n.cache.Close())
	}
	var err error
	n.cache, err = image.OpenCache(n.cacheDir, n.store, limit, nil)
	require.NoError(n.t, err)
}

func (n *node) manifest(layers ...layer) (m image.Manifest) {
	n.t.Helper()
	for _, l := range layers {
		stored, err := image.PutLayer(n.t.Context(), n.store, bytes.NewReader(l.tar(n.t)))
		require.NoError(n.t, err)
		m.Layers = append(m.Layers, stored)
	}
	return m
}

func (n *node) template(layers ...layer) string {
	n.t.Helper()
	digest, err := n.manifest(layers...).Save(n.t.Context(), n.store)
	require.NoError(n.t, err)
	return digest
}

func (n *node) acquire(digest string) *image.Root {
	n.t.Helper()
	root, err := n.cache.Acquire(n.t.Context(), digest)
	require.NoError(n.t, err)
	return root
}

func (n *node) blobPath(digest string) string {
	return filepath.Join(n.storeDir, "blobs", digest[7:9], digest[7:])
}

func (n *node) glob(pattern string) []string {
	paths, err := filepath.Glob(filepath.Join(n.cacheDir, pattern))
	require.NoError(n.t, err)
	return paths
}

// mount joins a root's layers with the kernel's overlayfs.
func mount(t *testing.T, root *image.Root) string {
	t.Helper()
	lower := append([]string{t.TempDir()}, root.Layers...)
	slices.Reverse(lower)
	merged, options := t.TempDir(), "lowerdir="+strings.ReplaceAll(strings.Join(lower, ":"), ",", `\,`)
	require.NoError(t, unix.Mount("overlay", merged, "overlay", unix.MS_RDONLY|unix.MS_NODEV|unix.MS_NOSUID, options))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(merged, unix.MNT_DETACH)) })
	return merged
}

func lstat(t *testing.T, path string) *syscall.Stat_t {
	t.Helper()
	info, err := os.Lstat(path)
	require.NoError(t, err)
	return info.Sys().(*syscall.Stat_t)
}

// listing describes all under root: "MODE OWNER" and then "/", "-> TARGET", "|" or "= CONTENT".
func listing(t *testing.T, root string) map[string]string {
	t.Helper()
	all := make(map[string]string)
	require.NoError(t, filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		if err != nil || path == root {
			return err
		}
		st, what := lstat(t, path), ""
		switch d.Type() {
		case fs.ModeDir:
			what = "/"
		case fs.ModeNamedPipe:
			what = "|"
		case fs.ModeSymlink:
			what, err = os.Readlink(path)
			what = "-> " + what
		default:
			require.True(t, d.Type().IsRegular(), "%s is a %v", path, d.Type())
			var content []byte
			content, err = os.ReadFile(path)
			what = "= " + string(content)
		}
		require.Equal(t, st.Uid, st.Gid, path)
		all[path[len(root)+1:]] = fmt.Sprintf("%o %d %s", st.Mode&0o7777, st.Uid, what)
		return err
	}))
	return all
}

func xattrOf(path, name string) string {
	value := make([]byte, 256)
	n, _ := unix.Lgetxattr(path, name, value)
	return string(value[:max(n, 0)])
}
