package cgroup

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAWaitCountsBeforeItIsOverAndOnlyOnce(t *testing.T) {
	var w waits
	now := time.Now()
	read := func(ran, waited time.Duration, runnable bool) time.Duration {
		now = now.Add(time.Second)
		w.add(map[string]thread{"1": {ran: ran, waited: waited, runnable: runnable}}, now)
		return w.sum.Waited
	}
	require.Zero(t, read(0, 0, true))
	require.Equal(t, time.Second, read(0, 0, true))
	require.Equal(t, 2*time.Second, read(0, 0, true))
	require.Equal(t, 2500*time.Millisecond, read(100*time.Millisecond, 2500*time.Millisecond, false))
	require.Equal(t, 2500*time.Millisecond, read(100*time.Millisecond, 2500*time.Millisecond, false))
	require.Equal(t, 100*time.Millisecond, w.sum.Busiest)
	require.Equal(t, 2600*time.Millisecond, w.sum.Longest)

	w.add(map[string]thread{}, now)
	require.Equal(t, 2500*time.Millisecond, w.sum.Waited, "a thread takes nothing with it")
}
