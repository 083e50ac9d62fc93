package ledger_test

import (
	"cmp"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

func readLease(t *testing.T, l *ledger.Ledger, id string) ledger.Lease {
	record, err := l.Leases.Get(t.Context(), id)
	require.NoError(t, err)
	return record
}

func commitLease(t *testing.T, l *ledger.Ledger, id string, request api.LeaseRequest) {
	grant := newGrant(id, 1)
	grant.Leases[0].Request = request
	require.NoError(t, l.Grants.Commit(t.Context(), grant))
}

func newSaved(t *testing.T, l *ledger.Ledger, step int) nodeapi.Saved {
	saved := nodeapi.Saved{Snapshot: api.NewID(), Step: step, TTL: time.Minute}
	require.NoError(t, l.Snapshots.Add(t.Context(), "t", hiddenSnapshot(saved.Snapshot), 0))
	return saved
}

// pause returns the paused record. A zero until is no limit.
func pause(t *testing.T, l *ledger.Ledger, id string, until time.Time) ledger.Lease {
	view := api.Lease{ID: id, State: api.StatePaused, ExpiresAt: until}
	require.NoError(t, l.Leases.Pause(t.Context(), readLease(t, l, id).Epoch, view, newSaved(t, l, 0)))
	return readLease(t, l, id)
}

func resumption(paused ledger.Lease, nodeID string) ledger.Grant {
	next := paused
	next.Epoch, next.NodeID, next.Resumed = paused.Epoch+1, nodeID, api.NewID()
	next.Lease.State, next.Lease.RolledBack = api.StateRunning, nil
	return ledger.Grant{ID: next.Resumed, Group: true, Tenant: paused.Tenant, Leases: []ledger.Lease{next}}
}

func TestEachEpochHasOnePlacement(t *testing.T) {
	l, _ := open(t)
	ctx := t.Context()
	commitLease(t, l, "a", api.LeaseRequest{})
	var late []ledger.Grant
	for epoch := uint64(1); epoch <= 10; epoch++ {
		paused := pause(t, l, "a", time.Time{})
		require.True(t, paused.Phase().Unplaced())
		for _, grant := range late {
			require.ErrorIs(t, l.Grants.Commit(ctx, grant), ledger.ErrRefused)
		}
		late = append(late, resumption(paused, "late"))

		var grants []ledger.Grant
		var calls []func() error
		for i := range 4 {
			grant := resumption(paused, fmt.Sprint("n", i))
			grants, calls = append(grants, grant), append(calls, func() error { return l.Grants.Commit(ctx, grant) })
		}
		// The first node gives up on its hold meanwhile.
		var firstCommitted bool
		errs := race(append(calls, func() (err error) {
			firstCommitted, err = l.Grants.Settle(ctx, grants[0].ID, true)
			return err
		})...)
		require.NoError(t, errs[len(calls)])
		won := winner(t, errs[:len(calls)], ledger.ErrRefused)
		require.Equal(t, won == 0, firstCommitted)
		for i, grant := range grants {
			committed, err := l.Grants.Settle(ctx, grant.ID, true)
			require.NoError(t, err)
			require.Equal(t, i == won, committed)
		}
		placed := readLease(t, l, "a")
		require.Equal(t, []any{epoch + 1, fmt.Sprint("n", won), grants[won].ID}, []any{placed.Epoch, placed.NodeID, placed.Placement()})
	}
}

func TestNothingMeantForAnEarlierStateChangesALease(t *testing.T) {
	l, _ := open(t)
	ctx := t.Context()
	for _, checkpoints := range []bool{false, true} {
		id := fmt.Sprint(checkpoints)
		commitLease(t, l, id, api.LeaseRequest{Checkpoint: checkpoints})
		first := readLease(t, l, id)
		fromFirstNode := func() {
			require.ErrorIs(t, l.Leases.Pause(ctx, 1, first.Lease, newSaved(t, l, 9)), ledger.ErrMoved)
			require.ErrorIs(t, l.Leases.Checkpoint(ctx, id, 1, newSaved(t, l, 9)), ledger.ErrMoved)
			require.NoError(t, l.Leases.End(ctx, 1, first.Lease))
			require.NoError(t, l.Leases.Lose(ctx, first, "late"))
		}
		paused := pause(t, l, id, time.Time{})
		fromFirstNode()
		require.Equal(t, paused, readLease(t, l, id))

		require.NoError(t, l.Grants.Commit(ctx, resumption(paused, "n1")))
		require.NotNil(t, readLease(t, l, id).Saved, "its node may yet fail to confirm")
		require.NoError(t, l.Leases.Arrived(ctx, id, 2))
		resumed := readLease(t, l, id)
		require.Equal(t, checkpoints, resumed.Saved != nil, "only a lease that fails over still needs its snapshot")
		fromFirstNode()
		require.NoError(t, l.Leases.EndPaused(ctx, paused, api.ReasonExpired))
		require.Equal(t, resumed, readLease(t, l, id))

		again := pause(t, l, id, time.Time{})
		require.NoError(t, l.Leases.EndPaused(ctx, paused, api.ReasonExpired))
		require.Equal(t, again, readLease(t, l, id))
	}
}

func TestAPausedLeaseIsResumedOrEndedButNotBoth(t *testing.T) {
	l, _ := open(t)
	ctx := t.Context()
	for round := range 20 {
		id := fmt.Sprint("a", round)
		commitLease(t, l, id, api.LeaseRequest{})
		paused := pause(t, l, id, time.Time{})
		calls := []func() error{
			func() error { return l.Grants.Commit(ctx, resumption(paused, "n1")) },
			func() error { return l.Leases.EndPaused(ctx, paused, api.ReasonReleased) },
		}
		errs := race(calls[round%2], calls[1-round%2])
		require.NoError(t, errs[1-round%2])
		if record := readLease(t, l, id); record.Ended() {
			require.ErrorIs(t, errs[round%2], ledger.ErrRefused)
		} else {
			require.NoError(t, errs[round%2])
			require.EqualValues(t, 2, record.Epoch)
		}
	}
}

func TestALostNodeRollsBackTheLeasesThatCanBe(t *testing.T) {
	l, _ := open(t)
	ctx := t.Context()
	cases := map[string]struct {
		request api.LeaseRequest
		step    int // of its checkpoint, if it has one
		ends    bool
	}{
		"plain":   {ends: true},
		"writer":  {request: api.LeaseRequest{Checkpoint: true, Volumes: []api.VolumeMount{{Name: "v"}}}, ends: true},
		"reader":  {request: api.LeaseRequest{Checkpoint: true, Volumes: []api.VolumeMount{{Name: "v", ReadOnly: true}}}, step: 2},
		"fresh":   {request: api.LeaseRequest{Checkpoint: true}},
		"saved":   {request: api.LeaseRequest{Checkpoint: true}, step: 7},
		"patient": {request: api.LeaseRequest{Checkpoint: true, OnExpiry: api.OnExpiryPause}, step: 3},
	}
	for id, c := range cases {
		if commitLease(t, l, id, c.request); c.step > 0 {
			require.NoError(t, l.Leases.Checkpoint(ctx, id, 1, newSaved(t, l, c.step-1)))
			require.NoError(t, l.Leases.Checkpoint(ctx, id, 1, newSaved(t, l, c.step)))
		}
	}
	require.NoError(t, l.Sweeper(nil).LoseNode(ctx, "n1"))
	for id, c := range cases {
		record := readLease(t, l, id)
		require.Equal(t, []any{c.ends, api.FaultPlatform}, []any{record.Ended(), record.Lease.Fault}, id)
		if !c.ends {
			require.Equal(t, api.CodeRolledBack, api.CodeOf(record.Lease.Err()), id)
			require.Equal(t, []int{c.step, c.step}, []int{record.Lease.Step, record.Lease.RolledBack.Step}, id)
			require.Equal(t, id == "patient", record.Lease.ExpiresAt.IsZero(), id)
		}
	}

	// A rollback that runs out unheard is still the platform's fault.
	require.NoError(t, l.Leases.EndPaused(ctx, readLease(t, l, "saved"), api.ReasonExpired))
	require.Equal(t, api.ReasonNodeLost, readLease(t, l, "saved").Lease.Reason)
	require.NoError(t, l.Leases.EndPaused(ctx, readLease(t, l, "fresh"), api.ReasonReleased))
	require.Empty(t, readLease(t, l, "fresh").Lease.Fault)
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

func TestAnEndIsCountedOnceHoweverManyTry(t *testing.T) {
	plain, _ := open(t)
	ends, ctx := make(chan api.Reason, 100), t.Context()
	l := plain.Counting(func(reason api.Reason) { ends <- reason })
	for _, id := range []string{"released", "lost", "expired"} {
		commitLease(t, l, id, api.LeaseRequest{})
	}
	commitLease(t, l, "rolledback", api.LeaseRequest{Checkpoint: true})
	released, lost, rolledBack := readLease(t, l, "released"), readLease(t, l, "lost"), readLease(t, l, "rolledback")
	paused := pause(t, l, "expired", time.Now().Add(-time.Second))
	for _, end := range []func() error{
		func() error { return l.Leases.End(ctx, released.Epoch, asEnded(released.Lease, api.ReasonReleased)) },
		func() error { return l.Leases.Lose(ctx, lost, "") },
		func() error { return l.Leases.Lose(ctx, rolledBack, "") },
		func() error { return l.Leases.EndPaused(ctx, paused, api.ReasonExpired) },
	} {
		require.Equal(t, make([]error, 3), race(end, end, end))
	}
	close(ends)
	var reasons []api.Reason
	for reason := range ends {
		reasons = append(reasons, reason)
	}
	require.Equal(t, []api.Reason{api.ReasonReleased, api.ReasonNodeLost, api.ReasonExpired}, reasons)
}

// Every call is made in every phase. It must lead where the table says, or leave the phase as it is.
func TestEveryChangeOfARecordFollowsTheTable(t *testing.T) {
	l, _ := open(t)
	ctx, saved := t.Context(), newSaved(t, l, 0)
	leave := func(view api.Lease) func(ledger.Lease) error {
		return func(r ledger.Lease) error {
			view.ID = r.Lease.ID
			return l.Leases.Pause(ctx, r.Epoch, view, saved)
		}
	}
	running := []lifecycle.Phase{lifecycle.Running}
	unplaced := []lifecycle.Phase{lifecycle.Paused, lifecycle.Moving, lifecycle.MovingFailed, lifecycle.RolledBack}
	calls := []struct {
		name string
		from []lifecycle.Phase
		to   lifecycle.Phase
		call func(ledger.Lease) error
	}{
		// The first six lead to each phase from Running.
		{"pause", running, lifecycle.Paused, leave(api.Lease{State: api.StatePaused})},
		{"move", running, lifecycle.Moving, leave(api.Lease{State: api.StatePaused, Reason: api.ReasonDrained})},
		{"move failed", running, lifecycle.MovingFailed, leave(api.Lease{State: api.StateFailed, Reason: api.ReasonOOM})},
		{"lose", running, lifecycle.RolledBack, func(r ledger.Lease) error { return l.Leases.Lose(ctx, r, "") }},
		{"end", running, lifecycle.Ended, func(r ledger.Lease) error { return l.Leases.End(ctx, r.Epoch, r.Lease) }},
		{"renew", nil, "", func(r ledger.Lease) error { return l.Leases.RenewMoving(ctx, r.Lease.ID, api.RenewRequest{}) }},
		{"prolong", nil, "", func(r ledger.Lease) error { return l.Leases.Prolong(ctx, r.Lease.ID, time.Minute) }},
		{"resume", unplaced, lifecycle.Running, func(r ledger.Lease) error { return l.Grants.Commit(ctx, resumption(r, "n1")) }},
		{"release", unplaced, lifecycle.Ended, func(r ledger.Lease) error { return l.Leases.EndPaused(ctx, r, api.ReasonReleased) }},
		{"give up", unplaced, lifecycle.Ended, func(r ledger.Lease) error { return l.Leases.EndMoving(ctx, r, "") }},
		{"pause moving", []lifecycle.Phase{lifecycle.Moving}, lifecycle.Paused, func(r ledger.Lease) error {
			return l.Leases.PauseMoving(ctx, r.Lease.ID, api.PauseRequest{})
		}},
	}
	for _, first := range calls[:6] {
		for _, second := range calls {
			id := api.NewID()
			commitLease(t, l, id, api.LeaseRequest{Checkpoint: true})
			_ = first.call(readLease(t, l, id))
			before := readLease(t, l, id)
			require.Equal(t, cmp.Or(first.to, lifecycle.Running), before.Phase())
			err := second.call(before)
			want := before.Phase()
			if slices.Contains(second.from, want) {
				require.NoError(t, err, "%s after %s", second.name, first.name)
				want = second.to
			}
			after := readLease(t, l, id)
			require.Equal(t, want, after.Phase(), "%s after %s", second.name, first.name)
			require.Equal(t, want.State(), after.Lease.State, "%s after %s", second.name, first.name)
		}
	}
}

// A node can confirm a resume between an allocator's read of the record and its finding that the node has lost the lease.
func TestALossDoesNotRollBackToASnapshotThatTheLeaseHasLetGo(t *testing.T) {
	l, _ := open(t)
	ctx := t.Context()
	commitLease(t, l, "a", api.LeaseRequest{})
	require.NoError(t, l.Grants.Commit(ctx, resumption(pause(t, l, "a", time.Time{}), "n1")))
	stale := readLease(t, l, "a")
	require.NoError(t, l.Leases.Arrived(ctx, "a", stale.Epoch))
	require.NoError(t, l.Leases.Lose(ctx, stale, ""))
	require.Equal(t, lifecycle.Ended, readLease(t, l, "a").Phase())
}

func asEnded(lease api.Lease, reason api.Reason) api.Lease {
	lease, err := lifecycle.Apply(lease, lifecycle.End, reason, "")
	if err != nil {
		panic(err)
	}
	return lease
}
