package allocator_test

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/allocator/internal/e2b"
	"github.com/paddock-rl/paddock/allocator/internal/httpapi"
	"github.com/paddock-rl/paddock/allocator/internal/runcode"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// addTenant makes a tenant with the template base, and returns the node of its pool.
func (w *workshop) addTenant(operator caller, name string, quota api.Quota, slots int) *simNode {
	_, err := operator.api.PutTenant(w.t.Context(), name, quota)
	require.NoError(w.t, err)
	_, err = operator.api.ShareTemplate(w.t.Context(), name, "base")
	require.NoError(w.t, err)
	return w.addNodeOf(nodeapi.Pool{Name: name, Tenant: name, Runtime: "sim", Template: "base"}, "node"+name, slots)
}

func (c caller) newToken(tenant string, scopes ...api.Scope) api.Token {
	c.t.Helper()
	token, err := c.api.CreateToken(c.ctx, api.TokenRequest{Tenant: tenant, Scopes: scopes})
	require.NoError(c.t, err)
	return token
}

func (c caller) with(token api.Token) caller { return callerOf(c.withToken(token.Secret)) }

// withFronts serves an allocator as the command does: behind the fronts for E2B and /run_code.
func (w *workshop) withFronts(c caller) (front, *e2b.Front) {
	own, err := httpapi.OneToken(ownToken)
	require.NoError(w.t, err)
	native := httpapi.New(c.Parts.Parts, own)
	fronts := e2b.New(e2b.Config{
		Native: native, Ledger: w.ledger, Store: w.store, Logger: hclog.NewNullLogger(), Secret: "s", Tenants: c.Tenants, Catalog: c.Catalog,
	}, runcode.Front(native))
	server := httptest.NewServer(fronts)
	w.t.Cleanup(func() { fronts.Close(); native.Close(); server.Close() })
	f := c.front
	f.url, f.client = server.URL, server.Client()
	return f, fronts
}

// bare makes a call with no token, and with pairs of a header's name and value.
func (f front) bare(method, path, body string, headers ...string) reply {
	request, err := http.NewRequestWithContext(f.ctx, method, f.url+path, strings.NewReader(body))
	require.NoError(f.t, err)
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	return f.collect(f.client.Do(request))
}

func TestATokenWorksEverywhereUntilItIsRevoked(t *testing.T) {
	w := newWorkshop(t)
	a, b := w.open(templates.Config{}), w.open(templates.Config{})
	n := w.addTenant(a, "acme", api.Quota{}, 2)
	token, kept := a.newToken("acme"), a.newToken("acme")
	require.Equal(t, []api.Scope{api.ScopeRead, api.ScopeLeases, api.ScopeTemplates}, token.Scopes)
	lease := b.with(token).lease(``)
	require.Equal(t, "acme", lease.Pool)

	client, err := consul.NewClient(&consul.Config{Address: w.consul.Addr})
	require.NoError(t, err)
	pairs, _, err := client.KV().List("", nil)
	require.NoError(t, err)
	seen := a.do("GET", "/v1/tokens", "").body + a.do("DELETE", "/v1/tokens/"+token.Secret, "").fails(api.CodeNotFound, "id").Message
	require.Contains(t, seen, token.ID)
	for _, pair := range pairs {
		seen += pair.Key + string(pair.Value)
	}
	require.NotContains(t, seen, token.Secret[4:])

	running := make(chan struct{})
	n.change(func() {
		n.guest = func(_ http.ResponseWriter, r *http.Request) { close(running); <-r.Context().Done() }
	})
	call := b.with(token).start("GET", "/v1/leases/"+lease.ID+"/execs/x", "")
	<-running
	require.NoError(t, a.api.RevokeToken(t.Context(), token.ID))
	a.with(token).do("GET", "/v1/pools", "").fails(api.CodeUnauthorized, "revoked")
	(<-call).fails(api.CodeUnauthorized, "during the call")
	b.with(token).do("GET", "/v1/pools", "").fails(api.CodeUnauthorized, "revoked")
	require.Equal(t, api.StateRunning, b.with(kept).get(lease.ID).State)

	brief, err := a.api.CreateToken(t.Context(), api.TokenRequest{Tenant: "acme", TTLSeconds: api.Seconds(time.Millisecond)})
	require.NoError(t, err)
	eventually(t, brief.Expired)
	b.with(brief).do("GET", "/v1/pools", "").fails(api.CodeUnauthorized, "expired at")
	a.newToken("acme")
	require.NotContains(t, a.do("GET", "/v1/tokens?tenant=acme", "").body, brief.ID)

	w.consul.Stop()
	require.Equal(t, api.StateRunning, b.with(kept).get(lease.ID).State)
	b.with(token).do("GET", "/v1/leases/"+lease.ID, "").fails(api.CodeUnavailable, "does not know the token")
}

