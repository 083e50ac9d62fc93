package allocator_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
)

func TestALeaseQuotaHoldsAcrossAllocators(t *testing.T) {
	const limit = 4
	w := newWorkshop(t)
	a := w.open(templates.Config{})
	w.addTenant(a, "acme", api.Quota{Leases: new(int64(limit))}, 32)
	token := a.newToken("acme")
	callers := []caller{a.with(token), w.open(templates.Config{}).with(token), w.open(templates.Config{}).with(token)}

	// Each round asks for far more than the quota at once, and nothing is released until all have their answer.
	for round := range uint64(3) {
		random := rand.New(rand.NewPCG(round, 0))
		var mu sync.Mutex
		var held []api.Lease
		var calls sync.WaitGroup
		for i := range 12 {
			c, count := callers[i%len(callers)], 1+random.IntN(3)
			calls.Go(func() {
				group, err := c.api.CreateGroup(t.Context(), api.GroupRequest{Count: count, LeaseRequest: api.LeaseRequest{WaitSeconds: new(0.0)}})
				if err != nil {
					assert.Equal(t, api.CodeQuota, api.CodeOf(err), err)
				}
				mu.Lock()
				defer mu.Unlock()
				held = append(held, group.Leases...)
			})
		}
		calls.Wait()
		require.LessOrEqual(t, len(held), limit)
		// No refusal has kept a booking.
		for len(held) < limit {
			held = append(held, callers[0].lease(`{"wait_seconds":0}`))
		}
		callers[1].do("POST", "/v1/leases", `{"wait_seconds":0}`).fails(api.CodeQuota, "may hold 4 leases")
		for _, lease := range held {
			callers[2].release(lease.ID)
		}
	}
}

func TestALeaseQuotaIsWaitedForAndCountsWhatCameBefore(t *testing.T) {
	w := newWorkshop(t)
	a := w.openWithPool(templates.Config{})
	w.addTenant(a, "acme", api.Quota{}, 8)
	c := a.with(a.newToken("acme"))
	setLimit := func(n int) {
		as[api.Tenant](a.do("PUT", "/v1/tenants/acme", fmt.Sprintf(`{"quota":{"leases":%d}}`, n)), 200)
	}
	// The label of builds exempts nothing when a caller sets it.
	labelled := `{"labels":{"` + templates.BuildLabel + `":"x"}}`
	group, single := c.group(`{"count":2}`), c.withKey("k").lease(labelled)
	setLimit(3)
	setLimit(3)
	failure := c.do("POST", "/v1/leases", `{"wait_seconds":0.05}`).fails(api.CodeQuota, "release or pause some")
	require.Equal(t, []any{true, api.FaultPlatform}, []any{failure.Retryable, failure.Fault})
	failure = c.do("POST", "/v1/lease-groups", `{"count":4,"wait_seconds":3600}`).fails(api.CodeQuota, "ask for fewer")
	require.Equal(t, []any{false, api.FaultPlatform}, []any{failure.Retryable, failure.Fault})
	require.Equal(t, single.ID, c.withKey("k").lease(labelled).ID, "a repeat needs no room")
	c.build(setup("x", "step"))
	a.lease(``)
	require.EqualValues(t, 3, as[api.Tenant](c.do("GET", "/v1/tenant", ""), 200).Used.Leases)

	waiting := c.start("POST", "/v1/leases", `{"wait_seconds":3600}`)
	c.release(group.Leases[0].ID)
	as[api.Lease](<-waiting, 201)
	waiting = c.start("POST", "/v1/leases", `{"wait_seconds":3600}`)
	setLimit(4)
	as[api.Lease](<-waiting, 201)

	// A lease that was rolled back still counts.
	setLimit(5)
	lost := c.lease(`{"checkpoint":true}`)
	record, err := w.ledger.Leases.Get(t.Context(), lost.ID)
	require.NoError(t, err)
	require.NoError(t, w.ledger.Leases.Lose(t.Context(), record, "a test"))
	c.do("POST", "/v1/leases", `{"wait_seconds":0}`).fails(api.CodeQuota, "")
	require.Equal(t, api.StateRunning, as[api.Lease](c.do("POST", "/v1/leases/"+lost.ID+"/resume", `{"wait_seconds":0}`), 200).State)
	c.do("POST", "/v1/leases", `{"wait_seconds":0}`).fails(api.CodeQuota, "")
	c.release(lost.ID)

	// An allocator died between its booking and its commit, and the booking is old by now.
	orphan := ledger.Booking{Tenant: "acme", Grant: "dead", Leases: []string{"dead"}, Epoch: 1, At: time.Now().Add(-time.Hour)}
	require.NoError(t, w.ledger.Quotas.Book(t.Context(), orphan, math.MaxInt64))
	c.lease(`{"wait_seconds":0}`)
	c.do("POST", "/v1/leases", `{"wait_seconds":0}`).fails(api.CodeQuota, "")
}

func TestStorageAndVolumeQuotas(t *testing.T) {
	w := newWorkshop(t)
	a := w.openWithPool(templates.Config{})
	layer := int64(len(tarOf("any")))
	w.addTenant(a, "acme", api.Quota{StorageBytes: new(3 * layer), Volumes: new(int64(1))}, 2)
	c := a.with(a.newToken("acme"))
	used := func() int64 { return as[api.Tenant](c.do("GET", "/v1/tenant", ""), 200).Used.StorageBytes }
	lease := "/v1/leases/" + c.lease(``).ID
	reference, _ := w.push("app:1", "pulled")

	c.build(setup("x", "step"))
	c.build(api.TemplateRequest{Name: "same", From: "x"})
	require.Equal(t, 2*layer, used())
	uploaded := c.putLayer("up")
	require.Equal(t, 3*layer, used())
	c.build(api.TemplateRequest{Name: "up", Upload: &api.Upload{Layers: []string{uploaded}}})
	full := func() {
		t.Helper()
		for _, call := range [][3]string{
			{"PUT", "/v1/layers/" + digestOf(tarOf("more")), string(tarOf("more"))},
			{"POST", "/v1/templates", `{"name":"y","from":"base","setup":["more"]}`},
			{"POST", "/v1/templates", `{"name":"y","image":"` + reference + `"}`},
			{"POST", "/v1/leases", `{"image":"` + reference + `"}`},
			{"POST", "/v1/leases", `{"on_expiry":"pause"}`},
			{"POST", "/v1/leases", `{"checkpoint":true}`},
			{"POST", lease + "/snapshots", ``},
			{"POST", lease + "/pause", ``},
		} {
			c.do(call[0], call[1], call[2]).fails(api.CodeQuota, "delete templates or snapshots")
		}
		c.release(c.lease(`{"template":"x"}`).ID)
	}
	full()
	require.NoError(t, c.api.DeleteTemplate(t.Context(), "up"))
	require.Equal(t, 2*layer, used())
	w.addSnapshot(api.DefaultTenant, "theirs", 1<<40)
	snapshot := w.addSnapshot("acme", "big", layer)
	full()
	require.NoError(t, c.api.DeleteSnapshot(t.Context(), snapshot))
	c.putLayer("more")

	c.do("POST", "/v1/leases", `{"volumes":[{"name":"a","path":"/a"},{"name":"b","path":"/b"}]}`).fails(api.CodeQuota, `no room for "b"`)
	for range 2 {
		as[api.Volume](c.do("POST", "/v1/volumes", `{"name":"a"}`), 201)
	}
	c.do("POST", "/v1/volumes", `{"name":"b"}`).fails(api.CodeQuota, "may have 1 volumes")
}
