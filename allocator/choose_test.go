package allocator_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

func mixedCluster(t *testing.T) (*cluster, front) {
	c := newCluster(t)
	for _, p := range []nodeapi.Pool{
		{Name: "small", NodeClass: "cpu", Shape: api.Shape{Runtime: "gvisor", VCPUs: 1, MemoryMB: 512}},
		{Name: "large", NodeClass: "cpu", Shape: api.Shape{Runtime: "gvisor", VCPUs: 8, MemoryMB: 8192}},
		{Name: "vm", NodeClass: "cpu", Shape: api.Shape{Runtime: "qemu", VCPUs: 8, MemoryMB: 16384}},
		{Name: "spare", NodeClass: "gpu", Shape: api.Shape{Runtime: "gvisor", VCPUs: 1, MemoryMB: 256}},
		{Name: "cuda", NodeClass: "gpu", GPUs: 2, Shape: api.Shape{Runtime: "gvisor", VCPUs: 4, MemoryMB: 256}},
		{Name: "other", Tenant: "other", Shape: api.Shape{Runtime: "gvisor", VCPUs: 64, MemoryMB: 128}},
	} {
		p.Runtime, p.Template = p.Shape.Runtime, "base"
		c.addNodeOf(p, "node"+p.Name, 1)
	}
	a := c.addAllocator(allocator.Config{})
	eventually(t, func() bool { return len(a.Pools.All(t.Context())) == 6 })
	return c, a
}

func TestNeedsGetTheSmallestPoolThatMeetsThem(t *testing.T) {
	_, a := mixedCluster(t)
	for needs, pool := range map[string]string{
		`{}`:                   "small",
		`{"vcpus":2}`:          "large",
		`{"memory_mb":513}`:    "large",
		`{"memory_mb":8193}`:   "vm",
		`{"runtime":"qemu"}`:   "vm",
		`{"node_class":"gpu"}`: "spare",
		`{"gpus":1}`:           "cuda",
		`{"gpus":2,"vcpus":4}`: "cuda",
		`{"node_class":"cpu"}`: "small",
		`{"runtime":"gvisor"}`: "small",
	} {
		lease := a.lease(`{"needs":` + needs + `}`)
		require.Equal(t, pool, lease.Pool, needs)
		a.release(lease.ID)
		eventually(t, func() bool { return a.leased() == 0 })
	}
}

func (f front) leased() (n int) {
	for _, pool := range f.Pools.All(f.t.Context()) {
		n += pool.Leased
	}
	return n
}

func TestNeedsThatNothingMeetsAreExplained(t *testing.T) {
	_, a := mixedCluster(t)
	for needs, why := range map[string]string{
		`{"vcpus":9}`:                 `pool "large": its vcpus is 8, under 9`,
		`{"gpus":3}`:                  `pool "cuda": its gpus is 2, under 3`,
		`{"runtime":"qemu","gpus":1}`: `pool "cuda": its runtime is "gvisor", not "qemu"`,
		`{"node_class":"arm"}`:        `pool "small": its node_class is "cpu", not "arm"`,
		`{"disk_mb":1}`:               `its disk_mb is 0, under 1`,
	} {
		failure := a.do("POST", "/v1/leases", `{"wait_seconds":3600,"needs":`+needs+`}`).fails(api.CodeUnsatisfiable, why)
		require.NotContains(t, failure.Message, `"other"`)
	}
	a.do("POST", "/v1/lease-groups", `{"count":2,"needs":{}}`).fails(api.CodeUnsatisfiable, "at most 1 slots, and count is 2")
	a.do("POST", "/v1/leases", `{"pool":"small","needs":{}}`).fails(api.CodeInvalid, "not both")
	a.do("POST", "/v1/leases", `{"needs":{"vcpus":-1}}`).fails(api.CodeInvalid, "needs.vcpus")
	a.do("POST", "/v1/leases", `{"needs":{"cpu":1}}`).fails(api.CodeInvalid, "cpu")
}

func TestNeedsOverflowAndTakeWhicheverPoolFreesFirst(t *testing.T) {
	_, a := mixedCluster(t)
	const request = `{"needs":{"runtime":"gvisor"},"wait_seconds":3600}`
	first, second := a.withKey("k").lease(request), a.lease(request)
	require.Equal(t, []string{"small", "large"}, []string{first.Pool, second.Pool})
	require.Equal(t, first.ID, a.withKey("k").lease(request).ID)
	a.do("POST", "/v1/leases", `{"needs":{"runtime":"gvisor"},"wait_seconds":0}`).fails(api.CodeNoCapacity, "small")

	waiting := a.start("POST", "/v1/leases", request)
	eventually(t, func() bool { return a.Pools.Of(t.Context(), api.DefaultTenant)[2].Waiting == 1 })
	a.release(second.ID)
	require.Equal(t, "large", as[api.Lease](<-waiting, 201).Pool)
}

func TestATenantHasOnlyItsOwnPools(t *testing.T) {
	_, a := mixedCluster(t)
	other := a.withToken(otherToken)
	pools := as[api.PoolList](other.do("GET", "/v1/pools", ""), 200).Pools
	require.Len(t, pools, 1)
	require.Equal(t, "other", pools[0].Name)
	for _, name := range []string{"small", "nosuch"} {
		want := `there is no pool "` + name + `"; the pools are: other`
		require.Equal(t, want, other.do("POST", "/v1/leases", `{"pool":"`+name+`"}`).fails(api.CodeNotFound, "").Message)
		other.do("POST", "/v1/lease-groups", `{"count":5,"pool":"`+name+`"}`).fails(api.CodeNotFound, want)
		other.do("POST", "/v1/prefetch", `{"templates":["base"],"pool":"`+name+`"}`).fails(api.CodeNotFound, want)
	}
	require.Equal(t, "other", other.lease(``).Pool)
	a.do("POST", "/v1/leases", `{"pool":"other"}`).fails(api.CodeNotFound, "the pools are: cuda, large, small, spare, vm")
}
