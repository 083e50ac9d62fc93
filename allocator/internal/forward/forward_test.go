package forward

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/allocator/internal/pools"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/routes"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// newNode starts a node that has acme's lease "running". It answers each forwarded call with the next of answers.
func newNode(t *testing.T, answers <-chan http.HandlerFunc) *httptest.Server {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /node/v1/watch", func(w http.ResponseWriter, r *http.Request) {
		httpio.Reply(w, http.StatusOK, nodeapi.Event{Granted: []nodeapi.Route{{ID: "running", Tenant: "acme", Epoch: 1}}})
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})
	mux.HandleFunc("POST /node/v1/leases/read", func(w http.ResponseWriter, _ *http.Request) {
		httpio.Reply(w, http.StatusOK, nodeapi.Leases{Leases: []api.Lease{{ID: "running", State: api.StateRunning}}})
	})
	mux.HandleFunc("/v1/", func(w http.ResponseWriter, r *http.Request) {
		select {
		case answer := <-answers:
			answer(w, r)
		default:
			t.Errorf("the node did not expect %s %s", r.Method, r.URL)
		}
	})
	node := httptest.NewTLSServer(mux)
	t.Cleanup(node.Close)
	return node
}

// newForwarder returns a Forwarder for acme's leases "running", which is on node, and "paused".
func newForwarder(t *testing.T, node *httptest.Server) *Forwarder {
	ctx, logger := t.Context(), hclog.NewNullLogger()
	records, err := ledger.Open(ledger.Config{Address: toolchaintest.Consul(t).Addr})
	require.NoError(t, err)
	require.NoError(t, records.Nodes.Register(ctx, "a", node.Listener.Addr().String()))
	for _, record := range []ledger.Lease{
		{Tenant: "acme", Epoch: 1, NodeID: "a", Lease: api.Lease{ID: "running", State: api.StateRunning}},
		{Tenant: "acme", Epoch: 1, Lease: api.Lease{ID: "paused", State: api.StatePaused}},
	} {
		require.NoError(t, records.Grants.Commit(ctx, ledger.Grant{ID: record.Lease.ID, Tenant: "acme", Leases: []ledger.Lease{record}}))
	}
	nodeTLS := node.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
	nodeTLS.ServerName = "127.0.0.1"
	nodes := fleet.New(records, nodeTLS, pools.NewScheduler(), loop.Runner{Log: logger, RetryEvery: 10 * time.Millisecond})
	var running sync.WaitGroup
	running.Go(func() { nodes.Run(ctx) })
	t.Cleanup(running.Wait)
	nodes.CatchUp(ctx)
	return &Forwarder{Fleet: nodes, Leases: &leases.Locator{Fleet: nodes, Ledger: records, Log: logger}}
}

func echo(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	_, _ = w.Write(body)
}

func disown(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set(nodeapi.UnknownHeader, "1")
	w.WriteHeader(http.StatusNotFound)
}

func readAndDisown(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	disown(w, r)
}

func TestForwarding(t *testing.T) {
	answers := make(chan http.HandlerFunc, 2)
	f := newForwarder(t, newNode(t, answers))
	// serve makes one call, and requires that the node is asked once for each of expected.
	serve := func(t *testing.T, route *routes.Route, tenant, id, body string, expected ...http.HandlerFunc) (reply string, err error) {
		for _, answer := range expected {
			answers <- answer
		}
		r := httptest.NewRequestWithContext(t.Context(), route.Method, strings.Replace(route.Path, "{id}", id, 1), strings.NewReader(body))
		r.SetPathValue("id", id)
		r.Header.Set("Authorization", "Bearer secret")
		r.Header.Set(nodeapi.TenantHeader, "claimed")
		recorder := httptest.NewRecorder()
		next := func(w http.ResponseWriter, r *http.Request) { err = f.Serve(w, r, route, tenant) }
		ServeWithBody(recorder, r, next, func(*http.Request) bool { return true })
		for len(answers) > 0 {
			<-answers
			t.Error("a call did not reach the node")
		}
		return recorder.Body.String(), err
	}
	large := strings.Repeat("x", smallBody+1)

	t.Run("a small body is sent again though the node has read it", func(t *testing.T) {
		reply, err := serve(t, routes.WriteFile, "acme", "running", "small", readAndDisown, echo)
		require.NoError(t, err)
		require.Equal(t, "small", reply)
	})

	t.Run("a large body is sent again only if unread", func(t *testing.T) {
		reply, err := serve(t, routes.WriteFile, "acme", "running", large, disown, echo)
		require.NoError(t, err)
		require.Len(t, reply, len(large))
		reply, err = serve(t, routes.WriteFile, "acme", "running", large, readAndDisown)
		require.Equal(t, api.CodeUnavailable, api.CodeOf(err))
		require.Empty(t, reply)
	})

	t.Run("a node sees the tenant and never the token, and a command keeps its key", func(t *testing.T) {
		seen := make(chan http.Header, 2)
		noting := func(answer http.HandlerFunc) http.HandlerFunc {
			return func(w http.ResponseWriter, r *http.Request) {
				seen <- r.Header.Clone()
				answer(w, r)
			}
		}
		_, err := serve(t, routes.Exec, "acme", "running", "{}", noting(readAndDisown), noting(echo))
		require.NoError(t, err)
		require.Len(t, seen, 2)
		first, second := <-seen, <-seen
		require.Empty(t, first.Get("Authorization"))
		require.Equal(t, []string{"acme"}, first.Values(nodeapi.TenantHeader))
		require.NotEmpty(t, first.Get(idempotencyKey))
		require.Equal(t, first, second)
	})

	t.Run("another tenant's call reaches no node", func(t *testing.T) {
		_, err := serve(t, routes.WriteFile, "other", "running", "small")
		require.Equal(t, api.CodeNotFound, api.CodeOf(err))
	})

	t.Run("a paused lease is read and released through its record", func(t *testing.T) {
		state := func() api.State {
			reply, err := serve(t, routes.GetLease, "acme", "paused", "")
			require.NoError(t, err)
			var lease api.Lease
			require.NoError(t, json.Unmarshal([]byte(reply), &lease))
			return lease.State
		}
		require.Equal(t, api.StatePaused, state())
		_, err := serve(t, routes.Exec, "acme", "paused", "{}")
		require.Equal(t, api.CodeConflict, api.CodeOf(err))
		_, err = serve(t, routes.ReleaseLease, "acme", "paused", "")
		require.NoError(t, err)
		require.Equal(t, api.StateEnded, state())
	})
}
