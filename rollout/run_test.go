package rollout_test

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout"
)

// taskLines returns tasks of which the even ones score 1.
func taskLines(n int) (lines []string) {
	for i := range n {
		lines = append(lines, fmt.Sprintf(`{"id":%d,"steps":["true"],"verify":"%t"}`, i, i%2 == 0))
	}
	return lines
}

func requireEachOnce(t *testing.T, out string, tasks, samples int) {
	t.Helper()
	var want, got []string
	for i := range tasks * samples {
		want = append(want, fmt.Sprint(i/samples, " ", i%samples, " ", 1-i/samples%2))
	}
	for _, result := range readResults(t, out) {
		require.NotNil(t, result.Reward)
		got = append(got, fmt.Sprint(result.ID, " ", result.Sample, " ", *result.Reward))
	}
	require.ElementsMatch(t, want, got)
	files, err := os.ReadDir(filepath.Dir(out))
	require.NoError(t, err)
	require.Len(t, files, 1)
}

func TestRunFillsThePool(t *testing.T) {
	for parallel, held := range map[int]int{0: 4, 2: 2, 9: 4} {
		synctest.Test(t, func(t *testing.T) {
			c := newCluster(4)
			config := c.config(t, outPath(t), taskLines(6)...)
			config.Samples, config.Parallel = 3, parallel
			summary, err := rollout.Run(t.Context(), config)
			require.NoError(t, err)
			require.Equal(t, held, c.mostHeld)
			require.True(t, summary.Complete())
			require.Equal(t, 18, summary.Statuses[rollout.StatusOK])
			require.Equal(t, new(0.5), summary.MeanReward)
			require.Zero(t, summary.Retries)
			requireEachOnce(t, config.Out, 6, 3)
		})
	}
}

func TestWaitingForASlotIsNoAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, free := newCluster(0), time.Now().Add(time.Hour)
		c.before = func(*http.Request, *sandbox) error {
			if time.Now().After(free) {
				c.slots = 1
			}
			return nil
		}
		got := c.runOne(t, `"verify":"true"`)
		require.Equal(t, one, got.Reward)
		require.Equal(t, 1, got.Attempts)
	})
}

func TestInterruptAtAnyCallThenResume(t *testing.T) {
	for stopAt := 1; stopAt < 30; stopAt++ {
		synctest.Test(t, func(t *testing.T) {
			c, calls := newCluster(2), 0
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			c.before = func(*http.Request, *sandbox) error {
				if calls++; calls == stopAt {
					cancel()
					return errHang
				}
				return nil
			}
			config := c.config(t, outPath(t), taskLines(8)...)
			_, err := rollout.Run(ctx, config)
			require.ErrorIs(t, err, context.Canceled)
			require.Zero(t, c.held())

			before := len(c.leases)
			summary, err := rollout.Run(t.Context(), config)
			require.NoError(t, err)
			require.Len(t, c.leases, before+8-summary.Resumed)
			requireEachOnce(t, config.Out, 8, 1)
		})
	}
}

func TestResumeFromAnyCutOfTheFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := newCluster(2).config(t, outPath(t), taskLines(2)...)
		_, err := rollout.Run(t.Context(), config)
		require.NoError(t, err)
		whole, err := os.ReadFile(config.Out)
		require.NoError(t, err)
		for size := len(whole) - 1; size >= 0; size -= 1 + size/10 {
			require.NoError(t, os.WriteFile(config.Out, whole[:size], 0o644))
			summary, err := rollout.Run(t.Context(), config)
			require.NoError(t, err)
			require.Equal(t, strings.Count(string(whole[:size+1]), "\n"), summary.Resumed)
			requireEachOnce(t, config.Out, 2, 1)
		}
	})
}

func TestResumeRedoesWhatWasNotPlayedOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, out, lines := newCluster(2), outPath(t), taskLines(4)
		c.before = func(_ *http.Request, s *sandbox) error {
			if s != nil && s.lease.Labels["task"] == "1" {
				s.lose(api.StateEnded, api.ReasonNodeLost)
			}
			return nil
		}
		for range 2 {
			summary, err := rollout.Run(t.Context(), c.config(t, out, lines[0], lines[1], `{"id":2}`, `{"id":3,`, lines[0]))
			require.NoError(t, err)
			require.False(t, summary.Complete())
			require.Equal(t, 3, summary.Statuses[rollout.StatusInvalidTask])
			require.Equal(t, 1, summary.Statuses[rollout.StatusPlatformFault])
			require.Len(t, readResults(t, out), 5)
		}
		c.before = nil
		summary, err := rollout.Run(t.Context(), c.config(t, out, lines...))
		require.NoError(t, err)
		require.Equal(t, 1, summary.Resumed)
		requireEachOnce(t, out, 4, 1)
	})
}

