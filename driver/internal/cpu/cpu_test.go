package cpu

import (
	"context"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

func TestWithheld(t *testing.T) {
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		ran, waited, idle time.Duration
		cores             int
		want              time.Duration
	}{
		"asleep on a busy node":                   {0, 0, 0, 2, 0},
		"one thread with a quarter of a core":     {250 * ms, 750 * ms, 0, 2, 750 * ms},
		"one thread that also sleeps":             {100 * ms, 200 * ms, 0, 2, 200 * ms},
		"two threads with one core":               {1000 * ms, 1000 * ms, 0, 2, 500 * ms},
		"fifty threads with all their cores":      {2000 * ms, 48000 * ms, 0, 2, 0},
		"fifty threads in bursts on a quiet node": {200 * ms, 4800 * ms, 1800 * ms, 2, 0},
		"nothing at all":                          {0, 3000 * ms, 0, 2, 1000 * ms},
	} {
		i := interval{length: time.Second, ran: c.ran, waited: c.waited, idle: c.idle}
		require.Equal(t, c.want, i.estimate(c.cores), name)
	}
	helped := interval{length: time.Second, ran: 260 * ms, waited: 3000 * ms, busiest: 250 * ms}
	require.Equal(t, 750*ms, helped.estimate(2), "one thread with a quarter of a core, and the runtime's helpers")
}

func TestTimeAlwaysPassesForASandboxThatRuns(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	within := func(limit time.Duration) time.Duration { return time.Duration(r.Int64N(int64(limit))) }
	for range 10_000 {
		cores := 1 + r.IntN(8)
		i := interval{length: time.Second, ran: within(8 * time.Second), waited: within(100 * time.Second), idle: within(2 * time.Second)}
		withheld := i.estimate(cores)
		require.GreaterOrEqual(t, withheld, time.Duration(0), i)
		require.LessOrEqual(t, withheld, i.waited, i)
		require.GreaterOrEqual(t, i.length-withheld+time.Microsecond, min(i.ran/time.Duration(cores), i.length), i)
	}
}

// load is a sandbox whose threads get a steady number of cores.
type load struct {
	mu           sync.Mutex
	threads, got float64
	since        time.Time
	demand       sandbox.Demand
	weight       int
	credited     time.Duration
}

func (l *load) set(threads, got float64) {
	_, _ = l.Demand()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.threads, l.got = threads, got
}

func (l *load) Demand() (sandbox.Demand, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	passed := float64(time.Since(l.since))
	l.since = time.Now()
	l.demand.Ran += time.Duration(l.got * passed)
	l.demand.Waited += time.Duration((l.threads - l.got) * passed)
	l.demand.Longest += time.Duration(min(l.threads, 1) * passed)
	l.demand.Runnable = l.threads > 0
	return l.demand, nil
}

func (*load) Activity() Activity { return Awake }

func (l *load) SetWeight(weight int) error {
	l.weight = weight
	return nil
}

func (l *load) Credit(d time.Duration) { l.credited += d }

// busyNode runs a monitor of two cores that are never idle.
func busyNode(t *testing.T) (m *Monitor, open func(threads, got float64) (*Account, *load)) {
	m = newMonitor(2, func() (time.Duration, error) { return 0, nil })
	go m.Run(t.Context(), func() {})
	return m, func(threads, got float64) (*Account, *load) {
		l := &load{threads: threads, got: got, since: time.Now()}
		return m.Open(l, 2), l
	}
}

func TestSaturationComesAndGoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, open := busyNode(t)
		_, alone := open(50, 2)
		time.Sleep(time.Minute)
		require.False(t, m.Saturated(), "a sandbox that only fills its own cores")
		require.Zero(t, m.Withheld())

		alone.set(0, 0)
		var accounts []*Account
		for range 8 {
			a, _ := open(1, 0.25)
			accounts = append(accounts, a)
		}
		time.Sleep(20 * time.Second)
		require.True(t, m.Saturated())
		require.InDelta(t, 15, accounts[0].Withheld().Seconds(), 0.05)

		for _, a := range accounts {
			a.Close()
		}
		time.Sleep(20 * time.Second)
		require.False(t, m.Saturated())
	})
}

