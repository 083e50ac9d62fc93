package memory_test

import (
	"bytes"
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu/memory"
)

const (
	page = 4096
	// pages is more than is moved in one step, and fills no whole byte of a bitmap.
	pages = 611
	size  = pages * page
)

// guest is RAM that is mapped as QEMU maps it, but in this process.
type guest struct {
	*memory.RAM
	data []byte
	base *os.File
}

func mapGuest(t *testing.T, base *os.File) guest {
	fd, flags := -1, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS
	if base != nil {
		fd, flags = int(base.Fd()), unix.MAP_PRIVATE
	}
	data, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, flags)
	require.NoError(t, err)
	ram, err := memory.Open(os.Getpid(), uint64(uintptr(unsafe.Pointer(&data[0]))), size)
	require.NoError(t, err)
	t.Cleanup(func() {
		ram.Close()
		require.NoError(t, unix.Munmap(data))
	})
	return guest{ram, data, base}
}

// scribble fills some runs of pages, with zeros too, and returns those pages.
func (g guest) scribble(random *rand.Rand) map[int]bool {
	written := map[int]bool{}
	for range random.IntN(6) {
		first, fill := random.IntN(pages), byte(random.IntN(3)*random.IntN(128))
		for p := first; p < min(first+1<<random.IntN(10), pages); p++ {
			copy(g.data[p*page:], bytes.Repeat([]byte{fill}, page))
			written[p] = true
		}
	}
	return written
}

func newFile(t *testing.T) *os.File {
	f, err := os.Create(filepath.Join(t.TempDir(), "base"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func TestEveryGenerationEqualsItsParent(t *testing.T) {
	for seed := range uint64(8) {
		random := rand.New(rand.NewPCG(seed, 0))
		parent, changed := mapGuest(t, nil), map[int]bool{}
		for generation := range 8 {
			for p := range parent.scribble(random) {
				changed[p] = true
			}
			want := bytes.Clone(parent.data) // Reading a page must not make it dirty.
			dirty, err := parent.Dirty()
			require.NoError(t, err)
			if parent.base != nil {
				require.EqualValues(t, len(changed)*page, dirty.Bytes())
			}

			var child guest
			if parent.base != nil && random.IntN(3) > 0 {
				var changes bytes.Buffer
				require.NoError(t, parent.SaveChanges(t.Context(), &changes, dirty))
				child = mapGuest(t, parent.base)
				require.NoError(t, child.LoadChanges(t.Context(), &changes))
			} else {
				base := newFile(t)
				require.NoError(t, parent.BeginBase(t.Context(), base, dirty))
				parent.scribble(random) // It runs again.
				if parent.base != nil {
					require.NoError(t, parent.FinishBase(t.Context(), base, parent.base, dirty))
				}
				child, changed = mapGuest(t, base), map[int]bool{}
			}
			require.True(t, bytes.Equal(want, child.data), "seed %d, generation %d", seed, generation)
			parent = child
		}
	}
}

func TestZerosTakeNoRoomInABase(t *testing.T) {
	g, base := mapGuest(t, nil), newFile(t)
	clear(g.data)
	g.data[size-1] = 1
	dirty, err := g.Dirty()
	require.NoError(t, err)
	require.NoError(t, g.BeginBase(t.Context(), base, dirty))
	var info unix.Stat_t
	require.NoError(t, unix.Fstat(int(base.Fd()), &info))
	require.Less(t, info.Blocks*512, int64(size/8))
}

func TestChangesOfTheWrongLengthAreRefused(t *testing.T) {
	g := mapGuest(t, nil)
	g.data[0] = 1
	dirty, err := g.Dirty()
	require.NoError(t, err)
	var changes bytes.Buffer
	require.NoError(t, g.SaveChanges(t.Context(), &changes, dirty))
	whole := changes.Bytes()
	for _, bad := range [][]byte{nil, whole[:10], whole[:len(whole)-1], append(bytes.Clone(whole), 0)} {
		require.ErrorContains(t, g.LoadChanges(t.Context(), bytes.NewReader(bad)), "changed pages")
	}
}

func TestSealedCopiesAreSharedAndCannotBeChanged(t *testing.T) {
	base := newFile(t)
	require.NoError(t, base.Truncate(size))
	_, err := base.WriteAt([]byte("guest"), 3*page)
	require.NoError(t, err)
	var sealed memory.Sealed
	defer sealed.Flush()
	open := func(id string) (*os.File, os.FileInfo, func()) {
		f, release, err := sealed.Open(t.Context(), id, base.Name(), size)
		require.NoError(t, err)
		t.Cleanup(func() { _ = f.Close() })
		info, err := f.Stat()
		require.NoError(t, err)
		return f, info, release
	}

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	_, _, err = sealed.Open(cancelled, "a", base.Name(), size)
	require.ErrorIs(t, err, context.Canceled)

	f, first, release := open("a")
	require.Equal(t, "guest", string(mapGuest(t, f).data[3*page:][:5]))
	writable, err := os.OpenFile(f.Name(), os.O_RDWR, 0)
	require.NoError(t, err, "QEMU 7.2 opens it so")
	defer writable.Close()
	_, err = writable.Write([]byte("x"))
	require.ErrorIs(t, err, unix.EPERM)
	require.ErrorIs(t, writable.Truncate(0), unix.EPERM)
	require.ErrorIs(t, unix.Fallocate(int(writable.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, size), unix.EPERM)
	_, err = unix.Mmap(int(writable.Fd()), 0, size, unix.PROT_WRITE, unix.MAP_SHARED)
	require.ErrorIs(t, err, unix.EPERM)

	sealed.Flush()
	_, second, releaseSecond := open("a")
	require.True(t, os.SameFile(first, second), "a copy that is in use was dropped")
	_, other, releaseOther := open("b")
	require.False(t, os.SameFile(first, other))
	release()
	releaseSecond()
	releaseOther()
	sealed.Flush()
	_, third, release := open("a")
	release()
	require.False(t, os.SameFile(first, third), "a copy without users was kept")
}
