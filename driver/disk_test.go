package driver_test

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// onOwnDisk starts the node again on a file system that the test can fill, and returns the function that does.
func (r *rig) onOwnDisk(t *testing.T) (fill func(room int64) (free func())) {
	dir := r.config.StateDir
	require.NoError(t, r.node.Close())
	identity, err := os.ReadFile(filepath.Join(dir, "node.json"))
	require.NoError(t, err)
	require.NoError(t, syscall.Mount("test", dir, "tmpfs", 0, "size=256m"))
	t.Cleanup(func() {
		if r.node != nil {
			assert.NoError(t, r.node.Close())
		}
		r.node = nil
		assert.NoError(t, driver.Purge(context.Background(), r.config))
		assert.NoError(t, syscall.Unmount(dir, syscall.MNT_DETACH))
	})
	require.NoError(t, os.WriteFile(filepath.Join(dir, "node.json"), identity, 0o600))
	r.node, err = driver.Open(r.config, hclog.NewNullLogger())
	require.NoError(t, err)

	return func(room int64) func() {
		ballast, err := os.Create(filepath.Join(dir, "ballast"))
		require.NoError(t, err)
		defer ballast.Close()
		for block, size := make([]byte, 1<<20), int64(0); ; size += 1 << 20 {
			if _, err := ballast.Write(block); err != nil {
				require.ErrorIs(t, err, syscall.ENOSPC)
				if room > 0 {
					require.NoError(t, ballast.Truncate(size-room))
				}
				return func() { require.NoError(t, os.Remove(ballast.Name())) }
			}
		}
	}
}

func TestAShortageOfDiskIsNeverForgotten(t *testing.T) {
	r, ctx := newRig(t), t.Context()
	fill := r.onOwnDisk(t)
	r.addSlots(t, 2)
	lease := func(t *testing.T) string {
		lease, err := r.api.CreateLease(ctx, api.LeaseRequest{})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, r.api.Release(ctx, lease.ID)) })
		return lease.ID
	}
	requireDisturbed := func(t *testing.T, id string) {
		view, err := r.api.Lease(ctx, id)
		require.NoError(t, err)
		require.Equal(t, []string{api.DisturbedNodeOutOfDisk}, view.Disturbed)
	}

	t.Run("the node takes no lease", func(t *testing.T) {
		defer fill(32 << 20)()
		_, err := r.direct.Hold(ctx, nodeapi.HoldRequest{
			Grant: "grant", Leases: []nodeapi.Route{{ID: "grant", Tenant: api.DefaultTenant, Epoch: 1}},
			Request: api.LeaseRequest{Pool: api.DefaultPool}, TemplateDigest: r.digest,
		})
		require.ErrorContains(t, err, "MiB of disk left")
	})

	t.Run("by a call that was soon over", func(t *testing.T) {
		id, free := lease(t), fill(32<<20)
		require.NoError(t, r.api.WriteFile(ctx, id, "/file", strings.NewReader("text"), api.WriteOptions{}))
		free()
		requireDisturbed(t, id)
	})

	t.Run("for want of room to record it", func(t *testing.T) {
		id, free := lease(t), fill(0)
		require.NoError(t, r.api.KillProcesses(ctx, id))
		free()
		require.Eventually(t, func() bool {
			record, _ := os.ReadFile(filepath.Join(r.config.StateDir, "leases", id+"-1", "lease.json"))
			return strings.Contains(string(record), api.DisturbedNodeOutOfDisk)
		}, 2*time.Minute, 20*time.Millisecond)
		r.restart(t)
		requireDisturbed(t, id)
	})

	t.Run("by a driver that starts during it", func(t *testing.T) {
		id, free := lease(t), fill(32<<20)
		r.restart(t)
		free()
		requireDisturbed(t, id)
	})
}
