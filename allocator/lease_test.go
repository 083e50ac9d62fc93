package allocator_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/api"
)

func TestLeaseFromBeginningToEnd(t *testing.T) {
	c := newCluster(t)
	n := c.addNode("n1", 1)
	a := c.addAllocator(allocator.Config{})

	lease := a.lease(`{"wait_seconds":0,"labels":{"run":"1"}}`)
	require.Equal(t, []string{"default", "base", baseDigest, "n1"}, []string{lease.Pool, lease.Template, lease.TemplateDigest, lease.Node})
	require.Equal(t, []api.Pool{{Name: "default", Tenant: "default", Runtime: "sim", Template: "base", Slots: 1, Leased: 1}},
		as[api.PoolList](a.do("GET", "/v1/pools", ""), 200).Pools)
	require.Equal(t, 200, a.exec(lease.ID).status)
	require.Equal(t, 200, c.addAllocator(allocator.Config{}).exec(lease.ID).status, "a new allocator serves an old lease")
	require.True(t, a.do("POST", "/v1/leases", `{"wait_seconds":0}`).fails(api.CodeNoCapacity, "1 of its 1 slots").Retryable)

	stranger := a.withToken(otherToken)
	stranger.exec(lease.ID).fails(api.CodeNotFound, lease.ID)
	stranger.do("DELETE", "/v1/leases/"+lease.ID, "").fails(api.CodeNotFound, lease.ID)
	require.Equal(t, 204, stranger.do("DELETE", "/v1/leases?label=run=1", "").status)
	require.Empty(t, stranger.list(""))
	require.Equal(t, api.StateRunning, a.get(lease.ID).State)

	a.release(lease.ID)
	for _, forgotten := range []bool{false, true} {
		if forgotten {
			n.change(func() { clear(n.leases) })
		}
		for _, f := range []front{a, c.addAllocator(allocator.Config{})} {
			f.release(lease.ID)
			require.Equal(t, api.ReasonReleased, f.get(lease.ID).Reason)
			f.exec(lease.ID).fails(api.CodeLeaseEnded, "released")
			f.withToken(otherToken).exec(lease.ID).fails(api.CodeNotFound, "")
		}
	}
	for range 20 {
		a.release(a.lease(`{"wait_seconds":0}`).ID)
		require.Zero(t, a.pool().Leased)
	}
	require.Contains(t, a.withToken("").do("GET", "/metrics", "").body, `paddock_pool_slots{pool="default"} 1`)
}

func TestRefusals(t *testing.T) {
	c := newCluster(t)
	c.addNode("n1", 2)
	c.addNode("n2", 2)
	a := c.addAllocator(allocator.Config{})
	for _, bad := range []struct {
		method, path, body string
		code               api.Code
		mentions           string
	}{
		{"POST", "/v1/lease-groups", `{"count":5,"wait_seconds":3600}`, api.CodeUnsatisfiable, "has 4 slots"},
		{"POST", "/v1/leases", `{"pool":"nope"}`, api.CodeNotFound, "the pools are: default"},
		{"POST", "/v1/leases", `{"template":"bas"}`, api.CodeNotFound, `"bas"`},
		{"POST", "/v1/leases", `{"ttl":1}`, api.CodeInvalid, `"ttl"`},
		{"POST", "/v1/leases", `{"egress":{"allow":["a b"]}}`, api.CodeInvalid, "egress"},
		{"POST", "/v1/lease-groups", ``, api.CodeInvalid, "count"},
		{"POST", "/v1/leases", fmt.Sprintf(`{"env":{"A":"%s"}}`, strings.Repeat(`\u0001`, 65000)), api.CodeTooLarge, "env"},
		{"GET", "/v1/leases/neverwas", ``, api.CodeNotFound, "neverwas"},
		{"DELETE", "/v1/leases/a%2Fb", ``, api.CodeNotFound, "a/b"},
		{"GET", "/v2", ``, api.CodeNotFound, "no route"},
		{"GET", "/v1//leases", ``, api.CodeNotFound, "no route"},
		{"DELETE", "/v1/leases", ``, api.CodeInvalid, "label"},
		{"DELETE", "/v1/leases?label=", ``, api.CodeInvalid, "key=value"},
		{"DELETE", "/v1/leases?label=a=1&lable=b=2", ``, api.CodeInvalid, "lable"},
		{"DELETE", "/v1/leases?label=a=1&label=b=%zz", ``, api.CodeInvalid, "malformed"},
		{"DELETE", "/v1/leases?label=a=1&label=a=2", ``, api.CodeInvalid, "two values"},
		{"GET", "/v1/leases?limit=0", ``, api.CodeInvalid, "limit"},
		{"GET", "/v1/leases?state=gone", ``, api.CodeInvalid, "state"},
		{"GET", "/v1/leases?next=../x", ``, api.CodeInvalid, "next"},
		{"GET", "/v1/leases/x/files?path=a&path=b", ``, api.CodeInvalid, "once"},
	} {
		a.do(bad.method, bad.path, bad.body).fails(bad.code, bad.mentions)
	}
	require.Contains(t, as[api.ErrorBody](a.do("PUT", "/v1/leases", ""), http.StatusMethodNotAllowed).Error.Message, "GET")
	a.withKey(strings.Repeat("k", 256)).do("POST", "/v1/leases", "").fails(api.CodeInvalid, "Idempotency-Key")
	for _, token := range []string{"", "pdk_", ownToken[4:], ownToken + "a", "pdk_" + strings.Repeat("c", 40)} {
		a.withToken(token).do("GET", "/v1/pools", "").fails(api.CodeUnauthorized, "")
	}
	require.Equal(t, 200, a.withToken("e2b_"+ownToken[4:]).do("GET", "/v1/pools", "").status)
	require.Equal(t, 200, a.withToken("").do("GET", "/healthz", "").status)
	require.Equal(t, api.OpenAPI, a.do("GET", "/v1/openapi.yaml", "").body)
	require.Len(t, a.group(`{"count":4}`).Leases, 4, "no refusal kept a slot")
}

