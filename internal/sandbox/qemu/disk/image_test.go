package disk_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu/disk"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// Here erofs-utils reads the images. In package guest/machine a kernel does, with extended attributes.

// randomLayer makes the same files for the same seed, whatever order they are made in. Their sizes and
// names lie about the ends of blocks.
func randomLayer(t *testing.T, seed uint64, backwards bool) string {
	root, random := t.TempDir(), rand.New(rand.NewPCG(seed, 0))
	dirs, files := []string{root}, []string(nil)
	var first, links, last []func() error
	for i := range 40 + random.IntN(200) {
		name := fmt.Sprintf("%c%d%s", "!-.0a\xff"[random.IntN(6)], i, strings.Repeat("n", random.IntN(250)))
		path := filepath.Join(dirs[random.IntN(1+random.IntN(len(dirs)))], name)
		size := []int{0, 1, random.IntN(200), 2870 + random.IntN(20), 4095, 4096, 4097, 70000}[random.IntN(8)]
		switch kind := random.IntN(10); {
		case kind == 0 && len(path) < 2000:
			dirs = append(dirs, path)
			require.NoError(t, os.Mkdir(path, 0o755))
		case kind == 1:
			first = append(first, func() error { return os.Symlink(strings.Repeat("t", min(max(size, 1), 4095)), path) })
		case kind == 2:
			first = append(first, func() error { return unix.Mknod(path, unix.S_IFCHR, 0) })
			continue
		case kind == 3:
			first = append(first, func() error { return unix.Mkfifo(path, 0o600) })
		case kind == 4 && len(files) > 0:
			target := files[random.IntN(len(files))]
			links = append(links, func() error { return os.Link(target, path) })
			continue
		default:
			data := make([]byte, size)
			rand.NewChaCha8([32]byte{byte(i)}).Read(data)
			files = append(files, path)
			first = append(first, func() error { return os.WriteFile(path, data, 0o600) })
		}
		uid, mode, value := random.IntN(1<<20), random.Uint32N(0o10000), []byte(strings.Repeat("v", random.IntN(1500)))
		when := unix.Timespec{Sec: random.Int64N(1 << 31), Nsec: random.Int64N(1e9)}
		xattrs := []string{"user.a", "user.bb"}[:random.IntN(3)]
		if backwards {
			slices.Reverse(xattrs)
		}
		last = append(last, func() error {
			err := os.Lchown(path, uid, uid+1)
			if info, _ := os.Lstat(path); info.IsDir() || info.Mode().IsRegular() {
				for _, name := range xattrs {
					err = errors.Join(err, unix.Setxattr(path, name, value, 0))
				}
				err = errors.Join(err, unix.Chmod(path, mode))
			}
			return errors.Join(err, unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW))
		})
	}
	if backwards {
		slices.Reverse(first)
		// Another layer may link to a file, and the host may label it.
		require.NoError(t, first[0]())
		first[0] = func() error { return nil }
		links = append(links, func() error {
			return errors.Join(os.Link(files[0], filepath.Join(t.TempDir(), "outside")), unix.Setxattr(files[0], "trusted.host", []byte("x"), 0))
		})
	}
	for _, step := range slices.Concat(first, links, last) {
		require.NoError(t, step())
	}
	return root
}

// describe lists all that fsck.erofs can extract.
func describe(t *testing.T, root string) map[string]string {
	files := map[string]string{}
	require.NoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		var st unix.Stat_t
		if err := errors.Join(err, unix.Lstat(path, &st)); err != nil || path == root {
			return err
		}
		text := fmt.Sprintf("%o %d:%d %d", st.Mode, st.Uid, st.Gid, st.Rdev)
		switch entry.Type() {
		case 0:
			var data []byte
			data, err = os.ReadFile(path)
			// Its change of owner comes last, and so takes these bits away.
			text = fmt.Sprintf("%o %d:%d %v %x", st.Mode&^0o6000, st.Uid, st.Gid, st.Mtim, sha256.Sum256(data))
		case fs.ModeSymlink:
			var target string
			target, err = os.Readlink(path)
			text += target
		}
		files[strings.TrimPrefix(path, root)] = text
		return err
	}))
	return files
}

func extract(t *testing.T, image disk.Image) string {
	dir := filepath.Join(t.TempDir(), "out")
	cmd := exec.CommandContext(t.Context(), toolchaintest.QEMU(t).Program("fsck.erofs"), "--preserve", "--extract="+dir, "/proc/self/fd/3")
	cmd.ExtraFiles = []*os.File{image.File}
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return dir
}

func newCache(t *testing.T, dir string) *disk.Cache {
	cache, err := disk.OpenCache(dir)
	require.NoError(t, err)
	return cache
}

func open(t *testing.T, cache *disk.Cache, layers ...string) disk.Images {
	images, err := cache.Open(t.Context(), layers)
	require.NoError(t, err)
	t.Cleanup(func() { images.Close() })
	return images
}

func TestImageHoldsItsLayer(t *testing.T) {
	for seed := range uint64(8) {
		layer := randomLayer(t, seed, false)
		image := open(t, newCache(t, t.TempDir()), layer)[0]
		require.Equal(t, describe(t, layer), describe(t, filepath.Join(extract(t, image), "0")), "seed %d", seed)

		data, err := io.ReadAll(image.File)
		require.NoError(t, err)
		require.Equal(t, fmt.Sprintf("%x", sha256.Sum256(data)), image.Digest)
		require.Equal(t, image.Digest, open(t, newCache(t, t.TempDir()), randomLayer(t, seed, true))[0].Digest, "seed %d", seed)
	}
}

// A change to the bytes would strand every snapshot that was taken before it.
func TestFormatIsStable(t *testing.T) {
	want := map[int]string{1: "0dde22d473af646814e5d7d1a4b7d9507d0d5699ed7e2968ebb72d605a8e28e4"}
	require.Equal(t, want[disk.Format], open(t, newCache(t, t.TempDir()), randomLayer(t, 1, false))[0].Digest)
}

func TestLastDiskHasTheRemainingLayers(t *testing.T) {
	var layers []string
	for i := range disk.MaxLayers + 1 {
		layers = append(layers, layerWith(t, fmt.Sprint(i)))
	}
	cache := newCache(t, t.TempDir())
	_, err := cache.Open(t.Context(), layers)
	require.ErrorContains(t, err, "at most 256")

	images := open(t, cache, layers[:disk.MaxLayers]...)
	require.Len(t, images, disk.MaxImages)
	dir := extract(t, images[disk.MaxImages-1])
	for i := disk.MaxImages - 1; i < disk.MaxLayers; i++ {
		data, err := os.ReadFile(filepath.Join(dir, fmt.Sprint(i-disk.MaxImages+1), "file"))
		require.NoError(t, err)
		require.Equal(t, fmt.Sprint(i), string(data))
	}

	digests := images.Digests()
	require.Equal(t, []string{digests[1], digests[0]}, open(t, cache, layers[0], layers[1], layers[0]).Digests())
	require.Empty(t, open(t, cache))
}
