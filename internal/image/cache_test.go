package image_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/store"
)

// unit is about the room that a block takes in the cache.
const unit = 100 << 10

func block(name string) layer { return layer{file(name, strings.Repeat("x", unit-4096))} }

func sorted(digests ...string) []string { return slices.Sorted(slices.Values(digests)) }

// gate turns a blob into a FIFO, so that it can be read just once. arrive returns when the cache
// has begun to read it, with a function that lets it finish.
func (n *node) gate(digest string) (arrive func() (pass func())) {
	path := n.blobPath(digest)
	object, err := os.ReadFile(path)
	require.NoError(n.t, err)
	require.NoError(n.t, os.Remove(path))
	require.NoError(n.t, unix.Mkfifo(path, 0o600))
	return func() func() {
		w, err := os.OpenFile(path, os.O_WRONLY, 0)
		require.NoError(n.t, err)
		require.NoError(n.t, os.Remove(path))
		return func() {
			w.Write(object)
			w.Close()
		}
	}
}

func TestOneDownloadForManyCallers(t *testing.T) {
	n := newNode(t, 0)
	shared := n.manifest(block("a"), block("b")).Layers
	templates := []string{n.template(block("a"), block("b")), n.template(block("b"), block("a"), block("c"))}
	a, b := n.gate(shared[0].Digest), n.gate(shared[1].Digest)

	ctx, cancel := context.WithCancel(t.Context())
	var first, others errgroup.Group
	first.Go(func() error {
		_, err := n.cache.Acquire(ctx, templates[0])
		return err
	})
	passA, passB := a(), b() // both are being read at once
	require.Equal(t, sorted(templates[0], shared[0].Digest, shared[1].Digest), n.cache.InUse())
	for i := range 16 {
		others.Go(func() error {
			root, err := n.cache.Acquire(t.Context(), templates[i%2])
			if err == nil {
				root.Release()
			}
			return err
		})
	}
	cancel()
	require.ErrorIs(t, first.Wait(), context.Canceled)
	require.Empty(t, n.cache.Templates())
	passA()
	passB()
	require.NoError(t, others.Wait())
	require.Len(t, n.glob("layers/*"), 3)
	require.Empty(t, n.cache.InUse())
}

func TestEvictsTheLeastRecentlyUsed(t *testing.T) {
	n := newNode(t, 4*unit)
	var ds []string
	for i := range 5 {
		ds = append(ds, n.template(block("base"), block(fmt.Sprint(i))))
	}
	alias := n.template(block("base"))
	for _, digest := range []string{alias, ds[0], ds[1], ds[2], ds[0], ds[3]} {
		n.acquire(digest).Release()
	}
	require.Equal(t, sorted(alias, ds[0], ds[2], ds[3]), n.cache.Templates())
	require.EqualValues(t, 4*unit, n.cache.Bytes())

	n.acquire(ds[2]).Release()
	n.restart(4 * unit)
	n.acquire(ds[4]).Release()
	require.Equal(t, sorted(alias, ds[2], ds[3], ds[4]), n.cache.Templates())
	require.Len(t, n.glob("layers/*"), 4)
	require.Empty(t, n.glob("tmp/*"))
}

func TestGoesOverTheLimitForWhatIsPinned(t *testing.T) {
	n := newNode(t, 1)
	a, b, c := n.template(block("a")), n.template(block("b")), n.template(block("c"))
	first, second := n.acquire(a), n.acquire(a)
	first.Release()
	first.Release()
	other := n.acquire(b)
	require.Equal(t, sorted(a, b), n.cache.Templates())
	other.Release()
	require.Equal(t, sorted(a, second.Manifest.Layers[0].Digest), n.cache.InUse())
	n.acquire(c)
	require.Equal(t, sorted(a, c), n.cache.Templates())
	require.FileExists(t, second.Layers[0]+"/a")
	require.NoDirExists(t, other.Layers[0])
}

func TestAWorkingSetLargerThanTheCache(t *testing.T) {
	n := newNode(t, 4*unit)
	var templates []string
	for i := range 12 {
		templates = append(templates, n.template(block(fmt.Sprint("base", i%2)), block(fmt.Sprint("own", i)), layer{file("implied/f", "")}))
	}
	var group errgroup.Group
	for seed := range uint64(6) {
		group.Go(func() error {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 30 {
				root, err := n.cache.Acquire(t.Context(), templates[random.IntN(len(templates))])
				if err != nil {
					return err
				}
				for _, dir := range root.Layers {
					if entries, err := os.ReadDir(dir); len(entries) != 1 {
						return fmt.Errorf("a pinned layer has %d entries: %w", len(entries), err)
					}
				}
				root.Release()
			}
			return nil
		})
	}
	require.NoError(t, group.Wait())
	n.acquire(n.template(block("last")))
	require.LessOrEqual(t, n.cache.Bytes(), int64(4*unit))
	bytes, cached := n.cache.Bytes(), n.cache.Templates()
	n.restart(4 * unit)
	require.Equal(t, bytes, n.cache.Bytes())
	require.Equal(t, cached, n.cache.Templates())
}

func TestRestartNeedsNoStoreAndEvictsNothing(t *testing.T) {
	n := newNode(t, 0)
	a, b := n.acquire(n.template(block("a"))), n.acquire(n.template(block("b"), layer{hardlink("c", "b")}))
	require.NoError(t, os.RemoveAll(n.storeDir+"/blobs"))
	require.NoError(t, os.MkdirAll(n.cacheDir+"/tmp/half/root", 0o700))
	n.restart(1)
	for _, before := range []*image.Root{a, b} {
		after := n.acquire(before.Digest)
		require.Equal(t, before.Layers, after.Layers)
		require.Equal(t, before.Manifest, after.Manifest)
	}
	require.Empty(t, n.glob("tmp/*"))
}

