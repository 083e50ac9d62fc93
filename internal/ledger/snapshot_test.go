package ledger_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// A sweep at soon is past the hold of a touch, but not past a keep of keptLong.
const (
	soon     = time.Hour
	keptLong = 10 * time.Hour
)

func hiddenSnapshot(id string) nodeapi.Snapshot {
	return nodeapi.Snapshot{Snapshot: api.Snapshot{ID: id}, Hidden: true}
}

func snapshotIDs(t *testing.T, l *ledger.Ledger, after string) (ids []string) {
	for record, err := range l.Snapshots.List(t.Context(), after) {
		require.NoError(t, err)
		ids = append(ids, record.Snapshot.ID)
	}
	return ids
}

func TestOneOfManySnapshotsGetsAName(t *testing.T) {
	l, _ := open(t)
	ctx := t.Context()
	for round := range 10 {
		id := func(i int) string { return fmt.Sprint("r", round, "s", i) }
		var adds []func() error
		for i := range 5 {
			adds = append(adds, func() error {
				return l.Snapshots.Add(ctx, "t", nodeapi.Snapshot{Snapshot: api.Snapshot{ID: id(i), Name: "best"}}, 0)
			})
		}
		// The sweep goes for the name's last holder.
		errs := race(append(adds, func() error { return l.Snapshots.Sweep(ctx, time.Now().Add(soon)) })...)
		require.NoError(t, errs[len(adds)])
		won := id(winner(t, errs[:len(adds)], ledger.ErrNameTaken))
		found, err := l.Snapshots.Find(ctx, "t", "best")
		require.NoError(t, err)
		require.Equal(t, won, found.ID)
		require.NoError(t, l.Snapshots.Delete(ctx, won))
	}
}

func TestASweepNeverTakesTheSnapshotOfALeaseThatItRacesWith(t *testing.T) {
	l, _ := open(t)
	ctx := t.Context()
	for round := range 30 {
		id := fmt.Sprint("s", round)
		require.NoError(t, l.Snapshots.Add(ctx, "t", hiddenSnapshot(id), 0))
		record, err := l.Snapshots.Get(ctx, id)
		require.NoError(t, err)
		grant := newGrant(id, 1+round%2)
		for i := range grant.Leases {
			grant.Leases[i].Start = id
		}
		errs := race(
			func() error { return l.Snapshots.Sweep(ctx, record.KeepUntil.Add(time.Nanosecond)) },
			func() error {
				for range round % 4 { // a head start for the sweep
					_, _ = l.Snapshots.Get(ctx, id)
				}
				return l.Grants.Commit(ctx, grant)
			},
		)
		require.NoError(t, errs[0])
		if _, err = l.Snapshots.Get(ctx, id); errs[1] == nil {
			require.NoError(t, err)
		} else {
			require.Equal(t, api.CodeNotFound, api.CodeOf(errs[1]))
			require.ErrorIs(t, err, ledger.ErrNotFound)
		}
	}
}

func TestLeasesFromOneSnapshotDoNotEachWriteItsRecord(t *testing.T) {
	l, kv := open(t)
	ctx := t.Context()
	require.NoError(t, l.Snapshots.Add(ctx, "t", hiddenSnapshot("s"), 0))
	const leases = 20
	versions := map[uint64]bool{}
	for i := range leases {
		grant := newGrant(fmt.Sprint("g", i), 1)
		grant.Leases[0].Start = "s"
		require.NoError(t, l.Grants.Commit(ctx, grant))
		pair, _, err := kv.Get("paddock/snapshots/s=", nil)
		require.NoError(t, err)
		versions[pair.ModifyIndex] = true
	}
	require.Less(t, len(versions), leases/2)
}

func TestAForksSnapshotOutlastsARefusedCommit(t *testing.T) {
	l, _ := open(t)
	ctx := t.Context()
	require.NoError(t, l.Snapshots.Add(ctx, "t", hiddenSnapshot("s"), keptLong))
	grant := newGrant("g", 2)
	grant.Leases[0].Start = "s"
	_, err := l.Grants.Settle(ctx, grant.ID, grant.Group)
	require.NoError(t, err)
	require.ErrorIs(t, l.Grants.Commit(ctx, grant), ledger.ErrRefused)

	require.NoError(t, l.Snapshots.Sweep(ctx, time.Now().Add(soon)))
	require.Equal(t, []string{"s"}, snapshotIDs(t, l, ""))
}

func TestMoreSnapshotsThanOneTransactionHolds(t *testing.T) {
	l, kv := open(t)
	ctx := t.Context()
	var ids []string
	for i := range 70 {
		ids = append(ids, fmt.Sprintf("s%02d", i))
		s := api.Snapshot{ID: ids[i], Name: "n" + ids[i], ExpiresAt: new(time.Now())}
		require.NoError(t, l.Snapshots.Add(ctx, "t", nodeapi.Snapshot{Snapshot: s}, 0))
	}
	require.ErrorContains(t, l.Snapshots.Add(ctx, "t", hiddenSnapshot("s00"), 0), "already recorded")
	require.Equal(t, ids[3:], snapshotIDs(t, l, ids[2]))

	require.NoError(t, l.Snapshots.MarkDurable(ctx, "s69", "sha256:x", 7))
	found, err := l.Snapshots.GetMany(ctx, append([]string{"s", "absent"}, ids...))
	require.NoError(t, err)
	require.Equal(t, ids, slices.Sorted(maps.Keys(found)))
	last := found["s69"].Snapshot
	require.Equal(t, []any{true, "sha256:x", int64(7)}, []any{last.Durable, last.Digest, last.Bytes})

	require.NoError(t, l.Snapshots.Sweep(ctx, time.Now().Add(soon)))
	require.ErrorIs(t, l.Snapshots.MarkDurable(ctx, "s00", "sha256:x", 7), ledger.ErrNotFound)
	requireNoKeys(t, kv, "paddock/snapshot")
}
