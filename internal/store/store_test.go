package store_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/store"
)

func open(t *testing.T, location string, options ...store.Option) *store.Store {
	t.Helper()
	s, err := store.Open(t.Context(), location, options...)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

func noise(size int) []byte {
	b := make([]byte, size)
	rand.NewChaCha8([32]byte{byte(size)}).Read(b)
	return b
}

func digestOf(content []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(content)) }

func put(t *testing.T, s *store.Store, content []byte) string {
	t.Helper()
	blob, err := s.Put(t.Context(), bytes.NewReader(content))
	require.NoError(t, err)
	require.Equal(t, store.Blob{Digest: digestOf(content), Size: int64(len(content))}, blob)
	return blob.Digest
}

func get(t *testing.T, s *store.Store, digest string) ([]byte, error) {
	r, err := s.Get(t.Context(), digest)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(r)
}

func requireHolds(t *testing.T, s *store.Store, content []byte) {
	t.Helper()
	got, err := get(t, s, digestOf(content))
	require.NoError(t, err)
	require.True(t, bytes.Equal(content, got))
}

func objectName(digest string) string { return "blobs/" + digest[7:9] + "/" + digest[7:] }

func age(t *testing.T, path string) {
	then := time.Now().Add(-2 * time.Hour)
	require.NoError(t, os.Chtimes(path, then, then))
}

// testBackend holds for a directory and a bucket alike. location gives a new store each time.
func testBackend(t *testing.T, location func(*testing.T) string) {
	t.Run("round trip", func(t *testing.T) {
		at := location(t)
		writer, reader := open(t, at), open(t, at)
		for _, size := range []int{0, 1, 65536, 1 << 20, 35 << 20} {
			put(t, writer, noise(size))
			requireHolds(t, reader, noise(size))
		}
	})
	t.Run("files", func(t *testing.T) { testFiles(t, open(t, location(t)), "") })
	t.Run("missing", func(t *testing.T) {
		s := open(t, location(t))
		for _, digest := range []string{digestOf(nil), "", "sha256:../../paddock-store.json", "sha256:" + strings.Repeat("A", 64), "sha256:0/" + strings.Repeat("0", 62)} {
			_, err := s.Get(t.Context(), digest)
			require.ErrorIs(t, err, store.ErrNotFound)
			_, err = s.Keep(t.Context(), digest)
			require.ErrorIs(t, err, store.ErrNotFound)
		}
	})
	t.Run("nothing shows before commit", func(t *testing.T) {
		s := open(t, location(t))
		w, err := s.Create(t.Context())
		require.NoError(t, err)
		io.WriteString(w, "text")
		_, err = s.Keep(t.Context(), digestOf([]byte("text")))
		require.ErrorIs(t, err, store.ErrNotFound)
		blob, err := w.Commit('x')
		require.NoError(t, err)
		kept, err := s.Keep(t.Context(), blob.Digest)
		require.NoError(t, err)
		require.Equal(t, store.Blob{Digest: blob.Digest, Size: 4, Tag: 'x'}, kept)
	})
	t.Run("a failed write leaves nothing", func(t *testing.T) {
		s, broken := open(t, location(t)), errors.New("broken")
		_, err := s.Put(t.Context(), io.MultiReader(bytes.NewReader(noise(1<<20)), iotest.ErrReader(broken)))
		require.ErrorIs(t, err, broken)
		collected, err := s.Collect(t.Context(), nil, 0)
		require.NoError(t, err)
		require.Zero(t, collected)
	})
	t.Run("writers of one blob do not disturb its readers", func(t *testing.T) {
		s, content := open(t, location(t)), noise(300_000)
		put(t, s, content)
		var group errgroup.Group
		for range 3 {
			group.Go(func() error {
				_, err := s.Put(t.Context(), bytes.NewReader(content))
				if err == nil {
					_, err = get(t, s, digestOf(content))
				}
				return err
			})
		}
		require.NoError(t, group.Wait())
	})
	t.Run("cancellation is not corruption", func(t *testing.T) {
		s := open(t, location(t))
		ctx, cancel := context.WithCancel(t.Context())
		r, err := s.Get(ctx, put(t, s, noise(8<<20)))
		require.NoError(t, err)
		defer r.Close()
		cancel()
		_, err = io.Copy(io.Discard, r)
		require.ErrorIs(t, err, context.Canceled)
		require.NotErrorIs(t, err, store.ErrCorrupt)
	})
	t.Run("collect", func(t *testing.T) {
		s, neighbour := open(t, location(t)), open(t, location(t))
		wanted, garbage := put(t, s, noise(1)), put(t, s, noise(2))
		put(t, neighbour, noise(2))
		_, err := s.Keep(t.Context(), garbage)
		require.NoError(t, err)

		collected, err := s.Collect(t.Context(), nil, time.Hour)
		require.NoError(t, err)
		require.Zero(t, collected)

		collected, err = s.Collect(t.Context(), map[string]bool{wanted: true}, 0)
		require.NoError(t, err)
		require.Equal(t, 1, collected.Blobs)
		require.Positive(t, collected.Bytes)
		_, err = s.Keep(t.Context(), garbage)
		require.ErrorIs(t, err, store.ErrNotFound)
		requireHolds(t, s, noise(1))
		requireHolds(t, neighbour, noise(2))
	})
}

func TestDirectory(t *testing.T) {
	testBackend(t, func(t *testing.T) string { return "file://" + t.TempDir() })
}

