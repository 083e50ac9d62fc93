package ledger_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
)

func TestSweepsAndLossesReadOnlyWhatMayConcernThem(t *testing.T) {
	l, kv, seen := openTapped(t)
	ctx := t.Context()
	hosts := map[string]string{}
	sweeper := l.Sweeper(func(id string) string { return hosts[id] })
	require.NoError(t, l.Nodes.Register(ctx, "n1", "127.0.0.1:1"))
	require.NoError(t, l.Nodes.Register(ctx, "n2", "127.0.0.1:2"))
	commit := func(id, nodeID, key string) ledger.Grant {
		grant := newGrant(id, 1)
		grant.Leases[0].NodeID, grant.Key = nodeID, key
		require.NoError(t, l.Grants.Commit(ctx, grant))
		return grant
	}
	end := func(grant ledger.Grant) { require.NoError(t, l.Leases.End(ctx, 1, grant.Leases[0].Lease)) }
	granted := func(key string) string {
		grant, _ := l.Grants.ByKey(ctx, ledger.Key{Tenant: "t", Text: key})
		return grant.ID
	}
	keysLeft := func() int {
		keys, _, err := kv.Keys("paddock/keys/", "", nil)
		require.NoError(t, err)
		return len(keys)
	}

	end(commit("due", "n1", "due"))
	end(commit("keyless", "n1", ""))
	freed := commit("freed", "n1", "reused")
	require.NoError(t, l.Grants.FreeKey(ctx, freed))
	end(freed)
	commit("running", "n1", "reused")
	commit("unreported", "n2", "unreported")
	commit("reported", "n2", "reported")
	hosts["running"], hosts["reported"] = "n1", "n2"
	cutoff := time.Now()
	var young string
	require.Eventually(t, func() bool { young = api.NewID(); return api.IDTime(young).After(cutoff) }, time.Minute, time.Millisecond)
	end(commit(young, "n1", "young"))

	seen.take("", "")
	require.NoError(t, sweeper.Sweep(ctx, cutoff))
	read := slices.Concat(seen.take(consul.KVGetTree, "")...)
	keys := len(read)
	read = slices.DeleteFunc(read, func(key string) bool { return strings.HasPrefix(key, "keys/") })
	require.Equal(t, 2, keys-len(read), "of the idempotency keys, only those of due leases are read")
	require.ElementsMatch(t, []string{"live/unreported=", "nodes/n2=", "ended/due=", "ended/freed=", "ended/keyless="}, read)
	require.Equal(t, 4, keysLeft())
	require.Equal(t, []string{"running", young}, []string{granted("reused"), granted("young")})

	seen.take("", "")
	require.NoError(t, sweeper.LoseNode(ctx, "n2"))
	require.NotContains(t, slices.Concat(seen.take(consul.KVGetTree, "live/")...), "running=")
	require.Equal(t, 1, count(t, l, ledger.Range{Live: true}))

	require.NoError(t, sweeper.Sweep(ctx, time.Now()))
	require.Equal(t, 0, count(t, l, ledger.Range{Ended: true}))
	require.Equal(t, 1, keysLeft())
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

func TestASweepEndsOnlyPausesPastTheirLimit(t *testing.T) {
	l, _ := open(t)
	limits := map[string]time.Time{"none": {}, "ahead": time.Now().Add(time.Hour), "past": time.Now().Add(-time.Second)}
	for id, until := range limits {
		commitLease(t, l, id, api.LeaseRequest{})
		pause(t, l, id, until)
	}
	require.NoError(t, l.Sweeper(nil).LoseNode(t.Context(), "n1"))
	require.NoError(t, l.Sweeper(nil).Sweep(t.Context(), time.Time{}))
	for id := range limits {
		require.Equal(t, id != "past", readLease(t, l, id).Phase().Unplaced(), id)
	}
	require.Equal(t, api.ReasonExpired, readLease(t, l, "past").Lease.Reason)
}
