package e2e_test

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

// install puts a program into dir as a package manager would. The suffix makes it another build.
func install(t *testing.T, dir, name, suffix string) {
	t.Helper()
	installFrom(t, binaries(t), dir, name, suffix)
}

// installFrom is install for a program in the directory source.
func installFrom(t *testing.T, source, dir, name, suffix string) {
	t.Helper()
	program, err := os.ReadFile(filepath.Join(source, name))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "new"), append(program, suffix...), 0o755))
	require.NoError(t, os.Rename(filepath.Join(dir, "new"), filepath.Join(dir, name)))
}

func TestSavedStateOutlivesUpgradesAndRestarts(t *testing.T) {
	t.Parallel()
	ctx, config := t.Context(), devcluster.Config{BinDir: t.TempDir(), Slots: 3}
	for _, name := range []string{"paddock", "paddock-guest", "paddock-sentry", "nomad-driver-paddock"} {
		install(t, config.BinDir, name, "")
	}
	c, err := start(config)
	require.NoError(t, err)
	defer func() { require.NoError(t, c.remove()) }()
	lease := func(req api.LeaseRequest) sandbox {
		lease, err := c.API.CreateLease(ctx, req)
		require.NoError(t, err)
		return sandbox{Lease: lease, API: c.API}
	}
	snapshot := func(s sandbox) api.Snapshot {
		snapshot, err := c.API.CreateSnapshot(ctx, s.ID, api.SnapshotRequest{})
		require.NoError(t, err)
		return snapshot
	}

	running, paused := lease(api.LeaseRequest{}), lease(mounting("kept", false))
	running.write(t, "/x", "old build")
	old := snapshot(running)
	paused.sh(t, "echo volume > /data/x; echo sandbox > /x")
	paused.pause(t)

	install(t, config.BinDir, "paddock-guest", "an upgrade")
	require.NoError(t, c.Nodes[0].Restart(ctx, syscall.SIGTERM))
	require.Equal(t, "old build", running.read(t, "/x"))
	require.Equal(t, old.Needs, snapshot(running).Needs, "a sandbox stays on the build that it began on")
	running.reset(t)
	require.NotEqual(t, old.Needs.Build, snapshot(running).Needs.Build, "a template starts on the new one")

	require.NoError(t, c.Stop())
	config.Dir = c.Dir
	c.Cluster, err = devcluster.Start(ctx, config)
	require.NoError(t, err)
	c.API, err = c.clientOf(c.Addr)
	require.NoError(t, err)
	paused.API = c.API
	paused.resume(t)
	require.Equal(t, "volume\nsandbox\n", paused.sh(t, "cat /data/x /x"))
	require.Equal(t, "old build", lease(api.LeaseRequest{Snapshot: old.ID}).read(t, "/x"))

	t.Run("an ordinary task has its volume_mount, /alloc and /local", func(t *testing.T) {
		spec := filepath.Join(t.TempDir(), "volume.hcl")
		require.NoError(t, os.WriteFile(spec, []byte("type = \"host\"\nname = \"host\"\nplugin_id = \"mkdir\"\n"), 0o600))
		c.must(t, "nomad", "volume", "create", spec)
		c.runJob(t, "mounts", `job "mounts" {
  type = "batch"
  group "g" {
    volume "v" {
      type   = "host"
      source = "host"
    }
    task "t" {
      driver = "paddock"
      config {
        command = "sh"
        args    = ["-c", "cp /local/in /alloc/data/passed && ! touch /ro/x && cp /alloc/data/passed /rw/out"]
      }
      volume_mount {
        volume      = "v"
        destination = "/rw"
      }
      volume_mount {
        volume      = "v"
        destination = "/ro"
        read_only   = true
      }
      template {
        data        = "from the job"
        destination = "local/in"
      }
    }
  }
}`)
		eventually(t, func(t *assert.CollectT) {
			found, _ := filepath.Glob(filepath.Join(c.Nodes[0].DataDir, "host_volumes", "*", "out"))
			require.Len(t, found, 1)
			out, err := os.ReadFile(found[0])
			require.NoError(t, err)
			require.Equal(t, "from the job", string(out))
		})
	})
}
