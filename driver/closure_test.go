package driver_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

func TestClosedSlotsTakeNoLeaseUntilTheirOwnerOrTimeOpensThem(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()
	for i := range 2 {
		spec := slotSpec(t, i)
		spec.AllocID = fmt.Sprint("alloc", i)
		_, err := r.node.Start(ctx, spec)
		require.NoError(t, err)
	}
	shut := func(owner string, seq int64, ttl time.Duration, allocs ...string) ([]string, error) {
		return r.direct.CloseSlots(ctx, nodeapi.Closure{Owner: owner, Pool: api.DefaultPool, Seq: seq, TTL: ttl, Allocs: allocs})
	}
	requireFull := func() {
		t.Helper()
		route := nodeapi.Route{ID: api.NewID(), Tenant: api.DefaultTenant, Epoch: 1}
		_, err := r.direct.Hold(ctx, nodeapi.HoldRequest{Grant: route.ID, Leases: []nodeapi.Route{route}, Request: api.LeaseRequest{Pool: api.DefaultPool}})
		require.Equal(t, api.CodeNoCapacity, api.CodeOf(err), err)
	}
	_, err := r.api.CreateLease(ctx, api.LeaseRequest{})
	require.NoError(t, err)

	empty, err := shut("first", 2, nodeapi.ClosureTTL, "alloc1", "alloc0", "elsewhere")
	require.NoError(t, err)
	require.Equal(t, []string{"alloc1"}, empty)
	requireFull()
	r.restart(t)
	r.direct.Close()
	requireFull()
	_, err = shut("first", 1, nodeapi.ClosureTTL)
	require.Equal(t, api.CodeConflict, api.CodeOf(err), "a late call must not open them")
	_, err = shut("second", 9, nodeapi.ClosureTTL)
	require.NoError(t, err)
	requireFull()
	_, err = shut("first", 3, time.Hour, "alloc1")
	require.Equal(t, api.CodeInvalid, api.CodeOf(err))

	_, err = shut("first", 3, time.Millisecond, "alloc1")
	require.NoError(t, err)
	_, err = r.api.CreateLease(ctx, api.LeaseRequest{})
	require.NoError(t, err)
}