func TestChangedTaskIsNotTakenForDone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, out := newCluster(1), outPath(t)
		for _, spelling := range []string{`{"id":"a","verify":"true"}`, `{ "verify": "true", "steps": [], "id": "a" }`} {
			_, err := rollout.Run(t.Context(), c.config(t, out, spelling))
			require.NoError(t, err)
		}
		_, err := rollout.Run(t.Context(), c.config(t, out, `{"id":"a","verify":"false"}`))
		require.ErrorContains(t, err, `task "a" has changed`)
		require.Len(t, c.leases, 1)
	})
}

func TestOtherFilesAreLeftAlone(t *testing.T) {
	for _, text := range []string{
		taskLines(1)[0], taskLines(1)[0] + "\n", "notes", `{"name": "cut`, "\x00\x01",
		`{"version":2,"id":0,"status":"ok"}` + "\n", `{"status":"ok"}` + "\n",
		`{"id":0,"sample":0,"status":"ok","reward":1}` + "\nnotes\n",
	} {
		out := outPath(t)
		require.NoError(t, os.WriteFile(out, []byte(text), 0o644))
		_, err := rollout.Run(t.Context(), newCluster(1).config(t, out, taskLines(1)...))
		require.ErrorContains(t, err, "choose another", text)
		after, err := os.ReadFile(out)
		require.NoError(t, err)
		require.Equal(t, text, string(after))
		require.NoFileExists(t, out+".lock")
	}
}

func TestTwoRunsCannotShareAFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := newCluster(0).config(t, outPath(t), taskLines(1)...)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go func() { _, _ = rollout.Run(ctx, config) }()
		time.Sleep(time.Minute) // of synctest's clock

		link := filepath.Join(t.TempDir(), "link")
		require.NoError(t, os.Symlink(config.Out, link))
		for _, out := range []string{config.Out, link} {
			_, err := rollout.Run(t.Context(), newCluster(1).config(t, out, taskLines(1)...))
			require.ErrorContains(t, err, "another rollout")
		}
		cancel()
		time.Sleep(time.Minute)
	})
}

func TestRefusedTokenStopsTheRunAndTheNextReleasesItsLeases(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, calls := newCluster(2), 0
		c.before = func(*http.Request, *sandbox) error {
			if calls++; calls > 4 {
				return api.Errorf(api.CodeUnauthorized, "bad token")
			}
			return nil
		}
		config := c.config(t, outPath(t), taskLines(6)...)
		_, err := rollout.Run(t.Context(), config)
		require.Equal(t, api.CodeUnauthorized, api.CodeOf(err))
		require.Empty(t, readResults(t, config.Out))
		require.Equal(t, 2, c.held())

		c.before = nil
		_, err = rollout.Run(t.Context(), config)
		require.NoError(t, err)
		require.Zero(t, c.held())
		requireEachOnce(t, config.Out, 6, 1)
	})
}

// testdata/v1 was written by a release that graded in the rollout itself.
func TestResultsOfAnEarlierReleaseResume(t *testing.T) {
	lines, err := os.Open("testdata/v1/tasks.jsonl")
	require.NoError(t, err)
	defer lines.Close()
	source := rollout.Source{Dir: "testdata/v1"}
	tasks, err := source.ReadTasks(lines)
	require.NoError(t, err)
	oracle, err := source.ReadDirs(rollout.AgentOracle)
	require.NoError(t, err)
	old, err := os.ReadFile("testdata/v1/results.jsonl")
	require.NoError(t, err)

	c := newCluster(1)
	config := c.config(t, outPath(t), "{}")
	config.Tasks = slices.Concat(tasks, oracle)
	require.NoError(t, os.WriteFile(config.Out, old, 0o644))
	summary, err := rollout.Run(t.Context(), config)
	require.NoError(t, err)
	require.Equal(t, []int{5, 4, 1}, []int{summary.Resumed, summary.Rewarded, summary.Statuses[rollout.StatusInvalidReward]})
	require.Empty(t, c.leases)
}
