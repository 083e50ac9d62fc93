package snapshot_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/snapshot"
	"github.com/paddock-rl/paddock/internal/store"
)

func TestDamageToAnyBlobIsAClearError(t *testing.T) {
	w, want, dir := newWorld(t), files{"pages": noise(1, 2*mib), "state": []byte("state")}, t.TempDir()
	digest := w.upload(w.cache(t.TempDir(), 0), "a", want)
	c, paths := w.cache(dir, 0), w.blobs()
	for i, path := range paths {
		refused := func(cause error) {
			t.Helper()
			_, err := c.Acquire(t.Context(), "a", digest)
			require.ErrorIs(t, err, cause)
			require.ErrorContains(t, err, filepath.Base(path))
			require.Empty(t, c.IDs())
			require.Empty(t, c.InUse())
			require.Empty(t, w.copies(dir))
		}
		sound, err := os.ReadFile(path)
		require.NoError(t, err)
		another, err := os.ReadFile(paths[(i+1)%len(paths)])
		require.NoError(t, err)
		flipped := slices.Clone(sound)
		flipped[len(flipped)-5] ^= 0x55
		for _, damaged := range [][]byte{nil, sound[:len(sound)/2], flipped, another} {
			require.NoError(t, os.WriteFile(path, damaged, 0o600))
			refused(store.ErrCorrupt)
		}
		require.NoError(t, os.Remove(path))
		refused(store.ErrNotFound)
		require.NoError(t, os.WriteFile(path, sound, 0o600))
	}
	w.requireFiles(c, "a", digest, want)
}

func TestASnapshotThatSharesADamagedChunkIsWhole(t *testing.T) {
	w, want := newWorld(t), files{"pages": noise(1, 16*page), "state": []byte("state")}
	own := w.cache(t.TempDir(), 0)
	path := w.path(w.someChunk(w.upload(own, "first", want)))
	sound, err := os.ReadFile(path)
	require.NoError(t, err)
	flipped := slices.Clone(sound)
	flipped[len(flipped)-5] ^= 0x55
	for name, damage := range map[string]func() error{
		"flipped": func() error { return os.WriteFile(path, flipped, 0o600) },
		"short":   func() error { return os.Truncate(path, int64(len(sound)-1)) },
		"empty":   func() error { return os.Truncate(path, 0) },
		"missing": func() error { return os.Remove(path) },
	} {
		// Nobody has read the chunk since the damage, and one of the caches has seen it sound.
		for i, c := range []*snapshot.Cache{own, worldIn(t, w.dir).cache(t.TempDir(), 0)} {
			require.NoError(t, damage())
			id := fmt.Sprint(name, i)
			w.requireFiles(w.cache(t.TempDir(), 0), id, w.upload(c, id, want), want)
		}
	}
}

func TestBadIndexesAreRefused(t *testing.T) {
	w, dir := newWorld(t), t.TempDir()
	c := w.cache(dir, 0)
	put := func(text string) string {
		blob, err := w.store.Put(t.Context(), strings.NewReader(text))
		require.NoError(t, err)
		return blob.Digest
	}
	four := put("four")
	index := func(files string) string { return `{"kind":"paddock-snapshot","version":1,"files":[` + files + `]}` }
	chunk := func(offset, size int64) string {
		return fmt.Sprintf(`{"offset":%d,"size":%d,"digest":%q}`, offset, size, four)
	}
	chunks := func(list ...string) string {
		return index(`{"name":"a","size":8000000,"chunks":[` + strings.Join(list, ",") + `]}`)
	}
	bad := []string{
		"", "text", `{"version":1}`, index(`{"name":"a"},{"name":"a"}`), index(`{"name":"a","size":-1}`), index(`{"name":1}`),
		chunks("null"), chunks(`{"size":4,"digest":"../x"}`), chunks(chunk(-1, 4)), chunks(chunk(7999997, 4)), chunks(chunk(1<<63-1, 4)),
		chunks(chunk(0, 0)), chunks(chunk(0, 3)), chunks(chunk(0, 5)), chunks(chunk(0, 4*mib)), chunks(chunk(0, 4), chunk(3, 4)),
	}
	for _, name := range []string{"", ".", "..", "../record.json", "../../x", dir + "/x", "a/b", `a\u0000`, strings.Repeat("x", 256)} {
		bad = append(bad, index(`{"name":"`+name+`"}`))
	}
	for _, text := range bad {
		_, err := c.Acquire(t.Context(), "a", put(text))
		require.ErrorIs(t, err, store.ErrCorrupt, text)
		require.Empty(t, w.copies(dir))
		require.Len(t, w.glob(dir, "*"), 1)
	}
	_, err := snapshot.Blobs(t.Context(), w.store, put(`{"kind":"paddock-snapshot","version":2,"files":{}}`))
	require.ErrorContains(t, err, "format 2")
	require.NotErrorIs(t, err, store.ErrCorrupt)
	_, err = c.Acquire(t.Context(), "a", "nonsense")
	require.ErrorIs(t, err, store.ErrNotFound)

	// This is also how stored snapshots of version 1 must always read.
	w.requireFiles(c, "a", put(index(`{"name":"a","size":7,"chunks":[`+chunk(1, 4)+`]}`)), files{"a": []byte("\x00four\x00\x00")})
}

