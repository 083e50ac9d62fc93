package e2e_test

import (
	"fmt"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

const (
	litter = `touch /litter /tmp/litter /dev/shm/litter /root/litter; rm /usr/bin/git; echo 'export LITTER=1' >> /etc/bash.bashrc
		setsid python3 -m http.server 8000 >/dev/null 2>&1 &
		until curl -s localhost:8000 >/dev/null; do sleep .05; done`
	survey = `ls -A / /tmp /dev/shm /root; command -v git; md5sum /etc/bash.bashrc; env | sort; ps -eo comm | sort; curl -s localhost:8000; echo $?`
)

func TestNothingOfAnEpisodeRemains(t *testing.T) {
	c := shared(t)
	// With every other slot taken, each lease below is on the same one.
	for range sharedSlots - 1 {
		c.lease(t, api.LeaseRequest{})
	}
	s := c.lease(t, api.LeaseRequest{})
	clean := s.sh(t, survey)

	s.sh(t, litter)
	require.NotEqual(t, clean, s.sh(t, survey))
	require.Equal(t, s.ID, s.reset(t).ID)
	require.Equal(t, clean, s.sh(t, survey), "after a reset")

	require.NoError(t, c.API.Release(t.Context(), s.ID))
	s = c.lease(t, api.LeaseRequest{Env: map[string]string{"LITTER": "1"}})
	s.sh(t, litter)
	require.NoError(t, c.API.Release(t.Context(), s.ID))
	require.Equal(t, clean, c.lease(t, api.LeaseRequest{}).sh(t, survey), "for the slot's next holder")
}

// smallPool runs a pool of one small slot, for tests that fill it up.
func smallPool(t *testing.T, c *cluster) string {
	c.runJob(t, "small", `job "small" {
  group "slots" {
    task "sandbox" {
      driver = "paddock"
      env { FROM_JOB = "yes" }
      config {
        pool          = "small"
        disk_mb       = 64
        max_processes = 64
      }
      resources { memory = 256 }
    }
  }
}`)
	c.awaitIdle(t, "small", 1)
	return "small"
}

func TestDestructionStaysInItsSandbox(t *testing.T) {
	c := shared(t)
	neighbour := c.lease(t, api.LeaseRequest{})
	neighbour.write(t, "/mine", "intact")
	s := c.lease(t, api.LeaseRequest{Pool: smallPool(t, c)})
	require.Equal(t, "yes\n", s.sh(t, "echo $FROM_JOB"))

	// Whatever becomes of the command, it must never look like our fault.
	wreckIn := func(t *testing.T, s sandbox, command string, limit time.Duration) (api.ExecResult, error) {
		result, err := s.API.Exec(t.Context(), s.ID, limited(command, limit))
		if err != nil {
			require.Equal(t, api.FaultGuest, refusal(t, err, api.CodeSandboxFailed).Fault, err)
		}
		require.Empty(t, s.view(t).Disturbed)
		return result, err
	}
	wreck := func(t *testing.T, command string, limit time.Duration) (api.ExecResult, error) {
		return wreckIn(t, s, command, limit)
	}

	// It takes half a minute to give up on an agent, so this one runs beside the rest.
	var beside sync.WaitGroup
	defer beside.Wait()
	beside.Go(func() {
		t.Run("a stopped agent", func(t *testing.T) {
			stopped := c.lease(t, api.LeaseRequest{})
			if result, err := wreckIn(t, stopped, "kill -STOP 1; sleep 900", time.Second); err == nil {
				require.True(t, result.TimedOut)
			}
			require.Equal(t, "intact", neighbour.sh(t, "cat /mine"))
			require.Equal(t, api.StateRunning, stopped.reset(t).State)
			stopped.sh(t, "true")
		})
	})

	run := func(name string, test func(*testing.T)) {
		t.Run(name, test)
		require.Equal(t, "intact", neighbour.sh(t, "cat /mine"), "after %s", name)
		require.Equal(t, api.StateRunning, s.reset(t).State)
		require.Equal(t, "1\n", s.sh(t, "python3 -c 'print(1)' | tee /tmp/x"), "after %s", name)
	}
	run("a fork bomb", func(t *testing.T) {
		if result, err := wreck(t, "f() { f | f & }; f; while :; do :; done", 3*time.Second); err == nil {
			require.True(t, result.TimedOut || result.OOMKilled || *result.ExitCode != 0, "%+v", result)
		}
	})
	run("a full disk", func(t *testing.T) {
		result, err := wreck(t, "cat /dev/zero > /tmp/fill", patience)
		require.NoError(t, err)
		require.Contains(t, result.Stderr, "No space left on device")
		err = s.API.WriteFile(t.Context(), s.ID, "/more", strings.NewReader(strings.Repeat("x", 1<<20)), api.WriteOptions{})
		require.Equal(t, api.FaultGuest, refusal(t, err, api.CodeTooLarge).Fault)
	})
	run("memory that belongs to no process", func(t *testing.T) {
		result, err := wreck(t, `python3 -c "import os
fd = os.memfd_create('x')
while True: os.write(fd, b'x' * (1 << 20))"`, patience)
		require.True(t, err == nil && result.OOMKilled || s.view(t).Reason == api.ReasonOOM, "%+v %v", result, err)
	})
	run("rm -rf /", func(t *testing.T) {
		_, err := wreck(t, "rm -rf --no-preserve-root / 2>/dev/null", patience)
		require.NoError(t, err)
		require.Equal(t, new(127), s.exec(t, script("true")).ExitCode)
		s.write(t, "/etc/x", "files need no program from the image")
		require.Equal(t, "files need no program from the image", s.read(t, "/etc/x"))
	})
	run("kill -9 1", func(t *testing.T) {
		_, err := wreck(t, "kill -9 1; sleep 900", patience)
		require.Error(t, err)
		view := s.view(t)
		require.Equal(t, []any{api.StateFailed, api.ReasonGuestDied, api.FaultGuest}, []any{view.State, view.Reason, view.Fault})
		_, err = s.API.ReadFile(t.Context(), s.ID, "/etc/passwd")
		refusal(t, err, api.CodeSandboxFailed)
	})
	run("noise on the agent's channel", func(t *testing.T) {
		_, _ = wreck(t, "for fd in /proc/1/fd/*; do timeout .2 head -c 1000000 /dev/urandom > $fd; done; true", patience)
	})
}

func TestIdleSandboxesSleep(t *testing.T) {
	c := shared(t)
	awake := func(want int) {
		t.Helper()
		eventually(t, func(t *assert.CollectT) {
			require.Greater(t, len(sentries(c)), sharedSlots, "one for each slot, and a spare for the lease")
			require.Equal(t, want, running(c))
		})
	}
	s := c.lease(t, api.LeaseRequest{})
	s.sh(t, "true")
	awake(0)

	// Work in the background goes on with no call to keep it awake.
	s.sh(t, "(for i in $(seq 20); do sleep .1; done; date +%s > /done) >/dev/null 2>&1 &")
	awake(1)
	awake(0)
	asleepAt := time.Now().Unix()
	require.LessOrEqual(t, s.read(t, "/done"), fmt.Sprintln(asleepAt))
}

func TestCrashedRuntimeIsOurFault(t *testing.T) {
	c := shared(t)
	s := c.lease(t, api.LeaseRequest{})
	s.sh(t, "true")
	for _, pid := range sentries(c) { // the spares too, which must not be handed out dead
		_ = syscall.Kill(pid, syscall.SIGKILL)
	}
	_, err := s.API.Exec(t.Context(), s.ID, script("true"))
	require.Equal(t, api.FaultPlatform, refusal(t, err, api.CodeSandboxFailed).Fault, err)
	require.Equal(t, api.ReasonRuntimeCrashed, s.view(t).Reason)
	s.reset(t)
	s.sh(t, "true")
	c.lease(t, api.LeaseRequest{}).sh(t, "true")
}
