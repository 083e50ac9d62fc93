package api_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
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
			api.Lease{}.Ending(api.ReasonReleased, ""),
			api.ExecResult{TimedOut: true},
			api.ProcessExit{ExitCode: 137},
		},
		api.VerdictGuest: {died, died.Ending(api.ReasonDrained, "")},
		api.VerdictPlatform: {
			diedDisturbed,
			diedDisturbed.Ending(api.ReasonReleased, ""),
			api.Lease{State: api.StateRunning, Disturbed: cut},
			api.Lease{}.Ending(api.ReasonNodeLost, ""),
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
