package rollout_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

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

// obstacles are what a guest might bring about in order not to be graded.
var obstacles = map[string]func(*http.Request, *sandbox) error{
	"none": func(*http.Request, *sandbox) error { return nil },
	"cannot be copied": func(r *http.Request, _ *sandbox) error {
		if calls(r, "fork") || (calls(r, "snapshots") && r.Method == http.MethodPost) {
			return api.Errorf(api.CodeUnavailable, "taking a snapshot failed")
		}
		return nil
	},
	"copying hangs": func(r *http.Request, _ *sandbox) error {
		if calls(r, "fork") || (calls(r, "snapshots") && r.Method == http.MethodPost) {
			return errHang
		}
		return nil
	},
	"copies crash": func(r *http.Request, s *sandbox) error {
		if s != nil && s.forked && r.Method != http.MethodDelete {
			s.lose(api.StateFailed, api.ReasonRuntimeCrashed)
		}
		return nil
	},
	"copies lose connections": func(_ *http.Request, s *sandbox) error {
		if s != nil {
			s.connected = true
		}
		return nil
	},
	"a snapshot crashes it": func(r *http.Request, s *sandbox) error {
		if s != nil && calls(r, "snapshots") {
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
		"none": {one, zero, one}, "copies lose connections": {one, zero, one},
		"cannot be copied": {nil, nil, one}, "copies crash": {nil, nil, one},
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

func TestEpisodeNeverSeesItsGrading(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(2)
		got := c.runOne(t, eachStep+`"egress":{"allow":[]},"verify_egress":{"allow":["judge"]},`+
			`"steps":["daemon","fill"],"verify_files":{"/t":"test"},"verify":"reaches judge; expect /t test"`)
		require.Equal(t, []*float64{one, zero}, stepRewards(got))
		got = c.runOne(t, eachStep+`"egress":{"allow":[]},"verify_egress":{"allow":["judge"]},`+
			`"steps":["daemon","true"],"verify_files":{"/t":"test"},"verify":"reaches judge; expect /t test"`)
		require.Equal(t, []*float64{one, one}, stepRewards(got))
		parent := c.leases[got.LeaseID]
		require.True(t, parent.daemon)
		require.NotContains(t, parent.files, "/t")
		require.Empty(t, parent.lease.Egress.Allow)
		require.True(t, c.leases[got.VerifyLeaseID].forked)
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
				require.Equal(t, []*float64{one, zero, one}, stepRewards(got), "%s at call %d", name, n)
				require.Empty(t, c.snapshots)
			}
		}
	})
}

func TestForksAlwaysGetASlot(t *testing.T) {
	for slots := 2; slots <= 5; slots++ {
		for _, parallel := range []int{0, 1, slots, 20} {
			for foreign := 0; foreign <= slots-2; foreign++ {
				synctest.Test(t, func(t *testing.T) {
					c := newCluster(slots)
					if slots%2 == 1 {
						c.full = api.CodeQuota
					}
					config := c.config(t, outPath(t), `{"id":"t",`+zigzag+`}`)
					config.Samples, config.Parallel, config.Retries = 8, parallel, 1
					for range foreign {
						_, err := config.Client.CreateLease(t.Context(), api.LeaseRequest{})
						require.NoError(t, err)
					}
					_, err := rollout.Run(t.Context(), config)
					require.NoError(t, err)
					about := fmt.Sprintf("%d slots, %d held by others, parallel %d", slots, foreign, parallel)
					for _, got := range readResults(t, config.Out) {
						require.Equal(t, []*float64{one, zero, one}, stepRewards(got), about)
						require.True(t, foreign > 0 || got.Attempts == 1, about)
					}
					require.Equal(t, foreign, c.held())
				})
			}
		}
	}
}

func TestOneSlotIsTooFewForForks(t *testing.T) {
	config := newCluster(1).config(t, outPath(t), `{"id":"t","verify":"true"}`)
	config.VerifyInFork = true
	_, err := rollout.Run(t.Context(), config)
	require.ErrorContains(t, err, `pool "default" has 1 slot`)
	require.NoFileExists(t, config.Out)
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

		renewals := 0
		c.before = func(r *http.Request, _ *sandbox) error {
			if calls(r, "renew") {
				renewals++
			} else if calls(r, "exec") {
				return errHang
			}
			return nil
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err = rollout.GradeInFork(ctx, client, lease.ID, rollout.Task{Verify: "true"})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.Positive(t, renewals)
		require.Equal(t, 1, c.held())

		c.before, c.slots = nil, 1
		require.Equal(t, rollout.StatusPlatformFault, status(rollout.Task{Verify: "true"}))
	})
}
