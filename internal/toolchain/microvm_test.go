package toolchain_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu/kernel"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// To make a machine, QEMU must find its libraries, its emulator and its firmware.
func TestQEMURunsInItsRootAndFromOutside(t *testing.T) {
	cache := toolchain.FromEnv()
	cache.HostQEMU = ""
	stable, err := cache.QEMU(t.Context())
	require.NoError(t, err)
	for version, q := range map[string]toolchain.QEMU{"7.2.": stable, "10.": toolchaintest.NewerQEMU(t)} {
		args := strings.Fields("-M microvm -accel tcg -m 16 -S -nodefaults -display none -monitor stdio")
		inside := exec.CommandContext(t.Context(), q.Binary, args...)
		inside.Dir, inside.Env = "/", []string{}
		inside.SysProcAttr = &syscall.SysProcAttr{Chroot: q.Root, Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		for _, cmd := range []*exec.Cmd{inside, exec.CommandContext(t.Context(), q.Program(toolchain.QEMUSystem), args...)} {
			cmd.Stdin = strings.NewReader("quit\n")
			out, err := cmd.CombinedOutput()
			require.NoError(t, err, "%s: %s", cmd, out)
			require.Contains(t, string(out), "QEMU "+version)
		}
	}
}

func requireKernel(t *testing.T, dir string) {
	t.Helper()
	_, err := kernel.Open(dir)
	require.NoError(t, err)
	require.FileExists(t, filepath.Join(dir, "config"))
	require.FileExists(t, filepath.Join(dir, "modules/kernel/fs/fuse/fuse.ko"))
}

func TestKernel(t *testing.T) {
	cache := toolchain.FromEnv()
	cache.KernelDir = ""
	dir, err := cache.Kernel(t.Context())
	require.NoError(t, err)
	requireKernel(t, dir)
}

func TestOwnQEMUAndKernel(t *testing.T) {
	own := t.TempDir()
	program := filepath.Join(own, "qemu")
	cache := toolchain.Cache{Dir: t.TempDir()}
	_, err := cache.FindQEMU()
	require.ErrorIs(t, err, toolchain.ErrMissing)
	_, err = cache.FindKernel()
	require.ErrorIs(t, err, toolchain.ErrMissing)

	cache.HostQEMU, cache.KernelDir = program, own
	_, err = cache.QEMU(t.Context())
	require.ErrorContains(t, err, "PADDOCK_QEMU")
	_, err = cache.Kernel(t.Context())
	require.ErrorContains(t, err, "PADDOCK_KERNEL")

	require.NoError(t, os.WriteFile(program, nil, 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(own, "vmlinuz"), nil, 0o644))
	q, err := cache.QEMU(t.Context())
	require.NoError(t, err)
	require.Equal(t, toolchain.QEMU{Root: "/", Binary: program}, q)
	require.Equal(t, program, q.Program(toolchain.QEMUSystem))
	dir, err := cache.Kernel(t.Context())
	require.NoError(t, err)
	require.Equal(t, own, dir)
}

func TestWriteKernelLeavesNothingWhenItFails(t *testing.T) {
	top := t.TempDir()
	file := filepath.Join(top, "file")
	require.NoError(t, os.WriteFile(file, nil, 0o644))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for dir, says := range map[string]string{top: "not empty", file: "not a directory", filepath.Join(top, "new"): "canceled"} {
		_, err := toolchain.Cache{Dir: t.TempDir()}.WriteKernel(ctx, dir)
		require.ErrorContains(t, err, says)
		entries, err := os.ReadDir(top)
		require.NoError(t, err)
		require.Len(t, entries, 1)
	}
}
