package soak_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/e2e/internal/soak"
)

func TestTellsALeakFromWarmingUp(t *testing.T) {
	const episodes = 10_000
	memory := func(leakKiB float64) soak.Memory {
		var samples []float64
		for done := 0; done < episodes; done += 5 {
			warm, garbage := min(float64(done)/100, 20), float64(done%35)/5
			samples = append(samples, 10+warm+garbage+leakKiB*float64(done)/1024)
		}
		return soak.Summarize("driver", samples)
	}
	require.True(t, memory(0).Flat(episodes))
	require.False(t, memory(2).Flat(episodes))
}
