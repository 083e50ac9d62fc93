package ledger_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
)

func TestCommitAndSettleAgreeAndASweepLeavesNothing(t *testing.T) {
	l, kv := open(t)
	ctx := t.Context()
	var live []ledger.Lease
	for i := range 24 {
		grant := newGrant(fmt.Sprint("g", i), []int{1, 70}[i%2])
		var commitErr, settleErr error
		var committed bool
		steps := []func(){
			func() { commitErr = l.Grants.Commit(ctx, grant) },
			func() { committed, settleErr = l.Grants.Settle(ctx, grant.ID, grant.Group) },
		}
		if order := i / 2 % 3; order < 2 {
			steps[order]()
			steps[1-order]()
		} else {
			var race sync.WaitGroup
			race.Go(steps[0])
			race.Go(steps[1])
			race.Wait()
		}
		require.NoError(t, settleErr)
		_, leaseErr := l.Leases.Get(ctx, grant.Leases[0].Lease.ID)
		_, keyErr := l.Grants.ByKey(ctx, ledger.Key{Tenant: "t", Text: grant.Key})
		if committed {
			require.Equal(t, []error{nil, nil, nil}, []error{commitErr, leaseErr, keyErr})
			live = append(live, grant.Leases...)
		} else {
			require.ErrorIs(t, commitErr, ledger.ErrRefused)
			require.ErrorIs(t, leaseErr, ledger.ErrNotFound)
			require.ErrorIs(t, keyErr, ledger.ErrNotFound)
		}
	}
	twin := newGrant("twin", 70)
	twin.Key = "g0"
	require.ErrorIs(t, l.Grants.Commit(ctx, twin), ledger.ErrRefused)
	require.NoError(t, l.Sweeper(nil).Sweep(ctx, time.Now()))
	require.Equal(t, len(live), count(t, l, ledger.Range{Live: true}))

	// The first two are a lease of its own and one of a group, which must go with its last member.
	beforeEnds := time.Now()
	for _, record := range live[2:] {
		require.NoError(t, l.Leases.End(ctx, 1, record.Lease))
	}
	require.NoError(t, l.Sweeper(nil).Sweep(ctx, beforeEnds))
	require.Equal(t, len(live)-2, count(t, l, ledger.Range{Ended: true}))
	require.NoError(t, l.Sweeper(nil).Sweep(ctx, time.Now()))
	require.Equal(t, 69, count(t, l, ledger.Range{Ended: true}))
	for _, record := range live[:2] {
		require.NoError(t, l.Leases.End(ctx, 1, record.Lease))
	}
	require.NoError(t, l.Sweeper(nil).Sweep(ctx, time.Now()))
	keys, _, err := kv.Keys("", "", nil)
	require.NoError(t, err)
	require.Equal(t, []string{"paddock/nodes/n1="}, keys)
}

func TestGroupOfLargeRecords(t *testing.T) {
	l, _ := open(t)
	grant := newGrant("g", 20)
	for i := range grant.Leases {
		grant.Leases[i].Request.Env = map[string]string{"A": strings.Repeat("<", api.MaxEnvBytes)}
	}
	require.NoError(t, l.Grants.Commit(t.Context(), grant))
	require.Equal(t, 20, count(t, l, ledger.Range{Live: true}))
}