func TestGradersTakeTurnsAtTheCores(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, open := busyNode(t)
		grade := func(a *Account) <-chan func() bool {
			admitted := make(chan func() bool, 1)
			go func() {
				if done, err := a.Grade(t.Context(), 100, false); err == nil {
					admitted <- done
				}
			}()
			synctest.Wait()
			return admitted
		}
		first, firstLoad := open(1, 1)
		second, secondLoad := open(1, 1)
		third, _ := open(1, 1)
		fourth, _ := open(1, 1)
		endFirst := <-grade(first)
		require.Equal(t, sandbox.MaxWeight, firstLoad.weight)
		<-grade(second)
		thirdIn, fourthIn := grade(third), grade(fourth)
		time.Sleep(time.Hour)
		require.Equal(t, 2, m.GradersWaiting())

		require.False(t, (<-grade(first))(), "a second command of a sandbox shares its turn")
		require.Equal(t, sandbox.MaxWeight, firstLoad.weight)
		require.False(t, endFirst())
		require.Equal(t, 100, firstLoad.weight)
		endThird := <-thirdIn
		require.Empty(t, fourthIn)

		secondLoad.set(0, 0) // a verifier that sleeps leaves its core
		endFourth := <-fourthIn
		endThird()
		endFourth()

		secondLoad.set(8, 2) // one with many threads keeps others out only for a while
		time.Sleep(time.Second)
		firstIn := grade(first)
		time.Sleep(shareAfter / 2)
		require.Empty(t, firstIn)
		<-firstIn

		gone, cancel := context.WithCancel(t.Context())
		cancel()
		_, err := third.Grade(gone, 100, false)
		require.ErrorIs(t, err, context.Canceled)
		require.Zero(t, m.GradersWaiting())
	})
}

func TestAGraderIsStarvedOnlyWithoutOneCore(t *testing.T) {
	for name, c := range map[string]struct {
		threads, got float64
		starved      bool
	}{
		"most of a core":           {1, 0.7, false},
		"half a core":              {1, 0.5, true},
		"one core for its threads": {50, 1, false},
		"asleep":                   {0, 0, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			_, open := busyNode(t)
			a, l := open(1, 0) // what came before does not count
			time.Sleep(time.Minute)
			l.set(c.threads, c.got)
			done, err := a.Grade(t.Context(), 100, false)
			require.NoError(t, err)
			time.Sleep(time.Minute)
			require.Equal(t, c.starved, done(), name)
		})
	}
}

// bursts is a sandbox whose fifty threads wake together, share both cores, and sleep again.
type bursts struct {
	load
	began       time.Time
	awake, each time.Duration
}

func (b *bursts) Demand() (sandbox.Demand, error) {
	passed := time.Since(b.began)
	awake := passed/b.each*b.awake + min(passed%b.each, b.awake)
	return sandbox.Demand{Ran: 2 * awake, Waited: 48 * awake, Busiest: awake / 25, Longest: awake, Runnable: passed%b.each < b.awake}, nil
}

func TestBurstsOfThreadsGainNeitherANullNorMuchTime(t *testing.T) {
	for _, each := range []time.Duration{period / 5, period, longPeriod} {
		synctest.Test(t, func(t *testing.T) {
			m, _ := busyNode(t)
			a := m.Open(&bursts{began: time.Now(), awake: each / 50, each: each}, 2)
			done, err := a.Grade(t.Context(), 100, false)
			require.NoError(t, err)
			time.Sleep(10 * time.Minute)
			require.False(t, done())
			require.Less(t, a.Withheld(), time.Minute)
		})
	}
}

func TestAWaitThatIsOverStillCounts(t *testing.T) {
	const ms = time.Millisecond
	i := interval{length: time.Second, ran: 100 * ms, waited: 500 * ms, busiest: 100 * ms, longest: 600 * ms}
	require.Equal(t, 500*ms, i.withheld(2, 1))
}
