package soak

import (
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/internal/soak/history"
)

// recorder stands where a load balancer would: it gives the allocators a request each in turn,
// and writes down what callers learn of their leases.
type recorder struct {
	hosts     []string
	transport *http.Transport

	mu   sync.Mutex
	turn int
	// asked has the time of the first try of each request for a lease or a fork, by idempotency key.
	asked  map[string]time.Time
	leases map[string]*grant
	losses map[string]loss
}

// grant is a lease that a caller got.
type grant struct {
	history.Lease
	// node is where it began. episode is empty for a canary or a spinner.
	node, episode string
}

// loss is the first news that a lease had ended unasked, or failed.
type loss struct {
	why string
	at  time.Time
	// failed says that the lease was still held.
	failed bool
}

func newRecorder(addrs ...string) *recorder {
	r := &recorder{
		transport: &http.Transport{MaxIdleConnsPerHost: api.MaxGroup, IdleConnTimeout: time.Minute},
		asked:     map[string]time.Time{}, leases: map[string]*grant{}, losses: map[string]loss{},
	}
	for _, addr := range addrs {
		r.hosts = append(r.hosts, strings.TrimPrefix(addr, "http://"))
	}
	return r
}

func (r *recorder) RoundTrip(req *http.Request) (*http.Response, error) {
	rest, aboutLeases := strings.CutPrefix(req.URL.Path, "/v1/leases")
	id, action, _ := strings.Cut(strings.TrimPrefix(rest, "/"), "/")
	key, call := req.Header.Get("Idempotency-Key"), time.Now()
	asking := aboutLeases && req.Method == http.MethodPost && (id == "" || action == "fork")
	releasing := action == "" && req.Method == http.MethodDelete

	r.mu.Lock()
	r.turn++
	turn, lease := r.turn, r.leases[id]
	if _, repeated := r.asked[key]; asking && !repeated {
		r.asked[key] = call
	} else if lease != nil && releasing && lease.Release.Call.IsZero() {
		lease.Release.Call = call
	}
	r.mu.Unlock()

	resp, err := r.forward(req, turn)
	if err != nil || !asking && lease == nil {
		return resp, err
	}
	body, err := readAhead(resp)
	if err != nil {
		return nil, err
	}
	if action == "grade" && resp.StatusCode == http.StatusOK {
		r.noteGrade(req, lease, call, body)
		return resp, nil
	}
	var reply struct {
		api.Lease
		Leases []api.Lease `json:"leases"`
		Error  *api.Error  `json:"error"`
	}
	ok := resp.StatusCode/100 == 2
	if action == "" || asking || !ok {
		_ = json.Unmarshal(body, &reply) // a release has no body
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	now, gone := time.Now(), reply.Err()
	if reply.Error != nil {
		gone = reply.Error
	}
	switch code := api.CodeOf(gone); {
	case asking && ok:
		if id == "" {
			reply.Leases = []api.Lease{reply.Lease}
		}
		for _, l := range reply.Leases {
			r.leases[l.ID] = &grant{history.Lease{ID: l.ID, Grant: history.Span{Call: r.asked[key], Return: now}}, l.Node, l.Labels[taskLabel]}
		}
		delete(r.asked, key)
	case lease == nil:
	case ok && releasing:
		lease.Release.Return = now
	case ok && slices.Contains([]string{"exec", "files", "archive"}, action):
		lease.Uses = append(lease.Uses, history.Span{Call: call, Return: now})
	case slices.Contains([]api.Code{api.CodeLeaseEnded, api.CodeSandboxFailed, api.CodeRolledBack}, code):
		if _, known := r.losses[id]; !known {
			r.losses[id] = loss{gone.Error(), now, code == api.CodeSandboxFailed}
		}
	}
	return resp, nil
}

// noteGrade counts a grade as a use of its lease. A grade has only a status for a sandbox that has failed,
// so the recorder then reads the lease itself, to learn of the loss.
func (r *recorder) noteGrade(req *http.Request, lease *grant, call time.Time, body []byte) {
	var grade api.Grade
	_ = json.Unmarshal(body, &grade) // the caller reports a bad reply
	if grade.Status != api.GradeSandboxBroken && grade.Status != api.GradePlatformFault {
		r.mu.Lock()
		defer r.mu.Unlock()
		lease.Uses = append(lease.Uses, history.Span{Call: call, Return: time.Now()})
		return
	}
	read := req.Clone(req.Context())
	read.Method, read.URL.Path = http.MethodGet, "/v1/leases/"+lease.ID
	read.Body, read.GetBody, read.ContentLength = nil, nil, 0
	if resp, err := r.RoundTrip(read); err == nil {
		_ = resp.Body.Close()
	}
}

// forward passes over an allocator that takes no connection. A new client would take that for a wrong address.
func (r *recorder) forward(req *http.Request, turn int) (resp *http.Response, err error) {
	for i := range r.hosts {
		req = req.Clone(req.Context())
		req.URL.Host = r.hosts[(turn+i)%len(r.hosts)]
		if i > 0 && req.GetBody != nil {
			req.Body, _ = req.GetBody() // the client's cannot fail
		}
		resp, err = r.transport.RoundTrip(req)
		if refusal, ok := errors.AsType[*net.OpError](err); !ok || refusal.Op != "dial" {
			break
		}
	}
	return resp, err
}

// grantsOf returns an episode's leases, the earliest first.
func (r *recorder) grantsOf(episode string) (grants []grant) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, g := range r.leases {
		if g.episode == episode {
			grants = append(grants, *g)
		}
	}
	slices.SortFunc(grants, func(a, b grant) int { return a.Grant.Return.Compare(b.Grant.Return) })
	return grants
}