func TestPlacementAndPinning(t *testing.T) {
	c := newCluster(t)
	c.addNode("n1", 4)
	warm := c.addNode("n2", 4)
	warm.change(func() { warm.warm = map[string]int{bigDigest: 4} })
	a := c.addAllocator(allocator.Config{})
	a.pool()

	require.Equal(t, "n2", a.lease(`{"template":"org/big:1.0"}`).Node)
	require.NoError(t, c.ledger.Templates.SetDigest(t.Context(), api.DefaultTenant, "org/big:1.0", baseDigest))
	pinned := a.lease(`{"template":"org/big:1.0@` + bigDigest + `"}`)
	require.Equal(t, []string{"n2", "org/big:1.0", bigDigest}, []string{pinned.Node, pinned.Template, pinned.TemplateDigest})
	require.Equal(t, "n1", a.lease(``).Node)
	for _, lease := range a.group(`{"count":3}`).Leases {
		require.Equal(t, "n1", lease.Node)
	}
}

func TestListAndReleaseByLabel(t *testing.T) {
	c := newCluster(t)
	n := c.addNode("n1", api.MaxGroup/2)
	c.addNode("n2", api.MaxGroup/2+2)
	a := c.addAllocator(allocator.Config{})
	a.pool()
	body := fmt.Sprintf(`{"count":%d,"labels":{"run":"big"}}`, api.MaxGroup)
	big := a.withKey("big").group(body)
	require.Equal(t, idsOf(big.Leases), idsOf(a.withKey("big").group(body).Leases))
	small := a.group(`{"count":2,"labels":{"run":"a=b","x":""}}`)

	var paged []string
	for next := ""; ; {
		page := as[api.LeaseList](a.do("GET", "/v1/leases?label=run=big&limit=256&next="+next, ""), 200)
		require.Len(t, page.Leases, 256)
		if paged, next = append(paged, idsOf(page.Leases)...), page.Next; next == "" {
			break
		}
	}
	require.Equal(t, slices.Sorted(slices.Values(idsOf(big.Leases))), paged)
	require.Empty(t, a.list("label=run=big&label=x="))

	failed := big.Leases[0].ID
	n.change(func() { n.leases[failed].State, n.leases[failed].Reason = api.StateFailed, api.ReasonOOM })
	require.Equal(t, []string{failed}, idsOf(a.list("state=failed")))

	require.Equal(t, 204, a.do("DELETE", "/v1/leases?label=run=a=b&label=x=", "").status)
	require.Empty(t, a.list("label=run=a=b"))
	require.ElementsMatch(t, idsOf(small.Leases), idsOf(a.list("state=ended")))
	require.Equal(t, api.MaxGroup, a.pool().Leased)
}

func TestRepeatsNeedNoSlot(t *testing.T) {
	c := newCluster(t)
	n := c.addNode("n1", 2)
	fronts := []front{c.addAllocator(allocator.Config{}), c.addAllocator(allocator.Config{})}
	for round := range 4 {
		key := fmt.Sprint("key/../", round)
		var replies []<-chan reply
		for i := range 8 {
			replies = append(replies, fronts[i%2].withKey(key).start("POST", "/v1/lease-groups", `{"count":2,"wait_seconds":3600}`))
		}
		first := as[api.Group](<-replies[0], 201)
		for _, r := range replies[1:] {
			require.Equal(t, first, as[api.Group](<-r, 201))
		}
		a := fronts[0].withKey(key)
		a.do("POST", "/v1/lease-groups", `{"count":1}`).fails(api.CodeConflict, "Idempotency-Key")
		a.do("POST", "/v1/leases", `{"wait_seconds":3600}`).fails(api.CodeConflict, "Idempotency-Key")
		a.withToken(otherToken).do("POST", "/v1/leases", `{"wait_seconds":0}`).fails(api.CodeNotFound, `no pool "other"`)
		for _, lease := range first.Leases {
			a.release(lease.ID)
		}
		again := a.group(` {"wait_seconds":3600, "count":2}`)
		require.Equal(t, api.StateEnded, again.Leases[0].State, "a late repeat grants nothing new")
		require.Equal(t, 2, n.free())
	}
}
