package replay_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"path"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/replay"
)

// replies is a cluster in memory, which answers a call by the last part of its path.
type replies map[string]func() any

func (r replies) RoundTrip(request *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	var body any = api.Lease{ID: "again", State: api.StateRunning}
	if reply := r[path.Base(request.URL.Path)]; reply != nil {
		body = reply()
	}
	err := json.NewEncoder(w).Encode(body)
	return w.Result(), err
}

func (r replies) replay(t *testing.T, recorded recorder) (replay.Report, error) {
	client, err := api.NewClient(api.Config{Addr: "127.0.0.1:1", HTTPClient: &http.Client{Transport: r}})
	require.NoError(t, err)
	return replay.Run(t.Context(), replay.Config{Client: client, Lease: "lease", Records: recorded.records})
}

func TestADeathAfterOurFaultIsNotReplayedAsTheGuests(t *testing.T) {
	var r recorder
	r.place()
	r.add(api.Record{Kind: api.KindState, State: &api.StateChange{
		State: api.StateFailed, Reason: api.ReasonGuestDied, Fault: api.FaultGuest, Disturbed: []string{api.DisturbedNodeOutOfDisk},
	}})
	plan, err := replay.NewPlan(r.records, "")
	require.NoError(t, err)
	require.Equal(t, replay.OpStop, plan.Actions[0].Op)
	require.Contains(t, plan.Actions[0].Cause, "fault of the platform")
}

func TestADifferenceCountsOnlyInASoundLease(t *testing.T) {
	var r recorder
	r.place()
	r.command("a")
	r.result("a")
	marked := func() any {
		return api.Lease{ID: "again", State: api.StateRunning, Disturbed: []string{api.DisturbedConnectionCut}}
	}
	cluster := replies{"exec": func() any { return api.ExecResult{ExitCode: new(1)} }}
	report, err := cluster.replay(t, r)
	require.NoError(t, err)
	require.NotNil(t, report.Difference)

	cluster["again"] = marked
	_, err = cluster.replay(t, r)
	require.ErrorContains(t, err, "try again")

	cluster["leases"] = marked
	report, err = cluster.replay(t, r)
	require.NoError(t, err)
	require.Nil(t, report.Difference)
	require.ErrorContains(t, report.Obstacle, api.DisturbedConnectionCut)
}

func TestOnlyTheNodeTimesAProcessOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r recorder
		r.place()
		r.add(api.Record{Kind: api.KindProcess, ID: "p", Process: &api.ProcessRequest{TimeoutSeconds: new(2.0)}})
		r.add(api.Record{Kind: api.KindOutput, ID: "p", Call: &api.Call{}, Result: &api.ExecResult{ExitCode: new(0)}})
		report, err := replies{"output": func() any {
			time.Sleep(5 * time.Minute) // for which the node withheld the CPU
			return api.OutputEvent{Exit: &api.ProcessExit{}}
		}}.replay(t, r)
		require.NoError(t, err)
		require.Equal(t, replay.Report{Lease: "lease", Replay: "again", Calls: 1, Open: true}, report)
	})
}
