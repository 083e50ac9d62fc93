package soak

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/soak/history"
)

// recorder stands where a load balancer would: it gives the allocators a request each in turn,
// and writes down what callers learn of their leases.
type recorder struct {
	hosts     []string
	transport *http.Transport

	mu   sync.Mutex
	turn int
	// asked has the time of the first try of each request for a lease, by idempotency key.
	asked  map[string]time.Time
	leases map[string]*history.Lease
	losses map[string]loss
}

// loss is the first news that a lease had ended unasked, or failed.
type loss struct {
	why string
	at  time.Time
}

func newRecorder(addrs ...string) *recorder {
	r := &recorder{
		transport: &http.Transport{MaxIdleConnsPerHost: 64, IdleConnTimeout: time.Minute},
		asked:     map[string]time.Time{}, leases: map[string]*history.Lease{}, losses: map[string]loss{},
	}
	for _, addr := range addrs {
		r.hosts = append(r.hosts, strings.TrimPrefix(addr, "http://"))
	}
	return r
}

func (r *recorder) client() *http.Client { return &http.Client{Transport: r} }

func (r *recorder) RoundTrip(req *http.Request) (*http.Response, error) {
	rest, aboutLeases := strings.CutPrefix(req.URL.Path, "/v1/leases")
	id, action, _ := strings.Cut(strings.TrimPrefix(rest, "/"), "/")
	key, call := req.Header.Get("Idempotency-Key"), time.Now()
	asking, releasing := aboutLeases && id == "" && req.Method == http.MethodPost, action == "" && req.Method == http.MethodDelete

	req = req.Clone(req.Context())
	r.mu.Lock()
	r.turn++
	req.URL.Host = r.hosts[r.turn%len(r.hosts)]
	lease := r.leases[id]
	if _, repeated := r.asked[key]; asking && !repeated {
		r.asked[key] = call
	} else if lease != nil && releasing && lease.Release.Call.IsZero() {
		lease.Release.Call = call
	}
	r.mu.Unlock()

	resp, err := r.transport.RoundTrip(req)
	if err != nil || !asking && lease == nil {
		return resp, err
	}
	body, err := io.ReadAll(resp.Body)
	if _ = resp.Body.Close(); err != nil {
		return nil, err
	}
	resp.Body = io.NopCloser(bytes.NewReader(body))
	var reply struct {
		api.Lease
		Error *api.Error `json:"error"`
	}
	ok := resp.StatusCode/100 == 2
	if action == "" || !ok {
		_ = json.Unmarshal(body, &reply) // a release has no body
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	now, gone := time.Now(), reply.Err()
	if reply.Error != nil {
		gone = reply.Error
	}
	switch {
	case asking && ok:
		r.leases[reply.ID] = &history.Lease{ID: reply.ID, Grant: history.Span{Call: r.asked[key], Return: now}}
		delete(r.asked, key)
	case asking:
	case ok && releasing:
		lease.Release.Return = now
	case ok && slices.Contains([]string{"exec", "files", "archive"}, action):
		lease.Uses = append(lease.Uses, history.Span{Call: call, Return: now})
	case slices.Contains([]api.Code{api.CodeLeaseEnded, api.CodeSandboxFailed, api.CodeRolledBack}, api.CodeOf(gone)):
		if _, known := r.losses[id]; !known {
			r.losses[id] = loss{gone.Error(), now}
		}
	}
	return resp, nil
}
