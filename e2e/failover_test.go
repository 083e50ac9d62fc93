package e2e_test

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
	"github.com/paddock-rl/paddock/internal/ledger"
)

func (c *cluster) nodeNamed(t *testing.T, name string) *devcluster.Node {
	t.Helper()
	for _, node := range c.Nodes {
		if node.Name == name {
			return node
		}
	}
	require.FailNow(t, "no such node", name)
	return nil
}

// blobs lists the blobs of the cluster's store.
func (c *cluster) blobs(t *testing.T) map[string]bool {
	found := map[string]bool{}
	require.NoError(t, filepath.WalkDir(filepath.Join(c.Dir, "store", "blobs"), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			found[path] = true
		}
		return err
	}))
	return found
}

func TestSnapshotsAcrossNodes(t *testing.T) {
	t.Parallel()
	c, ctx := private(t, devcluster.Config{Nodes: 2, Slots: 6, AllocatorArgs: []string{"--collect-min-age", "1ms"}}), t.Context()
	records, err := ledger.Open(ledger.Config{Address: c.ConsulAddr})
	require.NoError(t, err)
	// crowd takes every free slot on a node, so that what follows must go to the other.
	crowd := func(t *testing.T, node string) {
		free := 6 - c.pool(t, "default").Leased
		group, err := c.API.CreateGroup(ctx, api.GroupRequest{Count: free})
		require.NoError(t, err)
		for _, lease := range group.Leases {
			t.Cleanup(func() { assert.NoError(t, c.API.Release(context.Background(), lease.ID)) })
			if lease.Node != node {
				require.NoError(t, c.API.Release(ctx, lease.ID))
			}
		}
	}

	t.Run("a fork fills the parent's node first", func(t *testing.T) {
		s := c.lease(t, api.LeaseRequest{})
		s.sh(t, counter)
		pid, near := s.counts(t), 0
		for _, child := range s.fork(t, 4) {
			require.Equal(t, pid, child.counts(t))
			if child.Node == s.Node {
				near++
			}
		}
		require.Equal(t, 2, near)
	})
	t.Run("a fork's child is resumed on another node, and resets there", func(t *testing.T) {
		parent := c.lease(t, api.LeaseRequest{})
		parent.write(t, "/x", "forked")
		s := parent.fork(t, 1)[0]
		s.write(t, "/x", "paused")
		s.pause(t)
		_, err := c.API.Collect(ctx)
		require.NoError(t, err)
		crowd(t, s.Node)
		require.NotEqual(t, s.Node, s.resume(t).Node)
		require.Equal(t, "paused", s.read(t, "/x"))
		s.reset(t)
		require.Equal(t, "forked", s.read(t, "/x"))
	})
	t.Run("a damaged snapshot gives an error and no sandbox", func(t *testing.T) {
		s := c.lease(t, api.LeaseRequest{})
		s.sh(t, "head -c 4000000 /dev/urandom > /x")
		before := c.blobs(t)
		snapshot := s.snapshot(t, api.SnapshotRequest{})
		crowd(t, s.Node)
		var largest string
		var data []byte
		for path := range c.blobs(t) {
			if content, err := os.ReadFile(path); !before[path] && err == nil && len(content) > len(data) {
				largest, data = path, content
			}
		}
		data[len(data)/2] ^= 1
		for _, damage := range []func() error{
			func() error { return os.WriteFile(largest, data, 0o600) },
			func() error { return os.Remove(largest) },
		} {
			require.NoError(t, damage())
			_, err := c.API.CreateLease(ctx, api.LeaseRequest{Snapshot: snapshot.ID})
			require.Contains(t, refusal(t, err, api.CodeUnsatisfiable).Message, snapshot.ID)
		}
	})
	t.Run("a full disk loses neither the lease nor an earlier snapshot", func(t *testing.T) {
		s := c.lease(t, api.LeaseRequest{})
		s.write(t, "/x", "kept")
		earlier := s.snapshot(t, api.SnapshotRequest{})
		impatient, err := api.NewClient(api.Config{Addr: c.Addr, Token: c.Token, RetryFor: -1})
		require.NoError(t, err)

		dir := filepath.Join(c.nodeNamed(t, s.Node).StateDir, "snapshots")
		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		require.NoError(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=64k"))
		for _, entry := range entries {
			require.NoError(t, os.Mkdir(filepath.Join(dir, entry.Name()), 0o700))
		}
		_, snapshotErr := impatient.CreateSnapshot(ctx, s.ID, api.SnapshotRequest{})
		_, pauseErr := impatient.Pause(ctx, s.ID, api.PauseRequest{})
		require.NoError(t, syscall.Unmount(dir, syscall.MNT_DETACH))
		require.Contains(t, refusal(t, snapshotErr, api.CodeUnavailable).Message, "no room")
		require.Contains(t, refusal(t, pauseErr, api.CodeUnavailable).Message, "no room")

		require.Equal(t, "kept", s.read(t, "/x"))
		require.Equal(t, "kept", c.lease(t, api.LeaseRequest{Snapshot: earlier.ID}).read(t, "/x"))
	})
	t.Run("a driver that is killed at any point of a pause loses nothing", func(t *testing.T) {
		s := c.lease(t, api.LeaseRequest{})
		sum := s.sh(t, "head -c 16000000 /dev/urandom > /x; md5sum /x")
		began := time.Now()
		s.pause(t)
		whole := time.Since(began)
		for _, share := range []float64{0.1, 0.4, 0.9} {
			plugin, err := c.nodeNamed(t, s.resume(t).Node).PluginPID()
			require.NoError(t, err)
			killed := make(chan error)
			time.AfterFunc(time.Duration(share*float64(whole)), func() { killed <- syscall.Kill(plugin, syscall.SIGKILL) })
			s.pause(t) // the client repeats it
			require.NoError(t, <-killed)
			c.awaitIdle(t, "default", 6)
		}
		s.resume(t)
		require.Equal(t, sum, s.sh(t, "md5sum /x"))
	})

	t.Run("a lease with checkpoints outlives its node", func(t *testing.T) {
		c.awaitIdle(t, "default", 6)
		s := c.lease(t, api.LeaseRequest{Checkpoint: true})
		other := c.Nodes[0].Name
		if other == s.Node {
			other = c.Nodes[1].Name
		}
		writing := mounting("lost", false)
		writing.Checkpoint = true
		var fresh, writer sandbox
		t.Run("two more leases on its node", func(inner *testing.T) {
			crowd(inner, other)
			fresh, writer = c.lease(t, api.LeaseRequest{Checkpoint: true}), c.lease(t, writing)
		})
		s.sh(t, counter)
		pid := s.counts(t)
		step := s.exec(t, script("echo saved > /x")).Step
		eventually(t, func(t *assert.CollectT) {
			record, err := records.Leases.Get(ctx, s.ID)
			require.NoError(t, err)
			require.True(t, record.Saved != nil && record.Saved.Step == step, "%+v", record.Saved)
		})
		s.write(t, "/x", "not saved")

		plugin, err := c.nodeNamed(t, s.Node).PluginPID()
		require.NoError(t, err)
		require.NoError(t, syscall.Kill(plugin, syscall.SIGSTOP))
		_, lost := c.API.Exec(ctx, s.ID, script("true"))
		require.NoError(t, syscall.Kill(plugin, syscall.SIGCONT))

		rolledBack := refusal(t, lost, api.CodeRolledBack)
		require.Equal(t, []any{&step, api.FaultPlatform}, []any{rolledBack.Step, rolledBack.Fault})
		c.awaitIdle(t, "default", 6) // the node is back, and has killed what it had
		_, err = c.API.ReadFile(ctx, s.ID, "/x")
		refusal(t, err, api.CodeRolledBack)
		_, err = c.API.Pause(ctx, s.ID, api.PauseRequest{})
		refusal(t, err, api.CodeRolledBack)
		require.Equal(t, api.ReasonNodeLost, writer.view(t).Reason)
		require.Equal(t, api.StateEnded, writer.view(t).State, "a lease with a writable volume does not fail over")

		require.Equal(t, &api.Rollback{Step: 0}, fresh.view(t).RolledBack)
		fresh.resume(t)
		fresh.sh(t, "true")
		crowd(t, s.Node)
		resumed := s.resume(t)
		require.Equal(t, []any{other, step, (*api.Rollback)(nil)}, []any{resumed.Node, resumed.Step, resumed.RolledBack})
		require.Equal(t, "saved\n", s.read(t, "/x"))
		require.Equal(t, pid, s.counts(t))
	})

	t.Run("what nothing uses goes", func(t *testing.T) {
		c.awaitIdle(t, "default", 6)
		eventually(t, func(collect *assert.CollectT) {
			require.NoError(collect, records.Snapshots.Sweep(ctx, time.Now().Add(time.Hour)))
			_, err := c.API.Collect(ctx)
			require.NoError(collect, err)
			require.Less(collect, len(c.blobs(t)), 8, "only the template is left")
			for _, node := range c.Nodes {
				pages, _ := filepath.Glob(filepath.Join(node.StateDir, "snapshots", "*", "*", "pages*"))
				require.Empty(collect, strings.Join(pages, " "))
			}
		})
	})
}
