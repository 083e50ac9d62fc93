package allocator_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

func TestATenantSeesOnlyItsOwnNodesAndActivity(t *testing.T) {
	_, a := mixedCluster(t)
	other := a.withToken(otherToken)
	other.lease(`{"pool":"other"}`)
	other.do("POST", "/v1/leases", `{"pool":"small"}`).fails(api.CodeNotFound, "")

	nodes := as[api.NodeList](other.do("GET", "/v1/nodes", ""), 200).Nodes
	require.Len(t, nodes, 1)
	require.True(t, nodes[0].Up)
	require.Equal(t, []api.NodePool{{Name: "other", Slots: 1, Leased: 1}}, nodes[0].Pools)
	require.Len(t, as[api.NodeList](a.do("GET", "/v1/nodes", ""), 200).Nodes, 5)

	// A call is counted just after its reply.
	eventually(t, func() bool {
		operations := as[api.Activity](other.do("GET", "/v1/activity", ""), 200).Operations
		return len(operations) == 1 && operations[0].Name == "lease" && operations[0].Total.Calls == 2 && operations[0].Total.Errors == 1
	})
	require.Empty(t, as[api.Activity](a.do("GET", "/v1/activity", ""), 200).Operations)
}

func TestLeasesArePagedInEitherOrder(t *testing.T) {
	_, a := mixedCluster(t)
	for _, pool := range []string{"small", "large", "vm"} {
		a.lease(`{"pool":"` + pool + `"}`)
	}
	page := func(query string) api.LeaseList { return as[api.LeaseList](a.do("GET", "/v1/leases?"+query, ""), 200) }
	oldest, first := page("order=oldest").Leases, page("order=newest&limit=2")
	rest := page("order=newest&limit=2&next=" + first.Next)
	require.Equal(t, []int{3, 2, 1}, []int{len(oldest), len(first.Leases), len(rest.Leases)})
	require.Empty(t, rest.Next)
	for i, lease := range append(first.Leases, rest.Leases...) {
		require.Equal(t, oldest[2-i].ID, lease.ID)
	}
	a.do("GET", "/v1/leases?order=new", "").fails(api.CodeInvalid, "oldest or newest")
}
