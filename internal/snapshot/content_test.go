package snapshot_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/snapshot"
)

// mixture joins runs of noise, zeros and repeats, with lengths near those that the chunker cares about.
func mixture(r *rand.Rand) (data []byte) {
	lengths := []int{0, 1, page - 1, page, page + 1, 31 * page, 32 * page, 33 * page, mib, 2 * mib, 2*mib + page}
	for range r.IntN(5) {
		switch n := lengths[r.IntN(len(lengths))]; r.IntN(3) {
		case 0:
			data = append(data, noise(byte(r.IntN(4)), n)...)
		case 1:
			data = append(data, make([]byte, n)...)
		default:
			data = append(data, bytes.Repeat([]byte{byte(r.IntN(256))}, n)...)
		}
	}
	return data
}

func (f files) writeWithHoles(dir string) error {
	for name, data := range f {
		out, err := os.Create(filepath.Join(dir, name))
		if err != nil {
			return err
		}
		defer out.Close()
		for at := 0; at < len(data); at += page {
			if part := data[at:min(at+page, len(data))]; bytes.Count(part, []byte{0}) < len(part) {
				if _, err := out.WriteAt(part, int64(at)); err != nil {
					return err
				}
			}
		}
		if err := out.Truncate(int64(len(data))); err != nil {
			return err
		}
	}
	return nil
}

func TestAnyDirectoryComesBackWithOrWithoutHoles(t *testing.T) {
	w, r := worldIn(t, smallDisk(t, "128m")), rand.New(rand.NewPCG(1, 1))
	here, there := w.cache(t.TempDir(), 1), w.cache(t.TempDir(), 1)
	names := []string{"pages.img", "..a", "-x y\n", `é\"<`}
	for i := range 30 {
		want, id := files{}, fmt.Sprint(i)
		for _, name := range names[:r.IntN(len(names)+1)] {
			want[name] = mixture(r)
		}
		digest := w.upload(here, id, want)
		w.requireFiles(there, id, digest, want)

		local, err := here.Take("holes"+id, want.writeWithHoles)
		require.NoError(t, err)
		stored, err := here.Upload(t.Context(), "holes"+id)
		require.NoError(t, err)
		require.Equal(t, digest, stored.Digest, "case %d", i)
		local.Release()
	}
}

func TestHolesAreNeitherReadNorWritten(t *testing.T) {
	const size, at = 1 << 40, 1<<39 + 5
	w := newWorld(t)
	here := w.cache(t.TempDir(), 0)
	_, err := here.Take("a", func(dir string) error {
		out, err := os.Create(filepath.Join(dir, "disk"))
		require.NoError(t, err)
		defer out.Close()
		for _, offset := range []int64{at, at + 20*page} {
			_, err = out.WriteAt([]byte("data"), offset)
			require.NoError(t, err)
		}
		return out.Truncate(size)
	})
	require.NoError(t, err)
	stored, err := here.Upload(t.Context(), "a")
	require.NoError(t, err)
	require.EqualValues(t, 21*page, stored.Bytes)

	local, err := w.cache(t.TempDir(), 0).Acquire(t.Context(), "a", stored.Digest)
	require.NoError(t, err)
	in, err := os.Open(filepath.Join(local.Dir, "disk"))
	require.NoError(t, err)
	defer in.Close()
	require.EqualValues(t, size, w.stat(in.Name()).Size)
	require.Less(t, w.stat(in.Name()).Blocks*512, stored.Bytes)
	got := make([]byte, 6)
	_, err = in.ReadAt(got, at-1)
	require.NoError(t, err)
	require.Equal(t, "\x00data\x00", string(got))
}

func TestShiftedPagesAreShared(t *testing.T) {
	w, r := newWorld(t), rand.New(rand.NewPCG(2, 2))
	data := noise(1, 16*mib)
	w.upload(w.cache(t.TempDir(), 0), "parent", files{"pages": data})
	one := w.room()
	const edits = 8
	for i := range edits {
		at := r.IntN(len(data)/page/4) * page
		data = slices.Replace(data, at, at+r.IntN(9)*page, noise(byte(10+i), (1+r.IntN(9))*page)...)
		// Each child comes from a node that has never seen its parent.
		w.upload(w.cache(t.TempDir(), 1), "child", files{"pages": data})
	}
	require.Less(t, (w.room()-one)/edits, int64(3*mib/2))
}

func TestSharedChunksAreKeptAndNotSentAgain(t *testing.T) {
	w, content := newWorld(t), noise(1, 3*mib)
	c := w.cache(t.TempDir(), 0)
	parent := w.upload(c, "parent", files{"a": content, "b": []byte("old")})
	inodes, past := map[string]uint64{}, time.Now().Add(-48*time.Hour)
	for _, path := range w.blobs() {
		inodes[path] = w.stat(path).Ino
		require.NoError(t, os.Chtimes(path, past, past))
	}
	want := files{"a": content, "b": []byte("new"), "c": content}
	child := w.upload(c, "child", want)
	require.Len(t, w.blobs(), len(inodes)+2)
	for path, inode := range inodes {
		require.Equal(t, inode, w.stat(path).Ino)
	}

	collected, err := w.store.Collect(t.Context(), nil, time.Hour)
	require.NoError(t, err)
	require.Equal(t, 2, collected.Blobs)
	require.NoFileExists(t, w.path(parent))
	w.requireFiles(w.cache(t.TempDir(), 0), "child", child, want)

	digests, err := snapshot.Blobs(t.Context(), w.store, child)
	require.NoError(t, err)
	var paths []string
	for _, digest := range digests {
		paths = append(paths, w.path(digest))
	}
	require.ElementsMatch(t, w.blobs(), paths)
}
