package snapshot_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/snapshot"
	"github.com/paddock-rl/paddock/internal/store"
)

func (w *world) someChunk(digest string) string {
	digests, err := snapshot.Blobs(w.Context(), w.store, digest)
	require.NoError(w, err)
	return slices.DeleteFunc(digests, func(d string) bool { return d == digest })[0]
}

// hold makes a blob a pipe, so that it can be read once, and only when the test says. reached waits
// for a reader, and returns the function that lets it go on.
func (w *world) hold(digest string) (reached func() (proceed func())) {
	path := w.path(digest)
	data, err := os.ReadFile(path)
	require.NoError(w, err)
	require.NoError(w, os.Remove(path))
	require.NoError(w, unix.Mkfifo(path, 0o600))
	return func() func() {
		pipe, err := os.OpenFile(path, os.O_WRONLY, 0)
		require.NoError(w, err)
		w.Cleanup(func() { pipe.Close() })
		return func() {
			pipe.Write(data) // A cancelled reader may be gone.
			require.NoError(w, pipe.Close())
		}
	}
}

func TestTake(t *testing.T) {
	w, dir, want := newWorld(t), t.TempDir(), files{"a": []byte("text")}
	c := w.cache(dir, 0)
	for _, id := range []string{"", "..", "a/b", "a-b", "A", strings.Repeat("a", 300)} {
		_, err := c.Take(id, want.write)
		require.ErrorContains(t, err, "lower-case")
		_, err = c.Acquire(t.Context(), id, "sha256:"+strings.Repeat("0", 64))
		require.ErrorContains(t, err, "lower-case")
	}
	for cause, write := range map[string]func(string) error{
		"refused":         func(dir string) error { return errors.Join(want.write(dir), errors.New("refused")) },
		"sub\" is not a":  func(dir string) error { return os.Mkdir(dir+"/sub", 0o700) },
		"link\" is not a": func(dir string) error { return os.Symlink("elsewhere", dir+"/link") },
		"plain file name": files{"\xff": nil}.write,
	} {
		_, err := c.Take("a", write)
		require.ErrorContains(t, err, cause)
		require.Empty(t, w.copies(dir))
	}

	_, err := c.Take("a", func(dir string) error {
		require.Empty(t, c.IDs())
		_, err := c.Acquire(t.Context(), "a", "")
		require.ErrorIs(t, err, store.ErrNotFound)
		_, err = c.Upload(t.Context(), "a")
		require.ErrorIs(t, err, store.ErrNotFound)
		return want.write(dir)
	})
	require.NoError(t, err)
	_, err = c.Take("a", files{}.write)
	require.ErrorIs(t, err, fs.ErrExist)
	w.requireFiles(c, "a", "", want)

	c.Close()
	_, err = c.Take("b", want.write)
	require.ErrorContains(t, err, "closed")
}

func TestDropWaitsForTheLastRelease(t *testing.T) {
	w := newWorld(t)
	c := w.cache(t.TempDir(), 0)
	first, err := c.Take("a", files{"old": nil}.write)
	require.NoError(t, err)
	second, err := c.Acquire(t.Context(), "a", "")
	require.NoError(t, err)
	c.Drop("a")
	c.Drop("unknown")
	require.Empty(t, c.IDs())
	w.take(c, "a", files{"new": nil})
	first.Release()
	first.Release()
	require.FileExists(t, filepath.Join(second.Dir, "old"))
	second.Release()
	require.NoDirExists(t, second.Dir)
	w.requireFiles(c, "a", "", files{"new": nil})
}

func TestEviction(t *testing.T) {
	w, dir, content := newWorld(t), t.TempDir(), files{"a": noise(1, mib)}
	const limit = 4*mib + mib/2
	c := w.cache(dir, limit)
	w.take(c, "local", content)
	digest := w.upload(c, "pinned", content)
	pinned, err := c.Acquire(t.Context(), "pinned", "")
	require.NoError(t, err)
	w.upload(c, "used", content)
	w.upload(c, "idle", content)
	w.requireFiles(c, "used", "", content)
	w.take(c, "new", content)
	require.Equal(t, []string{"local", "new", "pinned", "used"}, c.IDs())
	pinned.Release()
	c.Close()

	c = w.cache(dir, limit)
	w.requireFiles(c, "idle", digest, content)
	require.Equal(t, []string{"idle", "local", "new", "pinned"}, c.IDs())
	w.take(c, "large", files{"a": noise(1, 5*mib)})
	require.Equal(t, []string{"large", "local", "new"}, c.IDs())
	require.Len(t, w.copies(dir), 3)
}

