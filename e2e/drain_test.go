package e2e_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

// versionedPool is the pool "default". A new version replaces all its slots.
const versionedPool = `job "default" {
  group "slots" {
    count = 4
    update { max_parallel = 0 }
    migrate {
      max_parallel     = 4
      min_healthy_time = "1ms"
    }
    task "sandbox" {
      driver       = "paddock"
      kill_timeout = %q
      env { VERSION = "%d" }
      config { pool = "default" }
      resources {
        cpu    = 100
        memory = 256
      }
    }
  }
}`

// awaitMove returns once the lease has left its slot, with no call that would place it again.
func (s sandbox) awaitMove(t *testing.T) {
	t.Helper()
	eventually(t, func(t *assert.CollectT) { require.Empty(t, s.view(t).Node) })
}

// requireNothingLost is for a moved lease with a loop that starts many programs a second. On a busy host that is
// as good as constant work, whose stop the node has to mark.
func requireNothingLost(t *testing.T, lease api.Lease) {
	t.Helper()
	require.Subset(t, []string{api.DisturbedClockJumped}, lease.Disturbed)
}

func TestLeasesOutliveTheirSlots(t *testing.T) {
	t.Parallel()
	c, ctx := private(t, devcluster.Config{Nodes: 2, Slots: -1, Spares: -1}), t.Context()
	version, top := 0, t
	update := func(killTimeout string) {
		version++
		c.runJob(top, "default", fmt.Sprintf(versionedPool, killTimeout, version))
	}
	// once repeats no call, so it shows whatever the allocator does not hide.
	once, err := api.NewClient(api.Config{Addr: c.Addr, Token: c.Token, RetryFor: -1})
	require.NoError(t, err)
	lease := func(t *testing.T, req api.LeaseRequest) sandbox {
		return sandbox{Lease: c.lease(t, req).Lease, API: once}
	}
	// A slot that has closed no longer counts.
	awaitLeased := func(t *testing.T, leased int) {
		eventually(t, func(t *assert.CollectT) { require.Equal(t, leased, c.pool(t, "default").Leased) })
	}
	update("5m")
	c.awaitIdle(t, "default", 4)

	t.Run("a new version of the job", func(t *testing.T) {
		busy, broken, writer := lease(t, api.LeaseRequest{}), lease(t, api.LeaseRequest{}), lease(t, mounting("moved", false))
		_, err := once.Exec(ctx, broken.ID, script("kill -9 1; sleep 900"))
		refusal(t, err, api.CodeSandboxFailed)
		writer.sh(t, "echo kept > /data/x; sleep 900 >/dev/null 2>&1 &")
		status, body := c.call(t, http.MethodPost, "/sandboxes", `{"templateID": "base", "timeout": 900}`, "X-API-Key", c.Token)
		require.Equal(t, http.StatusCreated, status, body)
		var e2b struct{ SandboxID string }
		require.NoError(t, json.Unmarshal([]byte(body), &e2b))
		defer func() { assert.NoError(t, once.Release(ctx, e2b.SandboxID)) }()

		// A reader of output neither holds up the move, nor gets a line twice.
		counting, err := once.StartProcess(ctx, busy.ID, api.ProcessRequest{Program: api.Program{
			Command: "until [ -e /enough ]; do echo $((i++)); sleep .05; done",
		}})
		require.NoError(t, err)
		var output []byte
		followed := make(chan error, 1)
		go func() {
			_, err := c.API.Output(ctx, busy.ID, counting.ID, api.Offsets{}, func(e api.OutputEvent) error {
				output = append(output, e.Data...)
				return nil
			})
			followed <- err
		}()

		// Two callers whose commands overlap never leave the lease idle. Each runs until it sees the new slot.
		busy.sh(t, "touch /ran")
		var callers sync.WaitGroup
		var ran [2]int
		for i := range ran {
			callers.Go(func() {
				for seen := ""; seen != "2\n"; ran[i]++ {
					result, err := once.Exec(ctx, busy.ID, script("echo >> /ran; sleep .05; echo $VERSION"))
					if !assert.NoError(t, err) {
						return
					}
					seen = result.Stdout
				}
			})
		}
		update("5m")
		callers.Wait()
		require.Equal(t, strconv.Itoa(ran[0]+ran[1])+"\n", busy.sh(t, "wc -l < /ran"))
		requireNothingLost(t, busy.view(t))
		busy.write(t, "/enough", "")
		require.NoError(t, <-followed)
		require.NotEmpty(t, output)
		for i, line := range strings.Fields(string(output)) {
			require.Equal(t, strconv.Itoa(i), line)
		}

		broken.awaitMove(t)
		_, err = once.Exec(ctx, broken.ID, script("true"))
		require.Equal(t, api.FaultGuest, refusal(t, err, api.CodeSandboxFailed).Fault)
		renewed, err := once.Renew(ctx, broken.ID, api.RenewRequest{})
		require.NoError(t, err)
		require.Equal(t, []any{api.StateFailed, api.ReasonGuestDied, api.FaultGuest}, []any{renewed.State, renewed.Reason, renewed.Fault})
		require.Equal(t, api.StateRunning, broken.reset(t).State)
		broken.sh(t, "true")

		writer.awaitMove(t)
		require.Equal(t, "kept\n", writer.read(t, "/data/x"))
		require.Equal(t, []string{api.DisturbedVolumeAhead}, writer.view(t).Disturbed)

		sandbox{Lease: api.Lease{ID: e2b.SandboxID}, API: once}.awaitMove(t)
		_, body = c.call(t, http.MethodGet, "/sandboxes/"+e2b.SandboxID, "", "X-API-Key", c.Token)
		require.Contains(t, body, `"state":"running"`)
	})

	t.Run("a drain, during which the driver is killed", func(t *testing.T) {
		s := lease(t, api.LeaseRequest{})
		s.sh(t, counter)
		pid := s.counts(t)
		first := script("export KEPT=yes; echo ran >> /once")
		first.ID, first.Session = "once", "shell"
		before := s.exec(t, first)
		wait := sandbox{Lease: s.Lease, API: c.API}.begin(t, "running")

		nodes, _, err := c.nomadAPI(t).Nodes().List(nil)
		require.NoError(t, err)
		for _, node := range nodes {
			if node.Name == s.Node {
				c.must(t, "nomad", "node", "drain", "-enable", "-detach", "-yes", node.ID)
			}
		}
		awaitLeased(t, 0)
		require.Equal(t, s.Node, s.view(t).Node, "it waits for its command")
		plugin, err := c.nodeNamed(t, s.Node).PluginPID()
		require.NoError(t, err)
		require.NoError(t, syscall.Kill(plugin, syscall.SIGKILL))
		require.NoError(t, c.API.WriteFile(ctx, s.ID, "/go", strings.NewReader(""), api.WriteOptions{}))
		result, err := wait()
		require.NoError(t, err)
		require.Equal(t, "before\nafter\n", result.Stdout)

		// The repeat of the command may have placed it again already.
		eventually(t, func(t *assert.CollectT) { require.NotEqual(t, s.Node, s.view(t).Node) })
		require.Equal(t, pid, s.counts(t))
		require.Equal(t, before, s.exec(t, first))
		again := script("echo $KEPT; cat /once")
		again.Session = first.Session
		require.Equal(t, "yes\nran\n", s.exec(t, again).Stdout)
		moved := s.view(t)
		require.NotEqual(t, s.Node, moved.Node)
		requireNothingLost(t, moved)
	})

	t.Run("what outlasts the grace", func(t *testing.T) {
		update("200ms")
		eventually(t, func(t *assert.CollectT) {
			probe, err := once.CreateLease(context.Background(), api.LeaseRequest{})
			require.NoError(t, err)
			defer func() { require.NoError(t, once.Release(context.Background(), probe.ID)) }()
			result, err := once.Exec(context.Background(), probe.ID, script("echo $VERSION"))
			require.NoError(t, err)
			require.Equal(t, "3\n", result.Stdout)
		})
		s, served := lease(t, api.LeaseRequest{}), lease(t, api.LeaseRequest{})
		reply := make(chan string, 1)
		go func() { // with no key, as curl would
			defer close(reply)
			_, body := c.call(t, http.MethodPost, "/v1/leases/"+s.ID+"/exec",
				`{"command": "echo before; echo ran >> /ran; until [ -e /go ]; do sleep .05; done; cat /ran"}`)
			reply <- body
		}()
		s.sh(t, "until [ -e /ran ]; do sleep .05; done")
		served.sh(t, guestServers)
		tunnel, err := once.Dial(ctx, served.ID, 8001)
		require.NoError(t, err)
		defer tunnel.Close()
		b := newBatch(t, c, gatedTask)
		run := b.rollout(t, "--retries", "0")
		require.NoError(t, run.Start())
		episode := sandbox{Lease: api.Lease{ID: b.awaitGate(t, "")}, API: once}

		update("200ms")
		for _, each := range []sandbox{s, episode} {
			eventually(t, func(collect *assert.CollectT) {
				result, err := once.Exec(ctx, each.ID, script("echo $VERSION"))
				assert.NoError(t, err)
				require.Equal(collect, "4\n", result.Stdout)
			})
			each.write(t, "/go", "")
		}
		require.Contains(t, <-reply, `"stdout":"before\nran\n"`)
		// The step goes on in the new slot. It is marked if the move took long enough to upset its own timers,
		// and a run that may not retry then exits with 1.
		err = run.Wait()
		if result := b.results(t)["gated"]; err == nil {
			require.Equal(t, "ok 1", grade(result))
		} else {
			require.Equal(t, "platform_fault null", grade(result))
			require.Contains(t, *result.Error, api.DisturbedClockJumped)
		}

		_, _ = io.Copy(io.Discard, tunnel)
		served.awaitMove(t)
		status, body := c.call(t, http.MethodPatch, "/v1/leases/"+served.ID+"/ports/8000/up", strings.Repeat("a", 1<<20))
		require.Equal(t, http.StatusOK, status, body)
		require.Contains(t, body, `"Bytes": 1048576`)
		require.Equal(t, []string{api.DisturbedConnectionCut}, served.view(t).Disturbed)
	})
}
