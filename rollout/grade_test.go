package rollout_test

import (
	"context"
	"encoding/json"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout"
)

var (
	eachStep = `"verify_each_step":true,`
	zigzag   = eachStep + `"steps":["write /a right","write /a wrong","write /a right"],` + hidden
)

func stepRewards(r rollout.Result) (rewards []*float64) {
	for _, grade := range r.StepGrades {
		rewards = append(rewards, grade.Reward)
	}
	return rewards
}

func calls(r *http.Request, route string) bool { return strings.HasSuffix(r.URL.Path, "/"+route) }

// copies reports whether r asks for a grade in a copy.
func copies(r *http.Request) bool {
	if !calls(r, "grade") {
		return false
	}
	var req api.GradeRequest
	body, _ := r.GetBody()
	_ = json.NewDecoder(body).Decode(&req)
	return !req.InPlace
}

func snapshots(r *http.Request) bool { return calls(r, "snapshots") && r.Method == http.MethodPost }

// obstacles are what a guest might bring about in order not to be graded.
var obstacles = map[string]func(*http.Request, *sandbox) error{
	"none": func(*http.Request, *sandbox) error { return nil },
	"cannot be copied": func(r *http.Request, _ *sandbox) error {
		if copies(r) || snapshots(r) {
			return api.Errorf(api.CodeUnsatisfiable, "it has a GPU")
		}
		return nil
	},
	"copies fail": func(r *http.Request, _ *sandbox) error {
		if copies(r) || snapshots(r) {
			return api.Errorf(api.CodeUnavailable, "taking a snapshot failed")
		}
		return nil
	},
	"a snapshot hangs": func(r *http.Request, _ *sandbox) error {
		if snapshots(r) {
			return errHang
		}
		return nil
	},
	"copying crashes it": func(r *http.Request, s *sandbox) error {
		if copies(r) || snapshots(r) {
			s.lose(api.StateFailed, api.ReasonRuntimeCrashed)
		}
		return nil
	},
}

func TestForksAndSnapshotsChangeNoReward(t *testing.T) {
	for name, obstacle := range obstacles {
		for _, want := range episodes {
			for _, mode := range []string{"", `"verify_in_fork":true,`, eachStep} {
				synctest.Test(t, func(t *testing.T) {
					c := newCluster(2)
					c.before, c.keepFailed = obstacle, true
					got := c.runOne(t, mode+want.fields)
					require.Equal(t, want.status, got.Status, "%s, %s%s", name, mode, want.name)
					require.Equal(t, want.reward, got.Reward, "%s, %s%s", name, mode, want.name)
					require.True(t, got.Attempts == 1 || name == "copying crashes it", "%s, %s%s", name, mode, want.name)
					failed := want.reward != nil && *want.reward == 0
					require.Equal(t, failed, got.Snapshot+got.SnapshotError != "", "%s, %s%s", name, mode, want.name)
					require.Equal(t, got.Snapshot != "", len(c.snapshots) == 1)
				})
			}
		}
	}
}

func TestStepRewards(t *testing.T) {
	for name, want := range map[string][]*float64{
		"none": {one, zero, one}, "cannot be copied": {nil, nil, one}, "copies fail": {nil, nil, one},
	} {
		synctest.Test(t, func(t *testing.T) {
			c := newCluster(2)
			c.before = obstacles[name]
			got := c.runOne(t, zigzag)
			require.Equal(t, want, stepRewards(got), name)
			require.Equal(t, 1, got.Attempts)
		})
	}
}

func TestOnlyTheLastGradeIsInPlace(t *testing.T) {
	for fields, want := range map[string][]bool{"": {true}, `"verify_in_fork":true,`: {false}, eachStep: {false, false}} {
		synctest.Test(t, func(t *testing.T) {
			c := newCluster(1)
			var inPlace []bool
			for _, req := range c.leases[c.runOne(t, fields+`"steps":["true","true"],`+hidden).LeaseID].graded {
				inPlace = append(inPlace, req.InPlace)
			}
			require.Equal(t, want, inPlace, fields)
		})
	}
}

