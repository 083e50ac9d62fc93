package activity_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/allocator/internal/activity"
)

func TestAWindowHasExactlyItsTenantsRecentCalls(t *testing.T) {
	type call struct {
		at     time.Time
		tenant string
		took   time.Duration
		failed bool
	}
	rapid.Check(t, func(t *rapid.T) {
		var window activity.Window
		var calls []call
		now := time.Unix(1_800_000_000, 0)
		for range rapid.IntRange(0, 60).Draw(t, "calls") {
			now = now.Add(rapid.SampledFrom([]time.Duration{0, time.Second, activity.Step, 4 * time.Minute}).Draw(t, "gap"))
			c := call{
				at: now, tenant: rapid.SampledFrom([]string{"a", "b"}).Draw(t, "tenant"), failed: rapid.Bool().Draw(t, "failed"),
				took: time.Duration(rapid.IntRange(1, 3_600_000).Draw(t, "ms")) * time.Millisecond,
			}
			window.Add(c.at, c.tenant, "exec", c.took, c.failed)
			calls = append(calls, c)
		}
		got := window.Of(now, "a")
		require.Equal(t, activity.Steps*activity.Step, got.Until.Sub(got.Since))
		calls = slices.DeleteFunc(calls, func(c call) bool { return c.tenant != "a" || c.at.Before(got.Since) })
		if len(calls) == 0 {
			require.Empty(t, got.Operations)
			return
		}
		var took []int64
		for _, c := range calls {
			if !c.failed {
				took = append(took, c.took.Milliseconds())
			}
		}
		slices.Sort(took)
		total, inSteps := got.Operations[0].Total, 0
		for _, step := range got.Operations[0].Steps {
			inSteps += step.Calls
		}
		require.Equal(t, []int{len(calls), len(calls), len(calls) - len(took)}, []int{total.Calls, inSteps, total.Errors})
		if len(took) == 0 {
			require.Zero(t, total.P95MS)
			return
		}
		require.InEpsilon(t, took[(len(took)-1)/2], total.P50MS, 0.05)
		require.InEpsilon(t, took[(len(took)*95+99)/100-1], total.P95MS, 0.05)
	})
}
