package lease

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

type fakeClocks struct{ frozen, cpuWait time.Duration }

func (c *fakeClocks) FrozenTime() time.Duration { return c.frozen }
func (c *fakeClocks) Withheld() time.Duration   { return c.cpuWait }

func TestTheStopwatchCountsOnlyTimeThatTheCommandHad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clocks := &fakeClocks{frozen: time.Hour, cpuWait: time.Hour}
		watch := startStopwatch(clocks, time.Second)
		time.Sleep(10 * time.Second)
		clocks.frozen += 2 * time.Second
		clocks.cpuWait += 3 * time.Second
		counted, waited := watch.read()
		require.Equal(t, 5*time.Second, counted)
		require.Equal(t, 4*time.Second, waited)

		clocks.cpuWait += time.Minute // from before the start
		counted, waited = watch.read()
		require.Zero(t, counted)
		require.Equal(t, 9*time.Second, waited)
	})
}