func TestALineHasEveryFieldOfAGrade(t *testing.T) {
	const fields = `"cwd":"/w","files":{"a":"1"},"run":"cat","cases":[{"stdin":"1","stdout":"1","timeout_seconds":2}],` +
		`"verify_files":{"/t":"x"},"verify_user":"user","verify_env":{"A":"b"},"verify_egress":{"allow":[]},"verify_timeout_seconds":3,` +
		`"keep_processes":true,"reward_range":[0,2],"reward_key":"k","require_reward_file":true,"may_change":["/etc/a"]`
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(1)
		sent, err := json.Marshal(c.leases[c.runOne(t, fields).LeaseID].graded)
		require.NoError(t, err)
		require.JSONEq(t, `[{`+fields+`,"in_place":true}]`, string(sent))
	})
}

func TestSummaryCountsWhatWasSetAsideInEarlierRunsToo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := newCluster(1).config(t, outPath(t), `{"id":1,"steps":["write /tool x"],"verify":"true"}`, `{"id":2,"verify":"true"}`)
		for range 2 {
			summary, err := rollout.Run(t.Context(), config)
			require.NoError(t, err)
			require.Equal(t, 1, summary.SetAside)
		}
		results := readResults(t, config.Out)
		require.Equal(t, [][]string{{"/tool"}, {}}, [][]string{results[0].SetAside, results[1].SetAside})
	})
}

func TestOneFaultAnywhereGivesNoWrongStepReward(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clean := newCluster(2)
		clean.keepFailed = true
		count := inject(clean, nil)
		clean.runOne(t, zigzag)
		for name := range faults {
			for n := 1; n <= *count; n++ {
				c := newCluster(2)
				c.keepFailed = true
				inject(c, map[int]string{n: name})
				got := c.runOne(t, zigzag)
				rewards := stepRewards(got)
				require.Len(t, rewards, 3)
				require.Equal(t, one, got.Reward, "%s at call %d", name, n)
				for i, want := range []float64{1, 0, 1} {
					// These two refuse a grade and leave the lease sound, and the client does not repeat the call.
					refused := rewards[i] == nil && (name == "quota" || name == "unknown code")
					require.True(t, refused || assert.ObjectsAreEqual(&want, rewards[i]), "%s at call %d", name, n)
				}
				require.Empty(t, c.snapshots)
			}
		}
	})
}

func TestCopiesNeedNoSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(4)
		config := c.config(t, outPath(t), `{"id":"t",`+zigzag+`}`)
		config.Samples = 8
		summary, err := rollout.Run(t.Context(), config)
		require.NoError(t, err)
		require.Equal(t, []any{one, 4}, []any{summary.MeanReward, c.mostHeld})
	})
}

func TestKeptSnapshotIsFromBeforeGrading(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(1)
		c.keepFailed = true
		kept := c.snapshots[c.runOne(t, `"steps":["write /a wrong; daemon"],`+hidden).Snapshot]
		require.Equal(t, "wrong", kept.files["/a"])
		require.NotContains(t, kept.files, "/t")
		require.True(t, kept.daemon)
	})
}

func TestGradeInFork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(2)
		client := c.config(t, "", "{}").Client
		lease, err := client.CreateLease(t.Context(), api.LeaseRequest{})
		require.NoError(t, err)
		status := func(task rollout.Task) rollout.Status {
			grade, err := rollout.GradeInFork(t.Context(), client, lease.ID, task)
			require.NoError(t, err)
			return grade.Status
		}
		require.Equal(t, rollout.StatusOK, status(rollout.Task{Verify: "true"}))
		require.Equal(t, rollout.StatusSandboxBroken, status(rollout.Task{Verify: "die"}))
		require.Equal(t, rollout.StatusInvalidTask, status(rollout.Task{Verify: "true", VerifyEgress: &api.Egress{Allow: []string{"outside"}}}))
		_, err = rollout.GradeInFork(t.Context(), client, lease.ID, rollout.Task{})
		require.ErrorContains(t, err, `"verify"`)

		c.before = func(*http.Request, *sandbox) error { return errHang }
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err = rollout.GradeInFork(ctx, client, lease.ID, rollout.Task{Verify: "true"})
		require.ErrorIs(t, err, context.DeadlineExceeded)

		c.before = obstacles["copies fail"]
		require.Equal(t, rollout.StatusPlatformFault, status(rollout.Task{Verify: "true"}))
	})
}