func TestTokensAndGrantsSpareConsul(t *testing.T) {
	w := newWorkshop(t)
	token := w.open(templates.Config{}).newToken(api.DefaultTenant)
	var reads atomic.Int64
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: w.consul.Addr})
	proxy.ErrorHandler = func(http.ResponseWriter, *http.Request, error) {}
	server := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, "/access/") && !r.URL.Query().Has("index") {
			reads.Add(1)
		}
		proxy.ServeHTTP(out, r)
	}))
	t.Cleanup(server.Close)
	records, err := ledger.Open(ledger.Config{Address: server.Listener.Addr().String()})
	require.NoError(t, err)
	a := w.addAllocator(allocator.Config{Ledger: records}).withToken(token.Secret)
	for range 20 {
		a.lease(``)
	}
	require.LessOrEqual(t, reads.Load(), int64(2), "at the start, and perhaps for the first call")
	bookings, err := w.ledger.Quotas.Bookings(t.Context(), api.DefaultTenant)
	require.NoError(t, err)
	require.Empty(t, bookings)

	began, before := time.Now(), reads.Load()
	var strangers sync.WaitGroup
	for i := range 200 {
		strangers.Go(func() {
			assert.Equal(t, 401, a.withToken(fmt.Sprintf("pdk_%040x", i)).do("GET", "/v1/pools", "").status)
		})
	}
	strangers.Wait()
	require.LessOrEqual(t, reads.Load()-before, 1+int64(4*time.Since(began).Seconds()))
}

