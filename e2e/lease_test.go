package e2e_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

// call makes a request without the client, and returns the status and the body.
func (c *cluster) call(t *testing.T, method, path, body string, header ...string) (int, string) {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, c.Addr+path, strings.NewReader(body))
	require.NoError(t, err)
	req.Header.Set("Authorization", "Bearer "+c.Token)
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	reply, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return resp.StatusCode, string(reply)
}

func TestLeaseLifecycle(t *testing.T) {
	c, ctx := shared(t), t.Context()
	c.awaitIdle(t, "default", sharedSlots)
	labels := map[string]string{"test": t.Name()}
	s := c.lease(t, api.LeaseRequest{Labels: labels})
	require.Regexp(t, `^[a-z0-9]+$`, s.ID)
	require.Equal(t, []any{"default", "base", api.StateRunning, labels}, []any{s.Pool, s.Template, s.State, s.Labels})
	require.NotEmpty(t, s.Node)
	require.WithinDuration(t, time.Now().Add(api.DefaultTTL), s.ExpiresAt, time.Minute)

	require.Equal(t, s.view(t).ExpiresAt, s.view(t).ExpiresAt, "a read does not start the TTL again")
	renewed, err := c.API.Renew(ctx, s.ID, api.RenewRequest{TTLSeconds: api.Seconds(time.Hour)})
	require.NoError(t, err)
	require.WithinDuration(t, time.Now().Add(time.Hour), renewed.ExpiresAt, time.Minute)
	listed, err := c.API.Leases(ctx, labels)
	require.NoError(t, err)
	require.Equal(t, []api.Lease{renewed}, listed)

	interrupted := make(chan error)
	go func() { _, err := c.API.Exec(ctx, s.ID, script("touch /began; sleep 900")); interrupted <- err }()
	s.sh(t, "until [ -e /began ]; do sleep .05; done")
	require.NoError(t, c.API.Release(ctx, s.ID))
	require.Empty(t, refusal(t, <-interrupted, api.CodeLeaseEnded).Fault)
	require.NoError(t, c.API.Release(ctx, s.ID))

	c.awaitIdle(t, "default", sharedSlots)
	ended := s.view(t)
	require.Equal(t, []any{api.StateEnded, api.ReasonReleased}, []any{ended.State, ended.Reason})
	_, err = c.API.Exec(ctx, s.ID, script("true"))
	refusal(t, err, api.CodeLeaseEnded)
}

func TestTTL(t *testing.T) {
	c := shared(t)
	s := c.lease(t, api.LeaseRequest{})
	outcome := make(chan error)
	go func() {
		_, err := c.API.Exec(t.Context(), s.ID, script("touch /began; until [ -e /go ]; do sleep .05; done; sleep 1.5"))
		outcome <- err
	}()
	s.sh(t, "until [ -e /began ]; do sleep .05; done")
	_, err := c.API.Renew(t.Context(), s.ID, api.RenewRequest{TTLSeconds: api.Seconds(time.Second)})
	require.NoError(t, err)
	s.sh(t, "touch /go")
	require.NoError(t, <-outcome, "the TTL does not run during a command")

	eventually(t, func(t *assert.CollectT) { require.Equal(t, api.ReasonExpired, s.view(t).Reason) })
	c.awaitIdle(t, "default", sharedSlots)
}

func TestGroupsAreAllOrNone(t *testing.T) {
	c, ctx := shared(t), t.Context()
	c.awaitIdle(t, "default", sharedSlots)
	labels := map[string]string{"test": t.Name()}
	req := api.GroupRequest{LeaseRequest: api.LeaseRequest{Labels: labels, WaitSeconds: api.Seconds(0)}, Count: sharedSlots - 1}
	group, err := c.API.CreateGroup(ctx, req)
	require.NoError(t, err)
	require.Len(t, group.Leases, sharedSlots-1)

	req.Count = 2
	_, err = c.API.CreateGroup(ctx, req)
	require.True(t, refusal(t, err, api.CodeNoCapacity).Retryable)
	last := c.lease(t, req.LeaseRequest)

	// The capacity is back by the time that a release has returned.
	for range 5 {
		require.NoError(t, c.API.Release(ctx, last.ID))
		last = c.lease(t, req.LeaseRequest)
	}
	require.NoError(t, c.API.ReleaseByLabel(ctx, labels))
	c.awaitIdle(t, "default", sharedSlots)
}

