package e2e_test

import (
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

// spinningPool has six slots that can each use every core. On each core they outweigh a slot of the pool "default" six times.
const spinningPool = `job "spinning" {
  group "slots" {
    count = 6
    task "sandbox" {
      driver = "paddock"
      config {
        pool  = "spinning"
        vcpus = %d
      }
      resources {
        cpu    = %d
        memory = 256
      }
    }
  }
}`

func work(rounds int) string {
	return fmt.Sprintf("awk 'BEGIN { for (i = 0; i < %d; i++) sum += i }'", rounds)
}

func TestABusyNodeChangesNoOutcome(t *testing.T) {
	c, ctx := private(t, devcluster.Config{Slots: 1}), t.Context()
	cores := runtime.NumCPU()
	c.runJob(t, "spinning", fmt.Sprintf(spinningPool, cores, 100*cores))
	c.awaitIdle(t, "spinning", 6)
	s := c.lease(t, api.LeaseRequest{})

	// Half a second of work, by the host's count of CPU time, has two seconds to finish.
	const sample, limit = 5_000_000, 2 * time.Second
	task := work(sample * 500 / int(s.exec(t, script(work(sample))).CPUMS))

	var spinners []sandbox
	for range 6 {
		spinner := c.lease(t, api.LeaseRequest{Pool: "spinning"})
		spinner.sh(t, fmt.Sprintf("for i in $(seq %d); do (until [ -e /spin ]; do sleep .1; done; while :; do :; done) >/dev/null 2>&1 & done", cores))
		spinners = append(spinners, spinner)
	}
	for _, spinner := range spinners {
		spinner.write(t, "/spin", "")
	}
	eventually(t, func(t *assert.CollectT) {
		require.Contains(t, c.scrape(t, c.nodeMetrics()), "\npaddock_cpu_saturated 1\n")
	})

	t.Run("a step", func(t *testing.T) {
		result := s.exec(t, limited(task, limit))
		require.Equal(t, new(0), result.ExitCode, "%+v", result)
		t.Logf("%d ms of work took %d ms, of which %d were withheld", result.CPUMS, result.DurationMS, result.CPUWaitMS)
		require.Positive(t, result.CPUWaitMS)
		require.Equal(t, api.VerdictSound, result.Verdict())
	})

	t.Run("a step that is too slow anywhere", func(t *testing.T) {
		require.True(t, s.exec(t, limited(task, limit/8)).TimedOut)
	})

	t.Run("a background process", func(t *testing.T) {
		process, err := c.API.StartProcess(ctx, s.ID, api.ProcessRequest{Program: api.Program{Command: task}, TimeoutSeconds: api.Seconds(limit)})
		require.NoError(t, err)
		exit, err := c.API.Output(ctx, s.ID, process.ID, api.Offsets{}, func(api.OutputEvent) error { return nil })
		require.NoError(t, err)
		require.Equal(t, api.ProcessExit{}, exit)
	})

	t.Run("an endless loop, and a hang", func(t *testing.T) {
		for _, command := range []string{"while :; do :; done", "for i in 1 2 3 4; do (while :; do :; done) & done; wait", "sleep 900"} {
			for _, grading := range []bool{false, true} {
				req := limited(command, 200*time.Millisecond)
				req.Grading = grading
				result := s.exec(t, req)
				require.True(t, result.TimedOut, command)
				require.Equal(t, api.VerdictSound, result.Verdict(), command)
			}
		}
	})

	t.Run("a verifier under its own timer", func(t *testing.T) {
		verify := script("timeout 2 " + task)
		verify.Grading = true
		result := s.exec(t, verify)
		// Programs outside the node, such as other tests, can starve even a verifier. A trainer would try again.
		for tries := 1; tries < 10 && result.Verdict() == api.VerdictPlatform; tries++ {
			result = s.exec(t, verify)
		}
		require.Equal(t, new(0), result.ExitCode, "%+v", result)
		require.Equal(t, api.VerdictSound, result.Verdict())
	})
}
