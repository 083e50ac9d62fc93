package api_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/lifecycle"
)

func TestVerdicts(t *testing.T) {
	cut := []string{api.DisturbedConnectionCut}
	died := api.Lease{State: api.StateFailed, Reason: api.ReasonGuestDied, Fault: api.FaultGuest}
	diedDisturbed := died
	diedDisturbed.Disturbed = cut
	for want, outcomes := range map[api.Verdict][]interface{ Verdict() api.Verdict }{
		api.VerdictSound: {
			api.Lease{State: api.StateRunning},
			api.Lease{State: api.StatePaused, Reason: api.ReasonDrained},
			asEnded(api.Lease{}, api.ReasonReleased),
			api.ExecResult{TimedOut: true},
			api.ProcessExit{ExitCode: 137},
		},
		api.VerdictGuest: {died, asEnded(died, api.ReasonDrained)},
		api.VerdictPlatform: {
			diedDisturbed,
			asEnded(diedDisturbed, api.ReasonReleased),
			api.Lease{State: api.StateRunning, Disturbed: cut},
			asEnded(api.Lease{}, api.ReasonNodeLost),
			api.ExecResult{Disturbed: cut},
			api.ProcessExit{Disturbed: cut},
		},
	} {
		for _, outcome := range outcomes {
			require.Equal(t, want, outcome.Verdict(), "%+v", outcome)
			text, err := json.Marshal(outcome)
			require.NoError(t, err)
			require.Contains(t, string(text), `"verdict":"`+want+`"`)
		}
	}
	var refusal *api.Error
	require.ErrorAs(t, diedDisturbed.Err(), &refusal)
	require.Equal(t, api.FaultPlatform, refusal.Fault)
}

func asEnded(lease api.Lease, reason api.Reason) api.Lease {
	lease, err := lifecycle.Apply(lease, lifecycle.End, reason, "")
	if err != nil {
		panic(err)
	}
	return lease
}
