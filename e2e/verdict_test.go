package e2e_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

func TestACopyThatLosesAConnectionSaysSo(t *testing.T) {
	c, ctx := shared(t), t.Context()
	s := c.lease(t, api.LeaseRequest{})
	s.sh(t, guestServers)
	require.Equal(t, api.VerdictSound, s.fork(t, 1)[0].Verdict(), "it has no connection yet")

	conn, err := c.API.Dial(ctx, s.ID, 8001)
	require.NoError(t, err)
	defer conn.Close()
	child := s.fork(t, 1)[0]
	restored := c.lease(t, api.LeaseRequest{Snapshot: s.snapshot(t, api.SnapshotRequest{}).ID})
	for _, copied := range []sandbox{child, restored} {
		require.Equal(t, []string{api.DisturbedConnectionCut}, copied.Disturbed)
		require.Equal(t, api.VerdictPlatform, copied.Verdict())
	}
	require.Equal(t, api.VerdictSound, s.view(t).Verdict())

	expected, err := c.API.Fork(ctx, s.ID, api.ForkRequest{Count: 1, DropConnections: true})
	require.NoError(t, err)
	require.NoError(t, c.API.Release(ctx, expected.Leases[0].ID))
	require.Equal(t, api.VerdictSound, expected.Leases[0].Verdict())

	// What the guest does after a fault of ours may only follow from it.
	require.Equal(t, api.VerdictSound, child.exec(t, script("true")).Verdict())
	_, err = c.API.Exec(ctx, child.ID, script("kill -9 1; sleep 900"))
	require.Equal(t, api.FaultPlatform, refusal(t, err, api.CodeSandboxFailed).Fault)
	require.Equal(t, api.FaultPlatform, child.view(t).Fault)
}

// stopSentry stops the runtime of a lease's sandbox, as a stalled disk would, so that any call to it hangs.
func (c *cluster) stopSentry(t *testing.T, s sandbox) (resume func()) {
	t.Helper()
	records, err := filepath.Glob(filepath.Join(c.Nodes[0].StateDir, "leases", s.ID+"-*", "lease.json"))
	require.NoError(t, err)
	require.NotEmpty(t, records)
	text, err := os.ReadFile(records[len(records)-1])
	require.NoError(t, err)
	var record struct {
		State struct{ State struct{ Sandbox string } }
	}
	require.NoError(t, json.Unmarshal(text, &record))
	inSandbox := func(pid int) bool {
		return strings.Contains(procText(pid, "cgroup"), record.State.State.Sandbox+"\n")
	}

	processes, err := os.ReadDir("/proc")
	require.NoError(t, err)
	for _, entry := range processes {
		pid, _ := strconv.Atoi(entry.Name())
		if pid == 0 || !inSandbox(pid) {
			continue
		}
		if parent, _ := strconv.Atoi(procStatus(pid, "PPid")); !inSandbox(parent) {
			require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
			resume = sync.OnceFunc(func() { assert.NoError(t, syscall.Kill(pid, syscall.SIGCONT)) })
			t.Cleanup(resume)
			return resume
		}
	}
	require.Fail(t, "the lease has no sentry")
	return nil
}

