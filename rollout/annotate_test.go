package rollout_test

import (
	"encoding/json"
	"net/http"
	"path"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout"
)

func TestAnnotationsNeverCostAResult(t *testing.T) {
	for _, fault := range []error{errHang, api.Errorf(api.CodeUnavailable, "down"), api.Errorf(api.CodeUnauthorized, "revoked")} {
		synctest.Test(t, func(t *testing.T) {
			c, posted := newCluster(2), map[string]api.Annotation{}
			c.before = func(r *http.Request, s *sandbox) error {
				if path.Base(r.URL.Path) != "annotations" {
					return nil
				}
				var annotation api.Annotation
				_ = json.NewDecoder(r.Body).Decode(&annotation)
				posted[s.lease.ID] = annotation
				return fault
			}
			config, began := c.config(t, outPath(t), taskLines(6)...), time.Now()
			config.Annotate = true
			summary, err := rollout.Run(t.Context(), config)
			require.NoError(t, err)
			require.Less(t, time.Since(began), 6*time.Second) // of synctest's clock
			require.Equal(t, 6, summary.Statuses[rollout.StatusOK])
			for _, result := range readResults(t, config.Out) {
				require.Equal(t, api.Annotation{Reward: result.Reward, Labels: map[string]string{"status": "ok"}}, posted[result.LeaseID])
			}
		})
	}
}

func TestOurFaultIsNoInstability(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(2)
		c.before = func(r *http.Request, s *sandbox) error {
			if path.Base(r.URL.Path) == "grade" && s.lease.Labels["sample"] == "1" {
				s.lose(api.StateFailed, map[string]api.Reason{"lost": api.ReasonRuntimeCrashed, "flaky": api.ReasonOOM}[s.lease.Labels["task"]])
			}
			return nil
		}
		config := c.config(t, outPath(t), `{"id":"lost","verify":"true"}`, `{"id":"flaky","verify":"true"}`)
		config.CompareSamples = true
		run := func(samples int) *rollout.Stability {
			config.Samples = samples
			summary, err := rollout.Run(t.Context(), config)
			require.NoError(t, err)
			return summary.Stability
		}
		first := run(2)
		require.Equal(t, []int{0, 1, 1}, []int{first.Stable, first.Unknown, len(first.Unstable)})
		more := run(3)
		require.Equal(t, []int{1, 0, 1}, []int{more.Stable, more.Unknown, len(more.Unstable)})
		require.Equal(t, "flaky", more.Unstable[0].ID.String())
		require.Equal(t, []*float64{one, new(0.0), one}, more.Unstable[0].Rewards)
		require.Equal(t, first.Unstable[0].Leases, more.Unstable[0].Leases[:2], "results that are there count")
	})
}
