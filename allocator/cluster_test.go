package allocator_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/allocator/internal/httpapi"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/apitest"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

var (
	ownToken   = "pdk_" + strings.Repeat("a", 40)
	otherToken = "pdk_" + strings.Repeat("b", 40)
	baseDigest = "sha256:" + strings.Repeat("1", 64)
	bigDigest  = "sha256:" + strings.Repeat("2", 64)
)

// cluster is a real Consul, to which a test adds simulated nodes and real allocators.
type cluster struct {
	t                         *testing.T
	consul                    *toolchaintest.Server
	ledger                    *ledger.Ledger
	nodeCerts, allocatorCerts nodeapi.Certs
}

func newCluster(t *testing.T) *cluster {
	t.Parallel()
	c := &cluster{t: t, consul: toolchaintest.Consul(t)}
	var err error
	c.ledger, err = ledger.Open(ledger.Config{Address: c.consul.Addr})
	require.NoError(t, err)
	c.nodeCerts, c.allocatorCerts, err = nodeapi.WriteCerts(t.TempDir())
	require.NoError(t, err)
	for _, tenant := range []string{api.DefaultTenant, "other"} {
		require.NoError(t, c.ledger.Templates.SetDigest(t.Context(), tenant, "base", baseDigest))
	}
	require.NoError(t, c.ledger.Templates.SetDigest(t.Context(), api.DefaultTenant, "org/big:1.0", bigDigest))
	return c
}

func (c *cluster) freeAddr() string { return fmt.Sprintf("127.0.0.1:%d", toolchaintest.Ports(c.t, 1)) }

// front is an allocator as one caller sees it.
type front struct {
	*allocator.Parts
	t          *testing.T
	ctx        context.Context
	url        string
	client     *http.Client
	token, key string
}

func (c *cluster) addAllocator(config allocator.Config) front {
	var err error
	config.NodeTLS, err = c.allocatorCerts.Client()
	require.NoError(c.t, err)
	if config.Ledger == nil {
		config.Ledger, err = ledger.Open(ledger.Config{Address: c.consul.Addr})
		require.NoError(c.t, err)
	}
	config.RetryEvery, config.ProbeEvery = 20*time.Millisecond, 20*time.Millisecond
	config.Logger = hclog.New(&hclog.LoggerOptions{Output: c.t.Output(), Level: hclog.Warn})
	own, err := httpapi.OneToken(ownToken)
	require.NoError(c.t, err)
	a := allocator.StartParts(config)
	server := httptest.NewServer(httpapi.New(a.Parts, func(ctx context.Context, secret string) (string, error) {
		if "pdk_"+secret == otherToken {
			return "other", nil
		}
		return own(ctx, secret)
	}))
	transport := &http.Transport{MaxIdleConnsPerHost: 1000}
	c.t.Cleanup(func() { a.Close(); transport.CloseIdleConnections(); server.Close() })
	return front{
		Parts: a, t: c.t, ctx: c.t.Context(), url: server.URL, token: ownToken,
		client: &http.Client{Transport: apitest.Transport(c.t, transport)},
	}
}

func (f front) withKey(key string) front              { f.key = key; return f }
func (f front) withToken(token string) front          { f.token = token; return f }
func (f front) withContext(ctx context.Context) front { f.ctx = ctx; return f }

func (f front) open(method, path string, body io.Reader) (*http.Response, error) {
	request, err := http.NewRequestWithContext(f.ctx, method, f.url+path, body)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+f.token)
	if f.key != "" {
		request.Header.Set("Idempotency-Key", f.key)
	}
	return f.client.Do(request)
}

// reply has a status of 0, and the error for a body, if the call got no answer.
type reply struct {
	t      *testing.T
	status int
	body   string
}

func (f front) do(method, path, body string) reply {
	return f.collect(f.open(method, path, strings.NewReader(body)))
}

func (f front) collect(response *http.Response, err error) reply {
	if err != nil {
		return reply{f.t, 0, err.Error()}
	}
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	if err != nil {
		return reply{f.t, 0, err.Error()}
	}
	return reply{f.t, response.StatusCode, string(data)}
}

func (f front) start(method, path, body string) <-chan reply {
	done := make(chan reply, 1)
	go func() { done <- f.do(method, path, body) }()
	return done
}

func as[T any](r reply, status int) (value T) {
	r.t.Helper()
	require.Equal(r.t, status, r.status, r.body)
	require.NoError(r.t, json.Unmarshal([]byte(r.body), &value))
	return value
}

func (r reply) fails(code api.Code, mentions string) *api.Error {
	r.t.Helper()
	failure := as[api.ErrorBody](r, code.Status()).Error
	require.Equal(r.t, code, failure.Code)
	require.Contains(r.t, failure.Message, mentions)
	return failure
}

func (f front) lease(body string) api.Lease {
	f.t.Helper()
	return as[api.Lease](f.do("POST", "/v1/leases", body), 201)
}

func (f front) group(body string) api.Group {
	f.t.Helper()
	return as[api.Group](f.do("POST", "/v1/lease-groups", body), 201)
}

func (f front) get(id string) api.Lease {
	f.t.Helper()
	return as[api.Lease](f.do("GET", "/v1/leases/"+id, ""), 200)
}

func (f front) exec(id string) reply {
	return f.do("POST", "/v1/leases/"+id+"/exec", `{"command":"true"}`)
}

func (f front) release(id string) {
	f.t.Helper()
	r := f.do("DELETE", "/v1/leases/"+id, "")
	require.Equal(f.t, 204, r.status, r.body)
}

func (f front) list(query string) []api.Lease {
	f.t.Helper()
	return as[api.LeaseList](f.do("GET", "/v1/leases?"+query, ""), 200).Leases
}

func (f front) pool() api.Pool {
	for _, pool := range f.Pools.All(f.t.Context()) {
		return pool
	}
	return api.Pool{}
}

func (f front) awaitWaiting(n int) {
	f.t.Helper()
	eventually(f.t, func() bool { return f.pool().Waiting == n })
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, 2*time.Minute, 5*time.Millisecond)
}

func idsOf(leases []api.Lease) []string {
	ids := []string{}
	for _, lease := range leases {
		ids = append(ids, lease.ID)
	}
	return ids
}
