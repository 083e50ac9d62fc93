package kernel_test

import (
	"bytes"
	"compress/gzip"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu/kernel"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// Package guest/machine boots from what this package writes.

func assemble(t *testing.T) string {
	from, dir := toolchaintest.Kernel(t), t.TempDir()
	require.NoError(t, kernel.Assemble(dir, filepath.Join(from, kernel.ImageName), filepath.Join(from, kernel.ModulesName)))
	return dir
}

func initramfs(t *testing.T, dir string) []byte {
	k, err := kernel.Open(dir)
	require.NoError(t, err)
	program := filepath.Join(toolchaintest.Binaries(t, "paddock-init"), "paddock-init")
	var out bytes.Buffer
	require.NoError(t, k.WriteInitramfs(&out, program, program))
	return out.Bytes()
}

func moduleNames(archive []byte) (names []string) {
	for _, match := range regexp.MustCompile(`00000000modules/\d{3}-(\w+)\x00`).FindAllSubmatch(archive, -1) {
		names = append(names, string(match[1]))
	}
	return names
}

func TestModulesFollowTheirDependencies(t *testing.T) {
	names := moduleNames(initramfs(t, toolchaintest.Kernel(t)))
	require.Subset(t, names, []string{"virtio_ring", "virtio_mmio", "virtio_blk", "virtio_console", "libcrc32c", "erofs", "overlay", "fuse"})
	require.Less(t, slices.Index(names, "virtio_ring"), slices.Index(names, "virtio_mmio"))
	require.Less(t, slices.Index(names, "libcrc32c"), slices.Index(names, "erofs"))
}

func TestSameKernelGivesSameBytes(t *testing.T) {
	want, dir := initramfs(t, toolchaintest.Kernel(t)), assemble(t)
	require.True(t, bytes.Equal(want, initramfs(t, dir)))

	// Distributions compress modules, nest them, spell them with hyphens and link to their tree.
	modules, elsewhere := filepath.Join(dir, kernel.ModulesName), filepath.Join(t.TempDir(), "tree")
	require.NoError(t, os.Rename(modules, elsewhere))
	require.NoError(t, os.Symlink(elsewhere, modules))
	require.NoError(t, os.Mkdir(filepath.Join(modules, "sub"), 0o755))
	repack := func(from, to string, pack func(io.Writer) io.WriteCloser) {
		data, err := os.ReadFile(filepath.Join(modules, from))
		require.NoError(t, err)
		var packed bytes.Buffer
		w := pack(&packed)
		w.Write(data)
		require.NoError(t, w.Close())
		require.NoError(t, os.Remove(filepath.Join(modules, from)))
		require.NoError(t, os.WriteFile(filepath.Join(modules, to), packed.Bytes(), 0o644))
	}
	repack("virtio_blk.ko", "sub/virtio-blk.ko.gz", func(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) })
	repack("virtio_ring.ko", "virtio_ring.ko.zst", func(w io.Writer) io.WriteCloser {
		encoder, _ := zstd.NewWriter(w)
		return encoder
	})
	require.True(t, bytes.Equal(want, initramfs(t, dir)))
}

func TestDriversMayBeBuiltIn(t *testing.T) {
	dir := assemble(t)
	require.NoError(t, os.RemoveAll(filepath.Join(dir, kernel.ModulesName)))
	require.Empty(t, moduleNames(initramfs(t, dir)))
}

func TestBadDirectories(t *testing.T) {
	rewrite := func(name string, change func([]byte) []byte) func(string) error {
		return func(dir string) error {
			data, err := os.ReadFile(filepath.Join(dir, name))
			require.NoError(t, err)
			return os.WriteFile(filepath.Join(dir, name), change(data), 0o644)
		}
	}
	for cause, spoil := range map[string]func(dir string) error{
		"no such file":      func(dir string) error { return os.Remove(filepath.Join(dir, "vmlinuz")) },
		"neither":           rewrite("vmlinuz", func([]byte) []byte { return nil }),
		"needs virtio_ring": func(dir string) error { return os.Remove(filepath.Join(dir, "modules/virtio_ring.ko")) },
		"overlay.ko":        rewrite("modules/overlay.ko", func(data []byte) []byte { return data[:len(data)/2] }),
		`erofs is for Linux "0`: rewrite("modules/erofs.ko", func(data []byte) []byte {
			return regexp.MustCompile(`vermagic=\d`).ReplaceAll(data, []byte("vermagic=0"))
		}),
	} {
		dir := assemble(t)
		require.NoError(t, spoil(dir))
		_, err := kernel.Open(dir)
		require.ErrorContains(t, err, cause)
	}
}

func TestBadPrograms(t *testing.T) {
	k, err := kernel.Open(toolchaintest.Kernel(t))
	require.NoError(t, err)
	good := filepath.Join(toolchaintest.Binaries(t, "paddock-init"), "paddock-init")
	require.ErrorContains(t, k.WriteInitramfs(io.Discard, good, "/usr/bin/env"), "not static")
	require.ErrorContains(t, k.WriteInitramfs(io.Discard, k.Image, good), k.Image)
	require.ErrorIs(t, k.WriteInitramfs(io.Discard, good, good+".missing"), os.ErrNotExist)
}