func TestASlowSandbox(t *testing.T) {
	t.Parallel()
	c, ctx := private(t, devcluster.Config{Slots: 2}), t.Context()

	t.Run("holds up no other lease", func(t *testing.T) {
		slow, other := c.lease(t, api.LeaseRequest{StandbyAfterSeconds: new(0.1)}), c.lease(t, api.LeaseRequest{})
		slow.sh(t, counter)
		eventually(t, func(t *assert.CollectT) { require.True(t, slow.view(t).Standby) })
		resume := c.stopSentry(t, slow)
		woken := make(chan error, 1)
		go func() { woken <- second(c.API.Exec(ctx, slow.ID, script("true"))) }()
		for range 50 { // the call that wakes it arrives meanwhile
			require.NoError(t, second(c.API.Renew(ctx, slow.ID, api.RenewRequest{})))
			other.sh(t, "true")
		}
		require.Contains(t, c.scrape(t, c.nodeMetrics()), "paddock_slots")
		require.Empty(t, woken)
		resume()
		require.NoError(t, <-woken)
	})

	t.Run("stays running if it is renewed during its pause at the TTL", func(t *testing.T) {
		s := c.lease(t, api.LeaseRequest{OnExpiry: api.OnExpiryPause, FixedTTL: true})
		resume := c.stopSentry(t, s)
		require.NoError(t, second(c.API.Renew(ctx, s.ID, api.RenewRequest{TTLSeconds: new(0.001)})))
		eventually(t, func(t *assert.CollectT) {
			record, _ := os.ReadFile(filepath.Join(c.Nodes[0].StateDir, "leases", s.ID+"-1", "lease.json"))
			require.Contains(t, string(record), "still_since")
		})
		renewed, err := c.API.Renew(ctx, s.ID, api.RenewRequest{TTLSeconds: api.Seconds(time.Hour)})
		require.NoError(t, err)
		require.Equal(t, api.StateRunning, renewed.State)
		resume()
		s.sh(t, "true") // it waits for the outcome of the pause
		require.Equal(t, api.StateRunning, s.view(t).State)
	})

	t.Run("loses no time to a snapshot, also after a pause and a restart", func(t *testing.T) {
		const limit = 5 * time.Second
		s := c.lease(t, api.LeaseRequest{})
		req := limited("touch /began; until [ -e /go ]; do sleep .05; done", limit)
		req.ID = "held"
		var calls sync.WaitGroup
		calls.Go(func() { _, _ = c.API.Exec(ctx, s.ID, req) }) // the pause ends this call
		s.sh(t, "until [ -e /began ]; do sleep .05; done")
		time.AfterFunc(limit+time.Second, c.stopSentry(t, s))
		s.snapshot(t, api.SnapshotRequest{})
		s.pause(t)
		calls.Wait()
		s.resume(t)
		require.NoError(t, syscall.Kill(pluginPID(t, c), syscall.SIGKILL))

		s.sh(t, "sleep 1.5; touch /go") // longer than the moment that an overdue command gets
		result := s.exec(t, req)
		require.Equal(t, new(0), result.ExitCode, "%+v", result)
		require.Equal(t, api.VerdictSound, result.Verdict())
	})
}

func TestAMoveThatStopsWorkSaysSo(t *testing.T) {
	t.Parallel()
	c, ctx := private(t, devcluster.Config{Slots: -1, Spares: -1}), t.Context()
	job := fmt.Sprintf(versionedPool, "200ms", 1)
	c.runJob(t, "default", job)
	c.awaitIdle(t, "default", 4)
	waiting, working, idle := c.lease(t, api.LeaseRequest{}), c.lease(t, api.LeaseRequest{}), c.lease(t, api.LeaseRequest{})
	idle.sh(t, "sleep 900 >/dev/null 2>&1 &")
	process, err := c.API.StartProcess(ctx, working.ID, api.ProcessRequest{Program: api.Program{Command: "until [ -e /go ]; do :; done"}})
	require.NoError(t, err)
	wait := waiting.begin(t, "running")

	c.must(t, "nomad", "job", "stop", "-detach", "default")
	for _, s := range []sandbox{waiting, working, idle} {
		s.awaitMove(t)
	}
	time.Sleep(time.Second) // a shorter stop is no fault
	c.runJob(t, "default", job)

	jumped := []string{api.DisturbedClockJumped}
	waiting.write(t, "/go", "")
	result, err := wait()
	require.NoError(t, err)
	require.Equal(t, jumped, result.Disturbed)

	working.write(t, "/go", "")
	exit, err := c.API.Output(ctx, working.ID, process.ID, api.Offsets{}, func(api.OutputEvent) error { return nil })
	require.NoError(t, err)
	require.Equal(t, jumped, exit.Disturbed)

	idle.sh(t, "true")
	require.Equal(t, api.VerdictSound, idle.view(t).Verdict())
}
