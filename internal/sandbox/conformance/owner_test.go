package conformance_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// ownerEnv holds an owner as JSON, and makes the test's program that owner.
const ownerEnv = "PADDOCK_TEST_OWNER"

// owner stands for a driver: a process that takes a snapshot of a sandbox, and can be killed at it.
type owner struct {
	GVisor *gvisor.Config
	QEMU   *qemu.Config

	Sandbox, Snapshot string
}

func TestMain(m *testing.M) {
	if text := os.Getenv(ownerEnv); text != "" {
		fmt.Fprintln(os.Stderr, "the owner failed:", own(context.Background(), text))
		os.Exit(1)
	}
	m.Run()
}

func (o owner) open() (conformance.Runtime, error) {
	if o.QEMU != nil {
		return qemu.New(*o.QEMU)
	}
	return gvisor.New(*o.GVisor)
}

// own prints a line and takes a snapshot, while calls go to and fro. It returns only if it fails.
func own(ctx context.Context, text string) error {
	var o owner
	if err := json.Unmarshal([]byte(text), &o); err != nil {
		return err
	}
	runtime, err := o.open()
	if err != nil {
		return err
	}
	box, err := runtime.Adopt(ctx, o.Sandbox)
	if err != nil {
		return err
	}
	stream, err := box.Channel()
	if err != nil {
		return err
	}
	client, err := guest.Connect(ctx, stream)
	if err != nil {
		return err
	}
	failed := make(chan error)
	go func() {
		fmt.Println("saving")
		if err := box.Snapshot(ctx, o.Snapshot); err != nil {
			failed <- err
		}
		fmt.Println("saved")
	}()
	go func() {
		for {
			if err := client.WriteFile(ctx, guest.File{Path: "/tmp/traffic"}, strings.NewReader(strings.Repeat("x", 100<<10))); err != nil {
				failed <- err
			}
		}
	}()
	return <-failed
}

// killAfter starts the owner, and kills it once its snapshot has taken so long, or is whole. It returns how
// long the snapshot went on.
func (o owner) killAfter(t *testing.T, limit time.Duration) time.Duration {
	text, err := json.Marshal(o)
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), ownerEnv+"="+string(text))
	cmd.Stderr = os.Stderr
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	lines := bufio.NewScanner(out)
	saving := lines.Scan()
	began := time.Now()
	timer := time.AfterFunc(limit, func() { cmd.Process.Kill() })
	defer timer.Stop()
	lines.Scan()
	took := time.Since(began)
	cmd.Process.Kill()
	require.EqualError(t, cmd.Wait(), "signal: killed")
	require.True(t, saving)
	return took
}

func TestSandboxOutlivesAnOwnerThatIsKilledDuringASnapshot(t *testing.T) {
	agent := toolchaintest.Binary(t, "paddock-guest")
	t.Run("sentry", func(t *testing.T) {
		killOwners(t, 6, owner{GVisor: &gvisor.Config{Sentry: toolchaintest.Binary(t, "paddock-sentry"), Agent: agent}})
	})
	t.Run("runsc", func(t *testing.T) {
		runsc, err := toolchain.FromEnv().Get(t.Context(), "runsc")
		require.NoError(t, err)
		killOwners(t, 6, owner{GVisor: &gvisor.Config{Runsc: runsc, Agent: agent}})
	})
	t.Run("qemu", func(t *testing.T) {
		cache, err := toolchain.FromEnv().Path()
		require.NoError(t, err)
		q := toolchaintest.QEMU(t)
		killOwners(t, 4, owner{QEMU: &qemu.Config{
			Root: q.Root, QEMU: q.Binary, Kernel: toolchaintest.Kernel(t), Accelerator: qemu.Emulation,
			Init: toolchaintest.Binary(t, "paddock-init"), Agent: agent, Disks: filepath.Join(cache, "test", "disks"),
		}})
	})
}

// size adds up a snapshot's files in steps of 8 MiB, since the last few bytes may follow the guest's release.
func size(t *testing.T, dir string) (steps int64) {
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, entry := range entries {
		info, err := entry.Info()
		require.NoError(t, err)
		steps += info.Size() >> 23
	}
	return steps
}

// killOwners spreads so many kills over the length of a snapshot.
func killOwners(t *testing.T, kills int, o owner) {
	h := conformance.NewHost(t, func(t *testing.T, dir string) conformance.Runtime {
		if o.QEMU != nil {
			o.QEMU.Dir = dir
		} else {
			o.GVisor.Dir = dir
		}
		runtime, err := o.open()
		require.NoError(t, err)
		return runtime
	})
	g := h.Boot(h.Spec())
	pid := g.Sh("sleep 900 >/dev/null 2>&1 & echo $!")
	if o.GVisor != nil {
		g.Sh("yes | head -c 100M >/dev/shm/ballast") // The snapshot then outlasts its owner.
	}
	o.Sandbox = g.Spec.ID

	limit := time.Hour
	var whole time.Duration
	for kill := range kills + 1 {
		require.NoError(t, g.Client.Close())
		g.Detach()
		o.Snapshot = t.TempDir()
		took := o.killAfter(t, limit)
		if kill == 0 {
			whole = took
		}
		limit = whole * time.Duration(kill) / time.Duration(kills)

		box, err := h.Runtime.Adopt(h.Context(), o.Sandbox)
		require.NoError(t, err)
		written := size(t, o.Snapshot)
		box.Detach()
		g = h.Adopt(g.Spec)
		// Each call is the only traffic, so one whose bytes went unnoticed would never end.
		for range 20 {
			require.NoError(t, g.Client.Forget(h.Context()))
		}
		g.Sh("kill -0 " + pid)
		require.Equal(t, written, size(t, o.Snapshot), "the guest was still held after Adopt, and would be blamed for its silence")
		require.NoError(t, os.RemoveAll(o.Snapshot))
	}
	h.Restore(g.Spec, g.Save()).Sh("kill -0 " + pid)
}
