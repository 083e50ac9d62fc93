package instance

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

type fakeClocks struct{ frozen, cpuWait time.Duration }

func (c *fakeClocks) FrozenTime() time.Duration { return c.frozen }
func (c *fakeClocks) Withheld() time.Duration   { return c.cpuWait }

func TestATimerCountsOnlyTimeThatTheCommandHad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clocks := &fakeClocks{frozen: time.Hour, cpuWait: time.Hour}
		timer := startTimer(clocks)
		time.Sleep(10 * time.Second)
		clocks.frozen += 2 * time.Second
		clocks.cpuWait += 3 * time.Second
		counted, waited := timer.Read()
		require.Equal(t, 5*time.Second, counted)
		require.Equal(t, 3*time.Second, waited)

		clocks.cpuWait += time.Minute // from before the start
		counted, waited = timer.Read()
		require.Zero(t, counted)
		require.Equal(t, 8*time.Second, waited)
	})
}