func TestWhatE2BDerivesFromATokenIsWorthNoMore(t *testing.T) {
	w := newWorkshop(t)
	a := w.open(templates.Config{})
	w.addTenant(a, "acme", api.Quota{}, 2)
	token, reader := a.newToken("acme"), a.newToken("acme", api.ScopeRead)
	f, _ := w.withFronts(a)
	type sandbox struct{ SandboxID, EnvdAccessToken string }
	s := as[sandbox](f.withToken(token.Secret).do("POST", "/sandboxes", `{"templateID":"base"}`), 201)
	hash := strings.Repeat("c", 64)
	link := as[struct{ URL string }](f.withToken(token.Secret).do("GET", "/templates/t/files/"+hash, ""), 201).URL
	sum := sha256.Sum256([]byte("/f:read::" + s.EnvdAccessToken))
	signed := "/files?path=/f&signature=" + url.QueryEscape("v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
	refused := func() (all []bool) {
		for _, r := range []reply{
			f.bare("GET", "/health", "", "X-Access-Token", s.EnvdAccessToken),
			f.bare("GET", "/", "", "X-Access-Token", s.EnvdAccessToken, "E2b-Sandbox-Id", s.SandboxID, "E2b-Sandbox-Port", "80"),
			f.bare("GET", signed, ""),
			f.bare("GET", signed, "", "E2b-Sandbox-Id", s.SandboxID),
			f.bare("PUT", strings.TrimPrefix(link, f.url), string(tarOf("copied"))),
		} {
			all = append(all, r.status == 401)
		}
		return all
	}
	require.NotContains(t, refused(), true)

	seen := as[sandbox](f.withToken(reader.Secret).do("GET", "/sandboxes/"+s.SandboxID, ""), 200)
	for _, port := range []string{"49983", "80"} {
		r := f.bare("GET", "/files?path=/f", "", "X-Access-Token", seen.EnvdAccessToken, "E2b-Sandbox-Id", s.SandboxID, "E2b-Sandbox-Port", port)
		require.Contains(t, r.body, "needs the scope leases")
	}
	f.withToken(reader.Secret).do("POST", "/run_code", `{"code":"1","language":"python"}`).fails(api.CodeForbidden, "scope leases")
	f.bare("GET", "/v1/leases", "", "Paddock-Caller", "acme/").fails(api.CodeUnauthorized, "Authorization")

	require.NoError(t, a.api.RevokeToken(t.Context(), token.ID))
	require.NotContains(t, refused(), false)
}

func TestADeletedTenantLeavesNothingToItsSuccessor(t *testing.T) {
	w := newWorkshop(t)
	a := w.open(templates.Config{})
	w.addTenant(a, "acme", api.Quota{Leases: new(int64(1))}, 2)
	old := a.with(a.newToken("acme"))
	lease, layer := old.lease(``), old.putLayer("theirs")
	w.addSnapshot("acme", "kept", 1)
	as[api.Volume](old.do("POST", "/v1/volumes", `{"name":"v"}`), 201)
	a.do("DELETE", "/v1/tenants/acme", "").fails(api.CodeConflict, lease.ID)
	old.release(lease.ID)
	a.do("DELETE", "/v1/tenants/acme", "").fails(api.CodeConflict, "volumes")
	require.NoError(t, old.api.DeleteVolume(t.Context(), "v"))
	require.NoError(t, a.api.DeleteTenant(t.Context(), "acme"))
	a.do("POST", "/v1/tokens", `{"tenant":"acme"}`).fails(api.CodeNotFound, "no tenant")

	as[api.Tenant](a.do("PUT", "/v1/tenants/acme", ""), 200)
	old.do("GET", "/v1/pools", "").fails(api.CodeUnauthorized, "")
	next := a.with(a.newToken("acme"))
	for _, path := range []string{"/v1/templates/base", "/v1/layers/" + layer, "/v1/snapshots/kept"} {
		next.do("GET", path, "").fails(api.CodeNotFound, "")
	}
	require.Equal(t, api.Tenant{Name: "acme", Used: &api.Used{}}, as[api.Tenant](next.do("GET", "/v1/tenant", ""), 200))

	for _, bad := range [][4]string{
		{"PUT", "/v1/tenants/a_b", ``, "Nomad namespace"},
		{"PUT", "/v1/tenants/x", `{"quota":{"leases":-1}}`, "quota.leases"},
		{"PUT", "/v1/tenants/x", `{"quota":{"lease":1}}`, "lease"},
		{"DELETE", "/v1/tenants/default", ``, "cannot be deleted"},
		{"POST", "/v1/tenants/default/templates", `{"template":"base"}`, "name another"},
		{"POST", "/v1/tokens", `{}`, "tenant"},
		{"POST", "/v1/tokens", `{"tenant":"acme","scopes":["admin"]}`, "only a token of the tenant"},
		{"POST", "/v1/tokens", `{"tenant":"acme","scopes":["write"]}`, "write"},
		{"POST", "/v1/tokens", `{"tenant":"acme","scopes":[]}`, "scopes is empty"},
		{"POST", "/v1/tokens", `{"tenant":"acme","ttl_seconds":0}`, "ttl_seconds"},
		{"POST", "/v1/tokens", `{"tenant":"acme","ttl_seconds":1e30}`, "ttl_seconds"},
	} {
		a.do(bad[0], bad[1], bad[2]).fails(api.CodeInvalid, bad[3])
	}
}

func (c caller) putLayer(file string) (digest string) {
	c.t.Helper()
	return as[api.Layer](c.do("PUT", "/v1/layers/"+digestOf(tarOf(file)), string(tarOf(file))), 200).Digest
}

func (w *workshop) addSnapshot(tenant, name string, bytes int64) (id string) {
	s := nodeapi.Snapshot{Snapshot: api.Snapshot{
		ID: api.NewID(), Name: name, Pool: tenant, Template: "base", TemplateDigest: baseDigest, Bytes: bytes, Egress: api.Egress{Allow: []string{}},
	}}
	require.NoError(w.t, w.ledger.Snapshots.Add(w.t.Context(), tenant, s, 0))
	return s.ID
}
