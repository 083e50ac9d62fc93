package box_test

import (
	"context"
	"path/filepath"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/driver/box"
	"github.com/paddock-rl/paddock/guest"
	"github.com/paddock-rl/paddock/image"
	"github.com/paddock-rl/paddock/sandbox"
	"github.com/paddock-rl/paddock/sandbox/gvisor"
	"github.com/paddock-rl/paddock/store"
	"github.com/paddock-rl/paddock/toolchain"
	"github.com/paddock-rl/paddock/toolchain/toolchaintest"
)

// boot returns a gVisor sandbox on the base root. The template that it pins is an empty one, which spares an import.
func boot(t *testing.T) *box.Box {
	ctx := t.Context()
	blobs, err := store.Open(ctx, t.TempDir())
	require.NoError(t, err)
	t.Cleanup(func() { blobs.Close() })
	digest, err := image.ImportDir(ctx, blobs, t.TempDir(), image.Manifest{})
	require.NoError(t, err)
	cache, err := image.OpenCache(t.TempDir(), blobs, 0, hclog.NewNullLogger())
	require.NoError(t, err)
	t.Cleanup(func() { cache.Close() })
	root, err := cache.Acquire(ctx, digest)
	require.NoError(t, err)

	runsc, err := toolchain.Runsc(ctx)
	require.NoError(t, err)
	base, err := toolchain.BaseRoot(ctx)
	require.NoError(t, err)
	agent := filepath.Join(toolchaintest.Binaries(t, "paddock-guest"), "paddock-guest")
	runtime, err := gvisor.New(gvisor.Config{Runsc: runsc, Agent: agent, Dir: t.TempDir()})
	require.NoError(t, err)
	sb, err := runtime.Boot(ctx, sandbox.Spec{
		ID: "box", Layers: []string{base}, Weight: 100, Shape: sandbox.Shape{VCPUs: 1, MemoryMB: 256, DiskMB: 64, Processes: 256},
	})
	require.NoError(t, err)
	b := box.Open(ctx, "box", box.Origin{}, root, sb)
	t.Cleanup(func() { require.NoError(t, b.Kill(context.WithoutCancel(ctx))) })
	require.NoError(t, b.Err())
	return b
}

// A guest's loop stands in for a stub that spins, which cannot be brought about at will.
func TestWhatSpinsInASleepingSandboxIsStopped(t *testing.T) {
	b := boot(t)
	run := func(id, script string) string {
		agent, done, err := b.Use()
		require.NoError(t, err)
		defer done()
		result, err := agent.Run(t.Context(), guest.Command{ID: id, Script: script, MaxOutput: 100})
		require.NoError(t, err)
		return string(result.Stdout)
	}
	run("spin", "mkfifo /up; (echo >/up; while :; do :; done) >/dev/null 2>&1 & echo $! >/pid; cat /up; sleep 0.2")
	b.Sleep(false)

	last := time.Duration(-1)
	require.Eventually(t, func() bool {
		before := last
		last = b.Usage().CPU()
		return last == before
	}, time.Minute, 200*time.Millisecond)
	require.Equal(t, "alive\n", run("look", "kill -0 $(cat /pid) && echo alive"))
}
