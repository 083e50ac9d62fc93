package rollout_test

import (
	"bytes"
	"context"
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout"
)

const (
	fitTask    = `{"id":"fit","steps":["write /a 1"],"verify":"expect /a 1"}`
	unsolvable = `{"id":"unsolvable","steps":["write /a 2"],"verify":"expect /a 1"}`
)

func (c *cluster) check(ctx context.Context, t *testing.T, out string, lines ...string) (*rollout.CheckSummary, error) {
	config := c.config(t, out, lines...)
	summary, err := rollout.Check(ctx, rollout.CheckConfig{Client: config.Client, Tasks: config.Tasks, Out: out, Retries: 1, Repeat: 2})
	require.Zero(t, c.held())
	return summary, err
}

func TestCheckNamesWhatTheRewardsShow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(3)
		c.before = func(r *http.Request, s *sandbox) error {
			if strings.HasSuffix(r.URL.Path, "/grade") && s.lease.Labels["task"] == "flaky" && s.lease.Labels["sample"] == "1" {
				delete(s.files, "/a")
			}
			return nil
		}
		summary, err := c.check(t.Context(), t, outPath(t), fitTask, unsolvable,
			`{"id":"flaky","steps":["write /a 1"],"verify":"expect /a 1"}`,
			`{"id":"free","steps":["true"],"verify":"true"}`,
			`{"id":"no oracle","verify":"false"}`,
			`{"id":"scaled","steps":["write `+reward+` 1"],"verify":"false","reward_range":[0,10]}`,
			`{"id":"misspelt","verify":"misspelt"}`,
			`no task`)
		require.NoError(t, err)
		flaws := map[string]rollout.Flaw{}
		for _, result := range summary.Results {
			require.Equal(t, len(result.Reasons) == 0, *result.Fit)
			for _, reason := range result.Reasons {
				flaws[result.Name()] += reason.Flaw
			}
		}
		require.Equal(t, map[string]rollout.Flaw{
			"unsolvable": rollout.FlawOracleFails, "flaky": rollout.FlawUnstable, "free": rollout.FlawNothingEarns,
			"scaled": rollout.FlawOracleFails, "misspelt": rollout.FlawInvalidTask, "(line 8)": rollout.FlawInvalidTask,
		}, flaws)
		require.Equal(t, []int{2, 6, 0, 1}, []int{summary.Fit, summary.Unfit, summary.Unchecked, summary.NoOracle})
	})
}

func TestCheckFindsNothingInAFaultAndGoesOnAfterIt(t *testing.T) {
	for _, fault := range []string{"disturbance", "interruption"} {
		for at, reached := 1, true; reached; at++ {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				c, out, calls := newCluster(2), outPath(t), 0
				c.before = func(_ *http.Request, s *sandbox) error {
					calls++
					if calls >= at && fault == "interruption" {
						cancel()
					} else if calls >= at && s != nil {
						s.lease.Disturbed = []string{api.DisturbedNodeOutOfDisk}
						clear(s.files)
					}
					return nil
				}
				first, _ := c.check(ctx, t, out, fitTask)
				reached = calls >= at
				require.True(t, first == nil || first.Unfit == 0, "%s at call %d", fault, at)

				c.before = nil
				second, err := c.check(t.Context(), t, out, fitTask)
				require.NoError(t, err)
				require.Equal(t, 1, second.Fit, "%s at call %d", fault, at)
				text, err := os.ReadFile(out)
				require.NoError(t, err)
				require.Equal(t, 1, bytes.Count(text, []byte("\n")))
			})
		}
	}
}

func TestCheckRedoesOnlyChangedAndTornTasks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, out := newCluster(2), outPath(t)
		resumed := func(lines ...string) int {
			summary, err := c.check(t.Context(), t, out, lines...)
			require.NoError(t, err)
			require.Zero(t, summary.Unchecked)
			return summary.Resumed
		}
		mended := strings.Replace(unsolvable, "/a 2", "/a 1", 1)
		require.Equal(t, 0, resumed(fitTask, unsolvable))
		leases := len(c.leases)
		require.Equal(t, 2, resumed(fitTask, unsolvable))
		require.Len(t, c.leases, leases)
		require.Equal(t, 0, resumed(mended))
		require.Equal(t, 2, resumed(fitTask, mended))

		text, err := os.ReadFile(out)
		require.NoError(t, err)
		require.Equal(t, 2, bytes.Count(text, []byte("\n")))
		require.NoError(t, os.WriteFile(out, text[:len(text)-20], 0o600))
		require.Equal(t, 1, resumed(fitTask, mended))

		_, err = rollout.Run(t.Context(), c.config(t, out, fitTask))
		require.ErrorContains(t, err, "left alone")
		ofRollout := c.config(t, outPath(t), fitTask)
		_, err = rollout.Run(t.Context(), ofRollout)
		require.NoError(t, err)
		_, err = c.check(t.Context(), t, ofRollout.Out, fitTask)
		require.ErrorContains(t, err, "left alone")
	})
}
