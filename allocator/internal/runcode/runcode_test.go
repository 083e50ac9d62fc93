package runcode_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/runcode"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

// The calls of one attempt that can meet a fault. e2e/clients runs the front on real sandboxes.
var stages = []string{"lease", "probe", "upload", "run", "fetch", "verdict"}

// quietly is an error that blames the guest, in a lease that a fault of the platform had disturbed before.
type quietly struct{ err error }

// native is an API whose faults a test chooses.
type native struct {
	client *api.Client
	// fault returns what a stage meets in the attempt of that number, if anything.
	fault func(stage string, attempt int) any

	mu              sync.Mutex
	attempt, leased int
	lease           api.Lease
}

func newNative(t *testing.T, fault func(stage string, attempt int) any) *native {
	n := &native{fault: fault}
	var err error
	n.client, err = api.NewClient(api.Config{Addr: "127.0.0.1:1", HTTPClient: &http.Client{Transport: n}, RetryFor: -1})
	require.NoError(t, err)
	return n
}

// RoundTrip uses no socket, so that a test can wait under synctest.
func (n *native) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	n.ServeHTTP(w, r)
	return w.Result(), nil
}

func (n *native) Caller(_ context.Context, token string) (tenants.Caller, error) {
	if token != "secret" {
		return tenants.Caller{}, api.Errorf(api.CodeUnauthorized, "wrong token")
	}
	return tenants.Caller{Tenant: api.DefaultTenant}, nil
}

func (n *native) Client(tenants.Caller) *api.Client { return n.client }

func (n *native) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	n.mu.Lock()
	defer n.mu.Unlock()
	var stage string
	var answer any
	switch r.Method + " " + strings.TrimPrefix(r.URL.Path, "/v1/leases") {
	case "POST ":
		n.attempt++
		n.lease = api.Lease{ID: "l", State: api.StateRunning}
		stage, answer = "lease", api.Lease{ID: "l"}
	case "POST /l/exec":
		var req api.ExecRequest
		_ = json.NewDecoder(r.Body).Decode(&req)
		stage, answer = "run", api.ExecResult{ExitCode: new(0), Stdout: fmt.Sprint("attempt ", n.attempt)}
		if req.Cwd == "" {
			stage = "probe"
		} else if !req.Grading {
			answer = api.ExecResult{ExitCode: new(1), Stderr: "it did not get the CPU first"}
		}
	case "GET /l":
		stage, answer = "verdict", n.lease
	case "PUT /l/archive":
		stage = "upload"
	case "GET /l/files":
		stage = "fetch"
	case "DELETE /l":
		n.leased--
	}
	switch fault := n.fault(stage, n.attempt).(type) {
	case error:
		httpio.Fail(w, fault)
		return
	case api.ExecResult:
		answer = fault
		n.lease.Disturbed = fault.Disturbed
	case api.Lease:
		n.lease = fault
		if err := fault.Err(); err != nil {
			httpio.Fail(w, err)
			return
		}
	case quietly:
		n.lease.Disturbed = []string{api.DisturbedNodeOutOfDisk}
		httpio.Fail(w, fault.err)
		return
	}
	if stage == "lease" {
		n.leased++
	}
	httpio.Reply(w, http.StatusOK, answer)
}

func (n *native) post(t *testing.T, query, body string) *httptest.ResponseRecorder {
	r := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/run_code"+query, strings.NewReader(body))
	r.SetBasicAuth("verl", "secret")
	w := httptest.NewRecorder()
	runcode.Front(n).ServeHTTP(w, r)
	n.mu.Lock()
	defer n.mu.Unlock()
	require.Zero(t, n.leased, "a lease was not released")
	return w
}

const program = `{"code": "", "language": "python", "fetch_files": ["out"]}`

func ourFaults(stage string) []any {
	faults := []any{
		api.Errorf(api.CodeUnavailable, "no answer"),
		api.Lease{State: api.StateEnded, Reason: api.ReasonNodeLost, Fault: api.FaultPlatform}.Err(),
		api.Lease{State: api.StateFailed, Reason: api.ReasonRuntimeCrashed, Fault: api.FaultPlatform}.Err(),
	}
	if stage == "probe" || stage == "run" {
		faults = append(faults, api.ExecResult{ExitCode: new(1), Disturbed: []string{api.DisturbedNodeOutOfMemory}})
	}
	if stage != "lease" && stage != "verdict" {
		faults = append(faults,
			api.Lease{State: api.StateRunning, Disturbed: []string{api.DisturbedNodeOutOfDisk}},
			quietly{&api.Error{Code: api.CodeConflict, Message: "the agent broke off the call", Fault: api.FaultGuest}})
	}
	return faults
}

