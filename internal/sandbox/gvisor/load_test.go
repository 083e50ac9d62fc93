package gvisor

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestABusySpellEndsOnlyWithACoreToSpare(t *testing.T) {
	load := nodeLoad{idle: 1}
	after := func(samples int, idle float64) byte {
		for range samples {
			load.note(idle)
		}
		return load.busy
	}
	require.Zero(t, after(1, 0), "one command is no busy spell")
	require.Zero(t, after(20, 0.2))
	require.NotZero(t, after(2, 0))
	require.NotZero(t, after(20, 0.2), "the CPU that spinning took does not count as spare")
	require.Zero(t, after(2, 0.5))
}