func TestALayerThatWasFoundDamagedIsPutAgain(t *testing.T) {
	n, ctx := newNode(t, 0), t.Context()
	digest, layer := n.template(block("a")), n.manifest(block("a")).Layers[0]
	object, err := os.ReadFile(n.blobPath(layer.Digest))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(n.blobPath(layer.Digest), object[:len(object)-5], 0o600))
	_, err = n.cache.Acquire(ctx, digest)
	require.ErrorIs(t, err, store.ErrCorrupt)

	_, err = image.FindLayer(ctx, n.store, layer.Digest)
	require.ErrorIs(t, err, store.ErrNotFound)
	n.template(block("a"))
	_, err = image.FindLayer(ctx, n.store, layer.Digest)
	require.NoError(t, err)
	require.Equal(t, digest, n.acquire(digest).Digest)
}

func TestAnErrorOfReadingAtARestartRemovesNothing(t *testing.T) {
	n := newNode(t, 0)
	root := n.acquire(n.template(block("a")))
	require.NoError(t, n.cache.Close())
	for _, path := range []string{n.glob("layers/*/record")[0], n.glob("templates/*")[0]} {
		// A link to itself cannot be opened, not even by root.
		aside := filepath.Join(t.TempDir(), "aside")
		require.NoError(t, os.Rename(path, aside))
		require.NoError(t, os.Symlink(path, path))
		_, err := image.OpenCache(n.cacheDir, n.store, 0, nil)
		require.ErrorIs(t, err, unix.ELOOP)
		require.NoError(t, os.Rename(aside, path))
	}
	n.restart(0)
	require.Equal(t, []string{root.Digest}, n.cache.Templates())
}

func TestARebootDropsWhatWasNotFlushed(t *testing.T) {
	n := newNode(t, 0)
	mountTmpfs(t, n.cacheDir, "") // so that flushing does not wait for other programs' writes
	n.restart(0)
	flushed := n.acquire(n.template(block("a")))
	require.NoError(t, n.cache.Flush())
	fresh := n.acquire(n.template(block("a"), block("b")))
	require.NoError(t, os.Truncate(fresh.Layers[1]+"/b", 0))
	for _, path := range n.glob("layers/*/record") {
		record, _ := os.ReadFile(path)
		require.NoError(t, os.WriteFile(path, regexp.MustCompile(`"boot":"`).ReplaceAll(record, []byte(`"boot":"earlier`)), 0))
	}
	n.restart(0)
	require.Equal(t, []string{flushed.Digest}, n.cache.Templates())
	require.EqualValues(t, unit-4096, lstat(t, n.acquire(fresh.Digest).Layers[1]+"/b").Size)
}

func TestFailuresAreNamedAndNotRemembered(t *testing.T) {
	n := newNode(t, 0)
	digest, top := n.template(block("a"), block("b")), n.manifest(block("b")).Layers[0]
	// In its place stands a blob of the same size, which is not a tar at all.
	other, err := n.store.Put(t.Context(), strings.NewReader(strings.Repeat("x", int(top.Size))))
	require.NoError(t, err)
	require.NoError(t, os.Rename(n.blobPath(other.Digest), n.blobPath(top.Digest)))
	_, err = n.cache.Acquire(t.Context(), digest)
	require.ErrorIs(t, err, store.ErrCorrupt)
	require.NotErrorIs(t, err, image.ErrInvalid)

	require.NoError(t, os.Remove(n.blobPath(top.Digest)))
	for asked, want := range map[string]error{digest: store.ErrNotFound, other.Digest: store.ErrNotFound, "../x": image.ErrInvalid} {
		_, err = n.cache.Acquire(t.Context(), asked)
		require.ErrorIs(t, err, want)
	}
	require.Empty(t, n.cache.InUse())
	require.Empty(t, n.glob("tmp/*"))

	n.manifest(block("b"))
	require.Len(t, n.acquire(digest).Layers, 2)
}

func TestAFullDiskEvictsBeforeItFails(t *testing.T) {
	n := newNode(t, 0)
	mountTmpfs(t, n.cacheDir, fmt.Sprint("size=", 3*unit-unit/4))
	n.restart(0)
	for _, name := range []string{"a", "b", "c"} {
		n.acquire(n.template(block(name))).Release()
	}
	d, e := n.acquire(n.template(block("d"))), n.acquire(n.template(block("e")))
	_, err := n.cache.Acquire(t.Context(), n.template(block("f")))
	require.ErrorIs(t, err, store.ErrNoSpace)
	require.Equal(t, sorted(d.Digest, e.Digest), n.cache.Templates())
	require.Empty(t, n.glob("tmp/*"))
}

func TestTheDirectoryIsTheCachesOwn(t *testing.T) {
	n := newNode(t, 0)
	require.NoError(t, os.Chmod(n.cacheDir, 0o777))
	require.NoError(t, os.Chown(n.cacheDir, 5, 5))
	n.restart(0)
	st := lstat(t, n.cacheDir)
	require.Equal(t, []uint32{0o700, 0}, []uint32{st.Mode & 0o7777, st.Uid})

	for _, name := range []string{"format-2", "tmp"} {
		foreign := filepath.Join(t.TempDir(), name)
		require.NoError(t, os.Mkdir(foreign, 0o700))
		_, err := image.OpenCache(filepath.Dir(foreign), n.store, 0, nil)
		require.ErrorContains(t, err, name)
	}
	require.NoError(t, n.cache.Close())
	_, err := n.cache.Acquire(t.Context(), n.template())
	require.ErrorContains(t, err, "closed")
}
