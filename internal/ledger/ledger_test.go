package ledger_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func open(t *testing.T) (*ledger.Ledger, *consul.KV) {
	t.Parallel()
	addr := toolchaintest.Consul(t).Addr
	l, err := ledger.Open(ledger.Config{Address: addr})
	require.NoError(t, err)
	require.NoError(t, l.Nodes.Register(t.Context(), "n1", "127.0.0.1:1"))
	client, err := consul.NewClient(&consul.Config{Address: addr})
	require.NoError(t, err)
	return l, client.KV()
}

// newGrant returns a group if count is over one.
func newGrant(id string, count int) ledger.Grant {
	grant := ledger.Grant{ID: id, Group: count > 1, Tenant: "t", Key: id}
	for i := range count {
		lease := ledger.Lease{Tenant: "t", Epoch: 1, NodeID: "n1", Lease: api.Lease{ID: id, CreatedAt: time.Now(), State: api.StateRunning}}
		if grant.Group {
			lease.Group, lease.Lease.ID = id, fmt.Sprint(id, "x", i)
		}
		grant.Leases = append(grant.Leases, lease)
	}
	return grant
}

func count(t *testing.T, l *ledger.Ledger, within ledger.Range) (n int) {
	for _, err := range l.Leases.List(t.Context(), within) {
		require.NoError(t, err)
		n++
	}
	return n
}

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

func TestALeaseEndsOnceAndOnlyAtItsEpoch(t *testing.T) {
	l, _ := open(t)
	ctx := t.Context()
	require.NoError(t, l.Grants.Commit(ctx, newGrant("a", 1)))
	require.NoError(t, l.Leases.End(ctx, 2, api.Lease{ID: "a", Reason: api.ReasonDrained}))
	require.NoError(t, l.Leases.End(ctx, 1, api.Lease{ID: "a", Reason: api.ReasonExpired}))
	require.NoError(t, l.Leases.End(ctx, 1, api.Lease{ID: "a", Reason: api.ReasonReleased}))
	require.NoError(t, l.Leases.End(ctx, 1, api.Lease{ID: "b"}))
	record, err := l.Leases.Get(ctx, "a")
	require.NoError(t, err)
	require.Equal(t, api.ReasonExpired, record.Lease.Reason)
	committed, err := l.Grants.Settle(ctx, "a", false)
	require.NoError(t, err)
	require.True(t, committed)
}

func TestLosingANode(t *testing.T) {
	l, _ := open(t)
	ctx := t.Context()
	require.NoError(t, l.Nodes.Heartbeat(ctx, "n1"))
	require.NoError(t, l.Pools.Claim(ctx, "a/b", "ns", "one", "n1"))
	require.NoError(t, l.Pools.Claim(ctx, "a/b", "ns", "one", "n2"))
	require.NoError(t, l.Pools.Release(ctx, "a/b", "n2"))
	err := l.Pools.Claim(ctx, "a/b", "ns", "two", "n2")
	require.ErrorIs(t, err, ledger.ErrPoolTaken)
	require.ErrorContains(t, err, `job "one"`)
	require.NoError(t, l.Grants.Commit(ctx, newGrant("early", 3)))

	require.NoError(t, l.Sweeper(nil).LoseNode(ctx, "n1"))
	require.Equal(t, 3, count(t, l, ledger.Range{Ended: true}))
	require.NoError(t, l.Pools.Claim(ctx, "a/b", "ns", "two", "n2"))
	require.ErrorIs(t, l.Nodes.Heartbeat(ctx, "n1"), ledger.ErrLost)

	require.NoError(t, l.Grants.Commit(ctx, newGrant("late", 1)))
	require.NoError(t, l.Sweeper(nil).Sweep(ctx, time.Time{}))
	late, err := l.Leases.Get(ctx, "late")
	require.NoError(t, err)
	require.Equal(t, api.FaultPlatform, late.Lease.Fault)

	require.NoError(t, l.Nodes.Register(ctx, "n1", "127.0.0.1:1"))
	require.NoError(t, l.Nodes.Heartbeat(ctx, "n1"))
}

func TestTemplateNamesAndRecordVersions(t *testing.T) {
	l, kv := open(t)
	ctx := t.Context()
	names := []string{"a", "ab", "a/", "a//b", "a/../b", "b", "a:1"}
	for _, name := range names {
		require.NoError(t, l.Templates.SetDigest(ctx, "t", name, "old"))
		require.NoError(t, l.Templates.SetDigest(ctx, "t", name, name))
	}
	for _, name := range names {
		digest, err := l.Templates.Digest(ctx, "t", name)
		require.NoError(t, err)
		require.Equal(t, name, digest)
	}
	_, err := l.Templates.Digest(ctx, "other", "a")
	require.ErrorIs(t, err, ledger.ErrNotFound)

	_, err = kv.Put(&consul.KVPair{Key: "paddock/templates/t/a=", Value: []byte(`{"version":2,"digest":[]}`)}, nil)
	require.NoError(t, err)
	_, err = l.Templates.Digest(ctx, "t", "a")
	require.ErrorIs(t, err, ledger.ErrNewer)
	require.ErrorIs(t, l.Templates.SetDigest(ctx, "t", "a", "x"), ledger.ErrNewer)
}