func TestUploadIsRememberedAcrossRestarts(t *testing.T) {
	w, dir := newWorld(t), t.TempDir()
	c := w.cache(dir, 0)
	digest := w.upload(c, "a", files{"a": []byte("text")})
	c.Close()
	require.NoError(t, os.RemoveAll(w.dir))
	c = w.cache(dir, 0)
	stored, err := c.Upload(t.Context(), "a")
	require.NoError(t, err)
	require.Equal(t, snapshot.Stored{Digest: digest, Bytes: 4}, stored)
	_, err = c.Acquire(t.Context(), "a", "sha256:"+strings.Repeat("0", 64))
	require.ErrorContains(t, err, digest)
}

func TestUploadOfAFetchedSnapshotReplacesWhatWasCollected(t *testing.T) {
	w, want := newWorld(t), files{"a": noise(1, mib)}
	digest := w.upload(w.cache(t.TempDir(), 0), "a", want)
	for _, gone := range []string{digest, w.someChunk(digest)} {
		c := w.cache(t.TempDir(), 0)
		w.requireFiles(c, "a", digest, want)
		require.NoError(t, os.Remove(w.path(gone)))
		stored, err := c.Upload(t.Context(), "a")
		require.NoError(t, err)
		require.Equal(t, digest, stored.Digest)
		require.FileExists(t, w.path(gone))
	}
}

func TestCallersShareATransferThatOutlivesTheFirst(t *testing.T) {
	for _, direction := range []string{"fetch", "upload"} {
		t.Run(direction, func(t *testing.T) {
			w, want := newWorld(t), files{"a": []byte("text")}
			digest := w.upload(w.cache(t.TempDir(), 0), "a", want)
			c, chunk := w.cache(t.TempDir(), 0), w.someChunk(digest)
			call := func(ctx context.Context) error { _, err := c.Acquire(ctx, "a", digest); return err }
			if direction == "upload" {
				w.take(c, "a", want)
				call = func(ctx context.Context) error { _, err := c.Upload(ctx, "a"); return err }
			}
			reached := w.hold(chunk)
			var first, others errgroup.Group
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			first.Go(func() error { return call(ctx) })
			proceed := reached()
			require.Contains(t, c.InUse(), chunk)
			cancel()
			require.ErrorIs(t, first.Wait(), context.Canceled)
			for range 8 {
				others.Go(func() error { return call(t.Context()) })
			}
			proceed()
			require.NoError(t, others.Wait())
			require.Empty(t, c.InUse())
			w.requireFiles(c, "a", digest, want)
		})
	}
}

func TestDropDuringAFetchStillServesItsCaller(t *testing.T) {
	w, dir := newWorld(t), t.TempDir()
	digest := w.upload(w.cache(t.TempDir(), 0), "a", files{"a": []byte("text")})
	c, reached := w.cache(dir, 0), w.hold(w.someChunk(digest))
	var local *snapshot.Local
	var caller errgroup.Group
	caller.Go(func() (err error) { local, err = c.Acquire(t.Context(), "a", digest); return err })
	proceed := reached()
	c.Drop("a")
	proceed()
	require.NoError(t, caller.Wait())
	require.FileExists(t, filepath.Join(local.Dir, "a"))
	require.Empty(t, c.IDs())
	local.Release()
	require.Empty(t, w.copies(dir))
}

func TestPinnedFilesStayWhateverElseHappens(t *testing.T) {
	w, dir := newWorld(t), t.TempDir()
	c, digests := w.cache(dir, 2*page), map[string]string{}
	for _, id := range []string{"a", "b", "c", "d"} {
		digests[id] = w.upload(c, id, files{"id": []byte(id)})
	}
	var g errgroup.Group
	for seed := range uint64(6) {
		g.Go(func() error {
			r := rand.New(rand.NewPCG(seed, 3))
			for range 100 {
				id := string(rune('a' + r.IntN(4)))
				local, err := c.Acquire(t.Context(), id, digests[id])
				if err != nil {
					return err
				}
				switch r.IntN(6) {
				case 0:
					c.Drop(id)
				case 1:
					if _, err := c.Upload(t.Context(), id); err != nil && !errors.Is(err, store.ErrNotFound) {
						return err
					}
				}
				got, err := os.ReadFile(filepath.Join(local.Dir, "id"))
				if local.Release(); string(got) != id {
					return errors.Join(fmt.Errorf("snapshot %s holds %q", id, got), err)
				}
			}
			return nil
		})
	}
	require.NoError(t, g.Wait())
	require.LessOrEqual(t, len(c.IDs()), 2)
	require.Len(t, w.copies(dir), len(c.IDs()))
}
