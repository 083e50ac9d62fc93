package runtimes_test

import (
	"context"
	"debug/elf"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/driver/internal/runtimes"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// node is a driver's files, over its restarts.
type node struct {
	*runtimes.Set
	config runtimes.Config
}

func newNode(t *testing.T) *node {
	bin, program := toolchaintest.Binaries(t, "paddock-guest", "paddock-init"), toolchaintest.QEMU(t)
	n := &node{config: runtimes.Config{
		Sentry: toolchaintest.Binary(t, "paddock-sentry"), Agent: filepath.Join(bin, "paddock-guest"), ProgramDir: t.TempDir(), StateDir: t.TempDir(), Logger: hclog.NewNullLogger(),
		QEMU: &runtimes.QEMUConfig{
			Root: program.Root, Binary: program.Binary, Kernel: toolchaintest.Kernel(t), Init: filepath.Join(bin, "paddock-init"), AllowEmulation: true,
		},
	}}
	n.restart(t)
	t.Cleanup(func() {
		require.NoError(t, n.Close())
		require.NoError(t, runtimes.Purge(context.Background(), n.config.StateDir))
	})
	return n
}

func (n *node) restart(t *testing.T) {
	t.Helper()
	if n.Set != nil {
		require.NoError(t, n.Close())
	}
	set, err := runtimes.Open(n.config)
	require.NoError(t, err)
	n.Set = set
	<-n.Checked()
}

func (n *node) get(t *testing.T, name, build string) sandbox.Runtime {
	t.Helper()
	r, err := n.Get(name, build)
	require.NoError(t, err)
	require.Equal(t, name, r.Info().Name)
	return r
}

func spec(id string) sandbox.Spec {
	return sandbox.Spec{ID: id, Shape: sandbox.Shape{VCPUs: 1, MemoryMB: 128, DiskMB: 64, Processes: 64}, Weight: 100}
}

func TestMicroVMsOutliveTheirBuild(t *testing.T) {
	n, ctx, snapshot := newNode(t), t.Context(), t.TempDir()
	old, gvisor := n.get(t, runtimes.QEMU, "").Info().Build, n.get(t, runtimes.GVisor, "").Info().Build
	for name, build := range map[string]string{runtimes.GVisor: old, runtimes.QEMU: gvisor} {
		_, err := n.Get(name, build)
		require.ErrorContains(t, err, "cannot run as \""+name)
	}
	vm, err := n.get(t, runtimes.QEMU, "").Boot(ctx, spec("first"))
	require.NoError(t, err)
	require.NoError(t, vm.Snapshot(ctx, snapshot))
	requireAlive := func(id string) sandbox.Sandbox {
		t.Helper()
		vm, err := n.Adopt(ctx, runtimes.QEMU, id)
		require.NoError(t, err)
		require.NoError(t, vm.Snapshot(ctx, t.TempDir()))
		return vm
	}

	// Halfway through an upgrade there is no init. What runs goes on, and its build is kept.
	program, err := os.ReadFile(n.config.QEMU.Init)
	require.NoError(t, err)
	n.config.QEMU.Init = filepath.Join(t.TempDir(), "paddock-init")
	n.restart(t)
	_, err = n.Get(runtimes.QEMU, "")
	require.ErrorContains(t, err, "paddock-init")
	require.NotErrorIs(t, err, runtimes.ErrAbsent)
	require.False(t, n.HasEarlier())
	requireAlive("first")

	program[elf.EI_PAD]++ // nothing reads it, and it makes another build
	require.NoError(t, os.WriteFile(n.config.QEMU.Init, program, 0o755))
	n.restart(t)
	current := n.get(t, runtimes.QEMU, "").Info().Build
	require.NoError(t, n.Retire(nil))
	require.ElementsMatch(t, []string{gvisor, old, current}, n.Builds(), "a sandbox keeps its build")
	require.NoError(t, requireAlive("first").Kill(ctx))
	require.NoError(t, n.Retire(map[string]bool{old: true}))
	_, err = n.get(t, runtimes.QEMU, old).Restore(ctx, spec("second"), snapshot)
	require.NoError(t, err, "a snapshot keeps its build")

	// Without the block nothing can adopt a microVM, so none may be left running.
	block := n.config.QEMU
	n.config.QEMU = nil
	n.restart(t)
	_, err = n.Adopt(ctx, runtimes.QEMU, "second")
	require.ErrorIs(t, err, runtimes.ErrAbsent)
	n.config.QEMU = block
	n.restart(t)
	_, err = n.Adopt(ctx, runtimes.QEMU, "second")
	require.ErrorIs(t, err, sandbox.ErrNotFound)

	require.NoError(t, n.Retire(nil))
	require.ElementsMatch(t, []string{gvisor, current}, n.Builds())
	copies, err := os.ReadDir(n.config.ProgramDir)
	require.NoError(t, err)
	require.Len(t, copies, 2)
}
