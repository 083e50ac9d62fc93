package e2e_test

import (
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

func (s sandbox) pause(t *testing.T) api.Lease {
	t.Helper()
	lease, err := s.API.Pause(t.Context(), s.ID, api.PauseRequest{})
	require.NoError(t, err)
	require.Equal(t, api.StatePaused, lease.State)
	return lease
}

func (s sandbox) resume(t *testing.T) api.Lease {
	t.Helper()
	lease, err := s.API.Resume(t.Context(), s.ID, api.ResumeRequest{})
	require.NoError(t, err)
	require.Equal(t, []any{s.ID, api.StateRunning}, []any{lease.ID, lease.State})
	return lease
}

func TestPause(t *testing.T) {
	c, ctx := shared(t), t.Context()
	c.awaitIdle(t, "default", sharedSlots)
	labels := map[string]string{"test": t.Name()}
	s := c.lease(t, api.LeaseRequest{Env: map[string]string{"A": "kept"}, Labels: labels})
	s.sh(t, counter)
	pid := s.counts(t)
	once := script("echo ran >> /once")
	once.ID = "once"
	first := s.exec(t, once)

	t.Run("two rounds", func(t *testing.T) {
		for range 2 {
			s.sh(t, "echo $A >> /lines")
			require.Zero(t, s.pause(t).ExpiresAt)
			require.Zero(t, c.pool(t, "default").Leased)
			require.Equal(t, labels, s.resume(t).Labels)
		}
		require.Equal(t, strings.Repeat("kept\n", 2), s.read(t, "/lines"))
		require.Equal(t, pid, s.counts(t))
		require.Equal(t, first, s.exec(t, once))
		require.Equal(t, "ran\n", s.read(t, "/once"))
		require.Empty(t, s.view(t).Disturbed)
	})
	t.Run("while paused", func(t *testing.T) {
		paused := s.pause(t)
		require.Equal(t, paused, s.pause(t))
		listed, err := c.API.Leases(ctx, labels)
		require.NoError(t, err)
		require.Equal(t, []api.Lease{paused}, listed)
		_, err = c.API.Exec(ctx, s.ID, script("true"))
		require.Contains(t, refusal(t, err, api.CodeConflict).Message, "paused")

		var callers sync.WaitGroup
		for range 4 {
			callers.Go(func() { _, err := c.API.Resume(ctx, s.ID, api.ResumeRequest{}); assert.NoError(t, err) })
		}
		callers.Wait()
		require.Equal(t, 1, c.pool(t, "default").Leased)
	})
	t.Run("a running command goes on after it", func(t *testing.T) {
		running := s.begin(t, "long")
		s.pause(t)
		_, err := running()
		refusal(t, err, api.CodeConflict)
		s.resume(t)
		s.sh(t, "touch /go")
		result, err := c.API.ExecResult(ctx, s.ID, "long")
		require.NoError(t, err)
		require.Equal(t, "before\nafter\n", result.Stdout)
	})
	t.Run("no write is acknowledged and then lost", func(t *testing.T) {
		written, writing := make(chan int), make(chan struct{})
		go func() {
			n := 0
			for c.API.WriteFile(ctx, s.ID, fmt.Sprint("/w/", n), strings.NewReader("x"), api.WriteOptions{}) == nil {
				if n++; n == 3 {
					close(writing)
				}
			}
			written <- n
		}()
		<-writing
		s.pause(t)
		n := <-written
		s.resume(t)
		s.sh(t, fmt.Sprintf("for i in $(seq 0 %d); do test -s /w/$i || exit 1; done", n-1))
	})
	t.Run("a reset after it returns to the start", func(t *testing.T) {
		s.reset(t)
		s.sh(t, "test ! -e /lines")
	})
	t.Run("a paused lease can be released", func(t *testing.T) {
		s.pause(t)
		require.NoError(t, c.API.Release(ctx, s.ID))
		require.Equal(t, api.ReasonReleased, s.view(t).Reason)
		_, err := c.API.Resume(ctx, s.ID, api.ResumeRequest{})
		refusal(t, err, api.CodeLeaseEnded)
	})
}

func TestPauseAndTime(t *testing.T) {
	c, ctx := shared(t), t.Context()
	s := c.lease(t, api.LeaseRequest{OnExpiry: api.OnExpiryPause})
	s.write(t, "/x", "kept")
	_, err := c.API.Renew(ctx, s.ID, api.RenewRequest{TTLSeconds: api.Seconds(2 * time.Second)})
	require.NoError(t, err)
	eventually(t, func(t *assert.CollectT) { require.Equal(t, api.StatePaused, s.view(t).State) })

	// Another lease's limit runs out meanwhile, which takes longer than this one's TTL.
	limited := c.lease(t, api.LeaseRequest{})
	_, err = c.API.Pause(ctx, limited.ID, api.PauseRequest{TTLSeconds: api.Seconds(2500 * time.Millisecond)})
	require.NoError(t, err)
	eventually(t, func(t *assert.CollectT) { require.Equal(t, api.ReasonExpired, limited.view(t).Reason) })

	s.resume(t)
	require.Equal(t, "kept", s.read(t, "/x"))
}

func TestStandby(t *testing.T) {
	c := shared(t)
	s := c.lease(t, api.LeaseRequest{StandbyAfterSeconds: api.Seconds(100 * time.Millisecond)})
	s.sh(t, "setsid sh -c 'while :; do :; done' >/dev/null 2>&1 & "+counter)
	s.sh(t, "setsid python3 -m http.server 8000 >/dev/null 2>&1 & until curl -s localhost:8000; do sleep .05; done")
	pid := s.counts(t)
	asleep := func() {
		t.Helper()
		eventually(t, func(t *assert.CollectT) {
			require.True(t, s.view(t).Standby)
			require.Zero(t, running(c))
		})
	}
	asleep()
	require.Equal(t, pid, s.counts(t))

	asleep()
	conn, err := c.API.Dial(t.Context(), s.ID, 8000)
	require.NoError(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, "GET /count HTTP/1.0\r\n\r\n")
	require.NoError(t, err)
	reply, err := io.ReadAll(conn)
	require.NoError(t, err)
	require.Contains(t, string(reply), "200 OK")
}
