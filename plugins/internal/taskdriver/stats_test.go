package taskdriver_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/plugins/internal/taskdriver"
)

func TestCPUPercent(t *testing.T) {
	ms := func(user, system time.Duration) sandbox.Usage {
		return sandbox.Usage{CPUUser: user * time.Millisecond, CPUSystem: system * time.Millisecond}
	}
	for name, c := range map[string]struct {
		before, after sandbox.Usage
		user, system  float64
	}{
		"idle":                           {ms(900, 100), ms(900, 100), 0, 0},
		"two cores":                      {ms(900, 100), ms(2400, 600), 150, 50},
		"a new sandbox":                  {ms(900, 100), ms(200, 50), 20, 5},
		"no sandbox":                     {ms(900, 100), ms(0, 0), 0, 0},
		"time moved from user to system": {ms(900, 100), ms(890, 210), 0, 10},
	} {
		cpu := taskdriver.CPUBetween(c.before, c.after)
		require.InDelta(t, c.user, cpu.GetUser(), 1e-6, name)
		require.InDelta(t, c.system, cpu.GetSystem(), 1e-6, name)
		require.InDelta(t, c.user+c.system, cpu.GetPercent(), 1e-6, name)
		require.InDelta(t, 20*(c.user+c.system), cpu.GetTicks(), 1e-6, name)
	}
}

func TestStatsFollowEveryChangeAndSeldomRepeat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 30500*time.Millisecond)
		defer cancel()
		began := time.Now()
		second := func() int { return int(time.Since(began).Seconds()) }
		// The task uses one core from second 4 to second 6.
		usage := func() sandbox.Usage {
			return sandbox.Usage{MemoryBytes: 1, CPUUser: time.Duration(min(max(second()-4, 0), 2)) * time.Second}
		}
		sent := map[int]float64{}
		require.NoError(t, taskdriver.FollowCPU(ctx, usage, func(percent float64) { sent[second()] = percent }))
		require.Equal(t, map[int]float64{0: 0, 1: 0, 5: 100, 6: 100, 7: 0, 27: 0}, sent)
	})
}