func TestManyCallersShareFewSlots(t *testing.T) {
	c := shared(t)
	second, addr, err := c.StartAllocator(t.Context())
	require.NoError(t, err)
	defer func() { require.NoError(t, second.Kill(os.Interrupt)) }()
	other, err := c.clientOf(addr)
	require.NoError(t, err)

	var mu sync.Mutex
	var holders, most int
	count := func(change int) {
		mu.Lock()
		defer mu.Unlock()
		holders += change
		most = max(most, holders)
	}
	var callers sync.WaitGroup
	for i := range 3 * sharedSlots {
		callers.Go(func() {
			clients := []*api.Client{c.API, other}
			lease, err := clients[i%2].CreateLease(t.Context(), api.LeaseRequest{WaitSeconds: api.Seconds(5 * time.Minute)})
			if !assert.NoError(t, err) {
				return
			}
			count(+1)
			result, err := clients[1-i%2].Exec(t.Context(), lease.ID, script(fmt.Sprintf("echo %d >> /mine; cat /mine", i)))
			assert.NoError(t, err)
			assert.Equal(t, fmt.Sprintln(i), result.Stdout)
			count(-1)
			assert.NoError(t, clients[i%2].Release(t.Context(), lease.ID))
		})
	}
	callers.Wait()
	require.LessOrEqual(t, most, sharedSlots)
	c.awaitIdle(t, "default", sharedSlots)
}

func TestIdempotencyKeys(t *testing.T) {
	c := shared(t)
	twice := func(path, body string) string {
		key := fmt.Sprint(path, time.Now().UnixNano())
		status, first := c.call(t, "POST", path, body, "Idempotency-Key", key)
		require.Less(t, status, 300, first)
		_, second := c.call(t, "POST", path, body, "Idempotency-Key", key)
		var a, b struct{ ID string }
		require.NoError(t, json.Unmarshal([]byte(first), &a))
		require.NoError(t, json.Unmarshal([]byte(second), &b))
		require.Equal(t, a.ID, b.ID)
		return a.ID
	}
	s := sandbox{API: c.API, Lease: api.Lease{ID: twice("/v1/leases", "{}")}}
	defer func() { require.NoError(t, c.API.Release(t.Context(), s.ID)) }()
	at := "/v1/leases/" + s.ID

	twice(at+"/exec", `{"command": "echo exec >> /runs"}`)
	twice(at+"/processes", `{"command": "echo process >> /runs"}`)
	require.Equal(t, "exec\nprocess\n", s.sh(t, "until grep -q process /runs; do sleep .05; done; cat /runs"))

	c.call(t, "POST", at+"/reset", "", "Idempotency-Key", "reset")
	s.sh(t, "test ! -e /runs && touch /after")
	c.call(t, "POST", at+"/reset", "", "Idempotency-Key", "reset")
	s.sh(t, "test -e /after")
}

func TestBadRequestsNameTheirCause(t *testing.T) {
	c := shared(t)
	s := c.lease(t, api.LeaseRequest{})
	at := "/v1/leases/" + s.ID
	for _, bad := range []struct {
		method, path, body string
		status             int
		names              string
	}{
		{"POST", "/v1/leases", `{"ttl": 5}`, 400, "ttl"},
		{"POST", "/v1/leases", `{"pool": "nosuch"}`, 404, "nosuch"},
		{"POST", "/v1/leases", `{"template": "nosuch"}`, 404, "nosuch"},
		{"POST", "/v1/lease-groups", `{"count": 500}`, 422, "500"},
		{"GET", "/v1/leases/nosuch", "", 404, "nosuch"},
		{"POST", at + "/exec", `{}`, 400, "command"},
		{"POST", at + "/exec", `{"command": 7}`, 400, "command"},
		{"POST", at + "/exec", `{"command": "true", "timeout": 1}`, 400, "timeout"},
		{"POST", at + "/exec", `{"command": "true", "max_output_bytes": 99999999999}`, 400, "max_output_bytes"},
		{"POST", at + "/renew", `{"ttl_seconds": -1}`, 400, "ttl_seconds"},
		{"GET", at + "/execs/nosuch", "", 404, "nosuch"},
		{"GET", at + "/files", "", 400, "path"},
		{"GET", at + "/files?path=/nosuch", "", 404, "/nosuch"},
		{"GET", at + "/files?path=/etc", "", 400, "/etc"},
		{"GET", at + "/files?path=/dev/zero", "", 400, "/dev/zero"},
		{"PUT", at + "/files?path=/x&mode=rwx", "", 400, "mode"},
		{"PUT", at + "/files?path=/x&user=nosuch", "", 400, "nosuch"},
		{"PUT", at + "/archive?path=/x", "this is no tar", 400, "tar"},
		{"GET", at + "/processes/nosuch/output", "", 404, "nosuch"},
		{"POST", at + "/processes/nosuch/signal", `{"signal": "SIGWHAT"}`, 400, "signal"},
	} {
		status, body := c.call(t, bad.method, bad.path, bad.body)
		assert.Equal(t, bad.status, status, "%+v: %s", bad, body)
		assert.Contains(t, body, bad.names, "%+v", bad)
	}
	status, _ := c.call(t, "GET", at, "", "Authorization", "Bearer pdk_"+strings.Repeat("0", 40))
	require.Equal(t, 401, status)
	s.sh(t, "true")
}