func TestCollectGoesByTheLastPutOrKeep(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir)
	for size := range 3 {
		age(t, filepath.Join(dir, objectName(put(t, s, noise(size)))))
	}
	put(t, s, noise(0))
	_, err := s.Keep(t.Context(), digestOf(noise(1)))
	require.NoError(t, err)

	stale, err := s.Create(t.Context())
	require.NoError(t, err)
	defer stale.Discard()
	foreign := []string{filepath.Join(dir, "tmp", "notes"), filepath.Join(dir, "blobs", "notes")}
	for _, path := range foreign {
		require.NoError(t, os.WriteFile(path, nil, 0o600))
	}
	temporaries, _ := filepath.Glob(filepath.Join(dir, "tmp", "*"))
	for _, path := range append(temporaries, foreign...) {
		age(t, path)
	}
	live, err := s.Create(t.Context())
	require.NoError(t, err)

	collected, err := s.Collect(t.Context(), nil, time.Hour)
	require.NoError(t, err)
	require.Equal(t, []int{1, 1}, []int{collected.Blobs, collected.Temporaries})
	requireHolds(t, s, noise(0))
	requireHolds(t, s, noise(1))
	require.FileExists(t, foreign[0])
	require.FileExists(t, foreign[1])
	_, err = live.Commit(0)
	require.NoError(t, err)
}

// requireDamageShows damages a stored blob in many ways. None may yield all of a wrong content.
func requireDamageShows(t *testing.T, s *store.Store, dir string) {
	random := rand.New(rand.NewPCG(1, 2))
	content := append(noise(150_000), make([]byte, 150_000)...)
	path := filepath.Join(dir, objectName(put(t, s, content)))
	good, err := os.ReadFile(path)
	require.NoError(t, err)
	other, err := os.ReadFile(filepath.Join(dir, objectName(put(t, s, make([]byte, len(content))))))
	require.NoError(t, err)

	damaged := [][]byte{nil, other, good[:len(good)-1], append(bytes.Clone(good), 1), append(bytes.Clone(good), good...)}
	for i := range 250 {
		at := i
		if i >= 200 {
			at = random.IntN(len(good))
		}
		flipped := bytes.Clone(good)
		flipped[at] ^= 1 << random.IntN(8)
		damaged = append(damaged, flipped, good[:at])
	}
	noticed := 0
	for i, object := range damaged {
		require.NoError(t, os.WriteFile(path, object, 0o600))
		got, err := get(t, s, digestOf(content))
		if err == nil { // a bit that means nothing, such as the tag's
			require.True(t, bytes.Equal(content, got), "case %d", i)
			continue
		}
		noticed++
		require.True(t, errors.Is(err, store.ErrCorrupt) || errors.Is(err, store.ErrKey), "case %d: %v", i, err)
		require.NotErrorIs(t, err, io.EOF)
		require.True(t, len(got) < len(content) || bytes.Equal(content, got), "case %d", i)
	}
	require.Greater(t, noticed, len(damaged)-5)
	put(t, s, content)
	requireHolds(t, s, content)
}

func TestDamageIsFoundAndPutMendsIt(t *testing.T) {
	dir := t.TempDir()
	requireDamageShows(t, open(t, dir), dir)
}

func TestFullDisk(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=1m"))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	s := open(t, dir)
	for _, size := range []int{1 << 20, 8 << 20} {
		_, err := s.Put(t.Context(), bytes.NewReader(noise(size)))
		require.ErrorIs(t, err, store.ErrNoSpace)
	}
	put(t, s, noise(900_000))
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) { clear(p); return len(p), nil }

func TestLargeBlobsTakeLittleMemoryAndAreCompressed(t *testing.T) {
	const size = 256 << 20
	dir := t.TempDir()
	s := open(t, dir)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	blob, err := s.Put(t.Context(), io.LimitReader(zeros{}, size))
	require.NoError(t, err)
	r, err := s.Get(t.Context(), blob.Digest)
	require.NoError(t, err)
	defer r.Close()
	n, err := io.Copy(io.Discard, r)
	require.NoError(t, err)
	runtime.ReadMemStats(&after)

	require.EqualValues(t, size, n)
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(size/4))
	info, err := os.Stat(filepath.Join(dir, objectName(blob.Digest)))
	require.NoError(t, err)
	require.Less(t, info.Size(), int64(1<<20))
	require.Zero(t, info.Mode()&fs.FileMode(0o007))
}

func TestAnotherFormatIsRefused(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "paddock-store.json"), []byte(`{"version":2}`), 0o600))
	_, err := store.Open(t.Context(), dir)
	require.ErrorContains(t, err, "format 2")
	_, err = open(t, dir, store.Lazy()).Collect(t.Context(), nil, 0)
	require.ErrorContains(t, err, "format 2")
}

func TestBadLocations(t *testing.T) {
	isolateAWS(t)
	for location, want := range map[string]string{
		"":                                "no location",
		"gs://bucket":                     "not supported",
		"s3://":                           "not supported",
		"file://host/dir":                 "not supported",
		"s3://id:hunter2@bucket":          "AWS_ACCESS_KEY_ID",
		"s3://id:hunter2@bucket/%zz":      "not a URL",
		"s3://bucket?regoin=x":            `"regoin" is unknown`,
		"s3://bucket?anonymous=maybe":     "anonymous must be",
		"s3://bucket?endpoint=localhost:": "must start with http",
	} {
		_, err := store.Open(t.Context(), location, store.Lazy())
		require.ErrorContains(t, err, want, location)
		require.NotContains(t, err.Error(), "hunter2")
	}
}
