package e2e_test

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

func TestLeasesSurviveRestarts(t *testing.T) {
	t.Parallel()
	c := private(t, devcluster.Config{Slots: 3})
	node := c.Nodes[0]
	s, asleep, broken := c.lease(t, api.LeaseRequest{}), c.lease(t, api.LeaseRequest{}), c.lease(t, api.LeaseRequest{})
	asleep.write(t, "/mine", "still here")
	_, err := c.API.Exec(t.Context(), broken.ID, script("kill -9 1; sleep 900"))
	refusal(t, err, api.CodeSandboxFailed)

	for _, restart := range []struct {
		name string
		do   func(*testing.T) error
	}{
		{"the driver is killed", func(t *testing.T) error { return syscall.Kill(pluginPID(t, c), syscall.SIGKILL) }},
		{"the Nomad agent is killed", func(t *testing.T) error { return node.Restart(t.Context(), os.Kill) }},
		{"the Nomad agent is stopped", func(t *testing.T) error { return node.Restart(t.Context(), syscall.SIGTERM) }},
		{"the allocator is killed", func(t *testing.T) error { return c.Allocator.Restart(t.Context(), os.Kill) }},
	} {
		t.Run(restart.name, func(t *testing.T) {
			earlier := script("rm -f /runs /go; date +%N")
			earlier.ID = filepath.Base(t.Name())
			before := s.exec(t, earlier)
			outcome := make(chan api.ExecResult)
			go func() {
				result, err := c.API.Exec(t.Context(), s.ID, script("echo before; echo ran >> /runs; until [ -e /go ]; do sleep .05; done; echo after"))
				assert.NoError(t, err)
				outcome <- result
			}()
			s.sh(t, "until [ -e /runs ]; do sleep .05; done")

			require.NoError(t, restart.do(t))

			require.Equal(t, "ran\n", s.sh(t, "touch /go; cat /runs"))
			result := <-outcome
			require.Equal(t, "before\nafter\n", result.Stdout)
			require.Empty(t, result.Disturbed)
			require.Equal(t, before, s.exec(t, earlier))
			require.Equal(t, "still here", asleep.read(t, "/mine"))
			require.Equal(t, api.ReasonGuestDied, broken.view(t).Reason)
		})
	}

	t.Run("a timeout holds across a restart", func(t *testing.T) {
		outcome := make(chan api.ExecResult)
		go func() {
			result, err := c.API.Exec(t.Context(), s.ID, limited("touch /began; sleep 900", 3*time.Second))
			assert.NoError(t, err)
			outcome <- result
		}()
		s.sh(t, "until [ -e /began ]; do sleep .05; done")
		require.NoError(t, syscall.Kill(pluginPID(t, c), syscall.SIGKILL))
		require.True(t, (<-outcome).TimedOut)
	})

	t.Run("a grade meets faults", func(t *testing.T) { testGradesMeetFaults(t, c, s) })

	t.Run("Consul is down", func(t *testing.T) {
		require.NoError(t, c.Consul.Kill(os.Kill))
		s.reset(t)
		s.write(t, "/x", "no Consul")
		require.Equal(t, "no Consul", s.sh(t, "cat /x"))
		_, err := c.API.Renew(t.Context(), s.ID, api.RenewRequest{})
		require.NoError(t, err)
		require.NoError(t, c.API.Release(t.Context(), broken.ID))
		ended := broken.view(t)
		require.Equal(t, []any{api.ReasonReleased, api.FaultGuest}, []any{ended.Reason, ended.Fault})
		require.Contains(t, ended.Detail, api.ReasonGuestDied)

		require.NoError(t, c.Consul.Start(t.Context()))
		next := c.lease(t, api.LeaseRequest{})
		next.sh(t, "true")
		require.Equal(t, "no Consul", s.read(t, "/x"))
	})

	t.Run("a node that was lost kills its stale leases", func(t *testing.T) {
		plugin := pluginPID(t, c)
		require.NoError(t, syscall.Kill(plugin, syscall.SIGSTOP))
		_, err := c.API.Exec(t.Context(), s.ID, script("true"))
		require.NoError(t, syscall.Kill(plugin, syscall.SIGCONT))
		require.Equal(t, api.FaultPlatform, refusal(t, err, api.CodeLeaseEnded).Fault)
		c.awaitIdle(t, "default", 3)
		require.Equal(t, api.ReasonNodeLost, s.view(t).Reason)
		require.Equal(t, api.ReasonNodeLost, asleep.view(t).Reason)
	})

	t.Run("a stopped pool pauses its leases and leaves nothing", func(t *testing.T) {
		last := c.lease(t, api.LeaseRequest{})
		c.must(t, "nomad", "job", "stop", "-detach", "-purge", devcluster.PoolJob)
		eventually(t, func(t *assert.CollectT) {
			require.True(t, last.view(t).Moving())
			require.Empty(t, sentries(c))
			for _, dir := range []string{"leases", "tasks"} {
				entries, err := os.ReadDir(filepath.Join(node.StateDir, dir))
				require.NoError(t, err)
				require.Empty(t, entries, dir)
			}
		})
	})
}
