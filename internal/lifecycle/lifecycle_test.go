package lifecycle

import (
	"encoding/json"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/api"
)

var (
	events   = slices.Sorted(maps.Keys(transitions))
	phases   = []Phase{Running, Failed, Paused, Moving, MovingFailed, RolledBack, Ended}
	failures = []api.Reason{api.ReasonOOM, api.ReasonGuestDied, api.ReasonRuntimeCrashed}
	endings  = []api.Reason{api.ReasonReleased, api.ReasonExpired, api.ReasonNodeLost, api.ReasonDrained}
)

// walk applies random events to a new lease, and calls check after each.
func walk(t *rapid.T, check func(before api.Lease, event Event, after api.Lease, err error)) {
	view := api.Lease{ID: "l", Node: "n", State: api.StateRunning}
	if rapid.Bool().Draw(t, "disturbed") {
		view.Disturbed = []string{api.DisturbedConnectionCut}
	}
	for _, event := range rapid.SliceOfN(rapid.SampledFrom(events), 1, 20).Draw(t, "events") {
		reasons := endings
		if event == Fail {
			reasons = failures
		}
		after, err := Apply(view, event, rapid.SampledFrom(reasons).Draw(t, "reason"), "detail")
		if err == nil && event == Resume {
			after.Node = "n"
		}
		check(view, event, after, err)
		view = after
	}
}

func TestApplyFollowsTheTableAndThePhaseSurvivesStorage(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		walk(t, func(before api.Lease, event Event, after api.Lease, err error) {
			if !Of(before).Allows(event) {
				require.ErrorIs(t, err, ErrTransition)
				require.Equal(t, before, after)
				return
			}
			require.NoError(t, err)
			data, err := json.Marshal(after)
			require.NoError(t, err)
			var stored api.Lease
			require.NoError(t, json.Unmarshal(data, &stored))
			want := transitions[event].to
			require.Equal(t, want, Of(stored))
			require.Equal(t, want, OfRecord(stored, want.Placed(), want == Ended))
			require.Equal(t, want.State(), stored.State)
			require.Equal(t, want == Moving, stored.Moving(), "clients tell a move as the servers do")
			require.Equal(t, want == Running, stored.Err() == nil)
		})
	})
}

func TestNoTransitionMisplacesTheBlame(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		walk(t, func(before api.Lease, event Event, after api.Lease, err error) {
			switch from := Of(before); {
			case err != nil:
			case event == Fail && len(before.Disturbed) > 0:
				require.Equal(t, api.FaultPlatform, after.Fault)
			case event == Fail:
				require.Equal(t, after.Reason.Fault(), after.Fault)
			case from.State() == api.StateFailed && (event == End || event == MoveFailed):
				require.Equal(t, before.Verdict(), after.Verdict())
			case event == RollBack, from == RolledBack && event == End && after.Reason != api.ReasonReleased:
				require.Equal(t, api.ReasonNodeLost, after.Reason)
				require.Equal(t, api.FaultPlatform, after.Fault)
			case event == Reset, event == Resume, event == Pause, event == Move:
				require.Empty(t, after.Fault)
			}
		})
	})
}

func TestEveryLivePhaseCanEndAndNoneFollowsTheEnd(t *testing.T) {
	for _, phase := range phases {
		require.Equal(t, phase != Ended, phase.Allows(End), phase)
		require.Equal(t, phase != Ended, phase.Placed() != phase.Unplaced(), phase)
	}
	for _, event := range events {
		require.False(t, Ended.Allows(event), event)
	}
}

func TestARecordWithNoStateIsReadFromItsOwnFields(t *testing.T) {
	require.Equal(t, Ended, OfRecord(api.Lease{}, false, true), "a tombstone")
	require.Equal(t, Running, OfRecord(api.Lease{}, true, false))
}
