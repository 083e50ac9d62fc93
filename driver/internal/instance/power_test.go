package instance

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// fakeSandbox counts the reads of its counters, and always wakes and sleeps.
type fakeSandbox struct {
	sandbox.Sandbox
	reads int
}

func (*fakeSandbox) Sleep(bool) error { return nil }
func (*fakeSandbox) Wake() error      { return nil }

func (s *fakeSandbox) Usage() (sandbox.Usage, error) {
	s.reads++
	return sandbox.Usage{}, nil
}

func TestASandboxSleepsOnlyWhileNothingNeedsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPower(t.Context(), &fakeSandbox{}, nil)
		var busy atomic.Bool
		go p.watchIdle(func() (bool, error) { return busy.Load(), nil })
		later := func() powerState {
			time.Sleep(time.Minute)
			return p.state()
		}
		done, err := p.use()
		require.NoError(t, err)
		require.False(t, later().asleep, "it is in use")
		busy.Store(true)
		done()
		require.False(t, later().asleep, "a process runs in it")
		p.allowStandby(90 * time.Second)
		require.True(t, later().standby)

		busy.Store(false)
		slept, thaw := p.state().sleptFor, p.freeze()
		require.Equal(t, powerState{inUse: true, frozen: true, sleptFor: slept, frozenFor: time.Minute}, later())
		thaw()
		state := later()
		require.Equal(t, []any{true, false, time.Minute}, []any{state.asleep, state.standby, state.frozenFor})
	})
}

func TestAnAnswerFromBeforeAUsePutsNothingToSleep(t *testing.T) {
	p := newPower(t.Context(), &fakeSandbox{}, nil)
	p.probe(func() (bool, error) {
		done, err := p.use()
		done()
		return false, err
	})
	require.False(t, p.state().asleep)
}

func TestASleepingSandboxsCountersAreReadOnce(t *testing.T) {
	var c counters
	sb, awake, now := &fakeSandbox{}, time.Time{}, time.Now()
	for _, asleepSince := range []time.Time{awake, awake, now, now, now.Add(time.Second)} {
		c.read(sb, asleepSince)
	}
	require.Equal(t, 4, sb.reads)
}

func TestTheWatchdogCountsOnlyTimeInWhichTheGuestCouldRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		var failure error
		watchdog{
			timeout:  10 * time.Second,
			withheld: func() time.Duration { return time.Since(began) / 2 },
			stopped:  func() bool { return time.Since(began) <= time.Minute },
			examine: func(context.Context) sandbox.Death {
				return sandbox.Death{Cause: sandbox.CauseGuest, Detail: "stopped"}
			},
			fail: func(err error) { failure = err },
		}.run(t.Context(), "silent")
		require.Equal(t, 80*time.Second, time.Since(began))
		require.Equal(t, &Failure{Reason: api.ReasonGuestDied, Detail: "silent for 10 seconds: stopped"}, failure)
	})
}