func TestFullCacheDisk(t *testing.T) {
	w, dir := newWorld(t), smallDisk(t, "2m")
	small, large := files{"a": noise(1, mib)}, files{"a": noise(2, 3*mib)}
	c := w.cache(dir, 0)
	w.take(c, "small", small)

	_, err := c.Take("large", large.write)
	require.ErrorIs(t, err, store.ErrNoSpace)
	_, err = c.Take("large", func(dir string) error { return errors.New("runsc: " + large.write(dir).Error()) })
	require.ErrorIs(t, err, store.ErrNoSpace)
	_, err = c.Take("large", func(dir string) error {
		require.Error(t, large.write(dir))
		return nil // The files just fit, and the record does not.
	})
	require.ErrorIs(t, err, store.ErrNoSpace)
	_, err = c.Acquire(t.Context(), "large", w.upload(w.cache(t.TempDir(), 0), "large", large))
	require.ErrorIs(t, err, store.ErrNoSpace)
	require.Len(t, w.copies(dir), 1)

	require.Error(t, large.write(dir))
	stored, err := c.Upload(t.Context(), "small")
	require.NoError(t, err, "an upload needs no room here")
	c.Close()
	w.requireFiles(w.cache(dir, 0), "small", "", small)
	w.requireFiles(w.cache(t.TempDir(), 0), "small", stored.Digest, small)
}

func TestFullStore(t *testing.T) {
	w := worldIn(t, smallDisk(t, "6m"))
	first, second := files{"a": noise(1, mib)}, files{"a": noise(2, 3*mib)}
	c := w.cache(t.TempDir(), 1)
	digest := w.upload(c, "first", first)
	require.NoError(t, files{"ballast": bytes.Repeat([]byte{1}, 4*mib)}.write(w.dir))
	w.take(c, "second", second)
	_, err := c.Upload(t.Context(), "second")
	require.ErrorIs(t, err, store.ErrNoSpace)
	w.requireFiles(c, "first", digest, first)
	w.requireFiles(c, "second", "", second)

	require.NoError(t, os.Remove(filepath.Join(w.dir, "ballast")))
	stored, err := c.Upload(t.Context(), "second")
	require.NoError(t, err)
	w.requireFiles(w.cache(t.TempDir(), 0), "second", stored.Digest, second)
}

func TestCrashLeavesOnlyWholeSnapshots(t *testing.T) {
	w, dir, crashed, want := newWorld(t), t.TempDir(), t.TempDir(), files{"a": []byte("text")}
	c := w.cache(dir, 0)
	w.take(c, "whole", want)
	_, err := c.Take("dropped", want.write)
	require.NoError(t, err)
	c.Drop("dropped")
	_, err = c.Take("half", func(half string) error {
		return errors.Join(want.write(half), os.CopyFS(crashed, os.DirFS(dir)))
	})
	require.NoError(t, err)
	require.Len(t, w.copies(crashed), 3)

	c = w.cache(crashed, 1)
	require.Equal(t, []string{"whole"}, c.IDs())
	require.Len(t, w.copies(crashed), 1)
	w.requireFiles(c, "whole", "", want)
	c.Close()

	require.NoError(t, os.WriteFile(w.glob(crashed, "*", "*", "record.json")[0], []byte("{"), 0o600))
	w.requireFiles(w.cache(crashed, 1), "whole", "", want)
}

func TestRebootEmptiesTheCache(t *testing.T) {
	w, dir, want := newWorld(t), t.TempDir(), files{"a": []byte("text")}
	c := w.cache(dir, 0)
	digest := w.upload(c, "a", want)
	c.Close()
	require.NoError(t, os.Rename(w.glob(dir, "boot-*")[0], filepath.Join(dir, "boot-earlier")))
	c = w.cache(dir, 0)
	require.Empty(t, w.copies(dir))
	w.requireFiles(c, "a", digest, want)
}
