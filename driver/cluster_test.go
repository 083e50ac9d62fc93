package driver_test

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

func TestANodeRegistersHoweverLongItsLeasesTakeToCheck(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.addSlots(t, 3)
	for range 3 {
		r.lease(t, api.LeaseRequest{})
	}
	// One by one, the three reads would take longer than a call to Consul may.
	var reads, registeredAfter atomic.Int32
	consul := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: r.consul.Addr})
	slow := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		req.Body = io.NopCloser(bytes.NewReader(body))
		if bytes.Contains(body, []byte("paddock/live/")) && registeredAfter.Load() == 0 {
			reads.Add(1)
			time.Sleep(2 * time.Second)
		}
		if req.URL.Path == "/v1/agent/service/register" {
			registeredAfter.CompareAndSwap(0, reads.Load())
		}
		consul.ServeHTTP(w, req)
	}))
	t.Cleanup(slow.Close)
	r.config.Consul.Address = slow.Listener.Addr().String()
	r.restart(t)
	require.Eventually(t, func() bool { return registeredAfter.Load() > 0 || reads.Load() > 3 }, 2*time.Minute, 20*time.Millisecond)
	require.EqualValues(t, 1, registeredAfter.Load(), "reads of leases before the node registered")
}