func TestAFaultOfOursIsNeverAResult(t *testing.T) {
	for _, stage := range stages {
		for i, fault := range ourFaults(stage) {
			t.Run(fmt.Sprint(stage, i), func(t *testing.T) {
				t.Parallel()
				w := newNative(t, func(at string, attempt int) any {
					return map[bool]any{true: fault}[at == stage && attempt == 1]
				}).post(t, "", program)
				require.Contains(t, w.Body.String(), `"status":"Success"`)
				require.Contains(t, w.Body.String(), "attempt 2")
			})
		}
	}
}

func TestALastingFaultGetsTheStatusThatVerlRepeats(t *testing.T) {
	n := newNative(t, func(stage string, _ int) any { return map[string]any{"run": ourFaults("run")[3]}[stage] })
	w := n.post(t, "", program)
	require.Equal(t, http.StatusGatewayTimeout, w.Code)
	require.Contains(t, w.Body.String(), api.DisturbedNodeOutOfMemory)
}

func TestACallWaitsForASlotAndKeepsItsClientListening(t *testing.T) {
	for want, run := range map[string]any{`"status":"Success"`: nil, `"status":"SandboxError"`: ourFaults("run")[3]} {
		synctest.Test(t, func(t *testing.T) {
			free := time.Now().Add(10 * time.Minute)
			w := newNative(t, func(stage string, _ int) any {
				if stage == "lease" && time.Now().Before(free) {
					return api.Errorf(api.CodeNoCapacity, "no free slot")
				}
				return map[string]any{"run": run}[stage]
			}).post(t, "", program)
			require.Equal(t, http.StatusOK, w.Code)
			require.Contains(t, w.Body.String(), want)
			require.True(t, json.Valid(w.Body.Bytes()))
			// verl hangs up after 30 s of silence.
			require.Greater(t, strings.Index(w.Body.String(), "{"), int(10*time.Minute/(30*time.Second)))
		})
	}
}

func TestAQuotaThatCannotBeMetIsNotWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		refusal := &api.Error{Code: api.CodeQuota, Message: "the tenant may hold 0 leases", Fault: api.FaultPlatform}
		n := newNative(t, func(string, int) any { return refusal })
		require.Contains(t, n.post(t, "", program).Body.String(), refusal.Message)
		require.LessOrEqual(t, n.attempt, 3)
	})
}

func TestAGuestsFaultIsAResultAndIsNotRepeated(t *testing.T) {
	died := api.Lease{State: api.StateFailed, Reason: api.ReasonOOM, Fault: api.FaultGuest}
	for _, stage := range []string{"run", "fetch"} {
		n := newNative(t, func(at string, _ int) any { return map[string]any{stage: died}[at] })
		w := n.post(t, "", program)
		require.Equal(t, http.StatusOK, w.Code)
		require.Contains(t, w.Body.String(), `"status":"Failed"`)
		require.Equal(t, 1, n.attempt)
	}
}

func TestBadRequestsAreRefusedByNameAndTakeNoSandbox(t *testing.T) {
	n := newNative(t, func(string, int) any { return nil })
	const good = `{"code": "", "language": "bash", `
	for _, c := range []struct{ query, body, want string }{
		{"", `[`, "not a request"},
		{"", `{"language": "bash"}`, "code is required"},
		{"", `{"code": "", "language": "cobol"}`, "bash, python"},
		{"", good + `"run_timeout": 0}`, "run_timeout"},
		{"", good + `"compile_timeout": 1e30}`, "compile_timeout"},
		{"", good + `"memory_limit_MB": 1e30}`, "memory_limit_MB"},
		{"", good + `"files": {"a": "not base64"}}`, "base64"},
		{"", good + `"files": {"../a": ""}}`, "../a"},
		{"", good + `"fetch_files": [""]}`, "working directory"},
		{"?templat=x", program, "templat"},
		{"?pool=a&pool=b", program, "repeated"},
	} {
		w := n.post(t, c.query, c.body)
		require.Equal(t, http.StatusBadRequest, w.Code, c.body)
		require.Contains(t, w.Body.String(), c.want)
	}
	require.Zero(t, n.attempt)
}

func TestADamagedRequestIsRunOrRefused(t *testing.T) {
	n := newNative(t, func(string, int) any { return nil })
	random := rand.New(rand.NewPCG(1, 2))
	const whole = `{"code":"x","language":"bash","stdin":null,"run_timeout":1.5,"files":{"/a":"YQ==","b/.":null,"c":""},"fetch_files":["a"]}`
	for range 300 {
		body := []byte(whole)
		body[random.IntN(len(body))] = `"/.\0-{}[],:a`[random.IntN(13)]
		require.Contains(t, []int{http.StatusOK, http.StatusBadRequest}, n.post(t, "", string(body)).Code, string(body))
	}
}
