package scaling_test

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/allocator/internal/scaling"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// world is Nomad, the nodes and a succession of leaders. All that is under way ends when time passes:
// a request arrives or is lost, Nomad evaluates the job, and slots start and stop.
type world struct {
	t       *rapid.T
	now     time.Time
	job     scaling.Job
	slots   []*slot
	made    int
	waiting int

	sizer    *scaling.Sizer
	closures map[*scaling.Sizer]closure
	requests []scaling.Job
	// stale says that Nomad has yet to evaluate a change of the job.
	stale    bool
	shrunkAt time.Time
}

type slot struct {
	scaling.Alloc
	started, leased bool
}

type closure struct {
	ids   map[string]bool
	until time.Time
}

func (w *world) find(keep func(*slot) bool) []*slot {
	return slices.DeleteFunc(slices.Clone(w.slots), func(s *slot) bool { return !keep(s) })
}

func (w *world) pick(keep func(*slot) bool) *slot {
	if found := w.find(keep); len(found) > 0 {
		return found[rapid.IntRange(0, len(found)-1).Draw(w.t, "slot")]
	}
	return &slot{}
}

func (w *world) free(s *slot) bool {
	for _, c := range w.closures {
		if c.ids[s.ID] && w.now.Before(c.until) {
			return false
		}
	}
	return s.started && !s.leased && (s.State == scaling.Live || s.State == scaling.Stopping)
}

func leased(s *slot) bool { return s.leased }

// round is a controller's. The node of the slot called mute does not answer.
func (w *world) round(mute string) {
	var allocs []scaling.Alloc
	for _, s := range w.slots {
		allocs = append(allocs, s.Alloc)
	}
	load := scaling.Load{Leased: len(w.find(leased)), Waiting: w.waiting}
	w.sizer.Observe(w.now, w.job, allocs)
	w.sizer.Target(w.now, load)
	closed, empty := map[string]bool{}, map[string]bool{}
	for _, a := range w.sizer.Close(load) {
		closed[a.ID] = true
	}
	closed[mute] = w.closures[w.sizer].ids[mute]
	w.closures[w.sizer] = closure{closed, w.now.Add(nodeapi.ClosureTTL)}
	for _, s := range w.slots {
		empty[s.ID] = closed[s.ID] && s.ID != mute && s.started && !s.leased
	}

	request := w.job
	request.Count = w.sizer.Count(w.now, empty)
	require.True(w.t, w.job.Min <= request.Count && request.Count <= w.job.Max, "count %d is out of bounds", request.Count)
	if len(w.find(func(s *slot) bool { return s.State != scaling.Stopping })) <= w.job.Count {
		require.GreaterOrEqual(w.t, request.Count, min(load.Leased+load.Waiting+w.job.Warm, w.job.Max), "growth must not wait")
	}
	if request.Count < w.job.Count {
		require.GreaterOrEqual(w.t, w.now.Sub(w.shrunkAt), w.job.ShrinkDelay, "it shrinks too often")
		w.shrunkAt = w.now
	}
	if request.Count != w.job.Count {
		w.requests = append(w.requests, request)
	}
}

func (w *world) deliver() {
	for _, request := range w.requests {
		if request.Index == w.job.Index {
			w.job.Index, w.job.Count, w.stale = w.job.Index+1, request.Count, true
		}
	}
	w.requests = nil
}

// evaluate stops the highest indexes, any other slot in place of a failed one, and fills the lowest.
func (w *world) evaluate() {
	w.stale = false
	wanted := w.find(func(s *slot) bool { return s.State != scaling.Stopping })
	known := w.find(func(s *slot) bool { return s.State == scaling.Live || s.State == scaling.Failed })
	slices.SortFunc(known, func(a, b *slot) int { return cmp.Compare(b.Index, a.Index) })
	for _, s := range known[:max(len(known)-w.job.Count, 0)] {
		if s.State == scaling.Failed {
			w.slots = w.find(func(other *slot) bool { return other != s })
			s = w.pick(func(s *slot) bool { return s.State == scaling.Live })
		}
		require.False(w.t, s.leased, "Nomad stopped the leased slot %d", s.Index)
		s.State = scaling.Stopping
	}
	for index := 0; len(wanted) < w.job.Count; index++ {
		if !slices.ContainsFunc(wanted, func(s *slot) bool { return s.Index == index }) {
			w.made++
			s := &slot{Alloc: scaling.Alloc{ID: fmt.Sprint(w.made), Index: index}}
			wanted, w.slots = append(wanted, s), append(w.slots, s)
		}
	}
}

func (w *world) pass(d time.Duration) {
	w.deliver()
	if w.stale {
		w.evaluate()
	}
	w.slots = w.find(func(s *slot) bool { return s.State != scaling.Stopping })
	for _, s := range w.slots {
		s.started = true
	}
	w.now = w.now.Add(d)
}

// befall changes a slot's state between two evaluations.
func (w *world) befall(from, to scaling.State) {
	w.pass(time.Second)
	s := w.pick(func(s *slot) bool { return s.State == from })
	s.State, s.leased = to, s.leased && to != scaling.Failed
}

func TestShrinkingNeverStopsALeasedSlot(t *testing.T) {
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		require.NoError(t, flag.Set("rapid.seed", "1"))
		require.NoError(t, flag.Set("rapid.checks", "400"))
	}
	rapid.Check(t, func(t *rapid.T) {
		job := scaling.Job{Index: 1, Min: rapid.IntRange(0, 2).Draw(t, "min"), Policy: scaling.Policy{
			Warm: rapid.IntRange(0, 2).Draw(t, "warm"), ShrinkDelay: rapid.SampledFrom([]time.Duration{time.Second, time.Minute}).Draw(t, "delay"),
		}}
		job.Max = rapid.IntRange(job.Min, 24).Draw(t, "max")
		job.Count = rapid.IntRange(job.Min, job.Max).Draw(t, "count")
		w := &world{t: t, now: time.Unix(1, 0), job: job, stale: true, sizer: new(scaling.Sizer), closures: map[*scaling.Sizer]closure{}}
		w.pass(0)
		actions := map[string]func(){
			"round":         func() { w.round("") },
			"later round":   func() { w.pass(job.ShrinkDelay); w.round("") },
			"mute round":    func() { w.pass(job.ShrinkDelay); w.round(w.pick(func(s *slot) bool { return s.started }).ID) },
			"deliver":       w.deliver,
			"lose":          func() { w.requests = nil },
			"evaluate":      w.evaluate,
			"new leader":    func() { w.sizer, w.shrunkAt = new(scaling.Sizer), time.Time{} },
			"job is edited": func() { w.job.Index++ },
			"wait":          func() { w.waiting = rapid.SampledFrom([]int{0, 0, 1, 7}).Draw(t, "waiting") },
			"release":       func() { w.pick(leased).leased = false },
			"lease": func() {
				s := w.pick(w.free)
				require.NotEqual(t, scaling.Stopping, s.State, "a lease got a slot that Nomad is stopping")
				s.leased, w.waiting = true, 0
			},
			"fail":       func() { w.befall(scaling.Live, scaling.Failed) },
			"replace":    func() { w.befall(scaling.Failed, scaling.Live) },
			"disconnect": func() { w.befall(scaling.Live, scaling.Disconnected) },
			"reconnect":  func() { w.befall(scaling.Disconnected, scaling.Live); w.evaluate() },
		}
		names := slices.Sorted(maps.Keys(actions))
		names = append(names, "round", "round", "later round", "later round", "lease", "lease", "lease", "wait")
		for range 200 {
			actions[rapid.SampledFrom(names).Draw(t, "action")]()
		}

		// Left in peace, the pool comes to its idle size with every slot open.
		w.pass(0)
		w.waiting, w.stale = 0, true
		for _, s := range w.slots {
			s.leased, s.State = false, scaling.Live
		}
		for range 5 {
			w.pass(time.Minute)
			w.round("")
		}
		require.Equal(t, min(max(job.Min, job.Warm), job.Max), w.job.Count)
		require.Len(t, w.find(w.free), w.job.Count)
	})
}

func TestGrowthAndShrinkingComeInBatches(t *testing.T) {
	now, sizer := time.Unix(1, 0), scaling.Sizer{}
	sizer.Observe(now, scaling.Job{Index: 1, Count: 100, Max: 1000, Policy: scaling.Policy{Warm: 2, ShrinkDelay: time.Minute}}, nil)
	require.Equal(t, 125, sizer.Target(now, scaling.Load{Leased: 99}))
	require.Equal(t, 402, sizer.Target(now, scaling.Load{Leased: 100, Waiting: 300}))
	require.Equal(t, 1000, sizer.Target(now, scaling.Load{Waiting: 5000}))
	require.Equal(t, 100, sizer.Target(now.Add(59*time.Second), scaling.Load{}), "too soon")
	require.Equal(t, 100, sizer.Target(now.Add(time.Hour), scaling.Load{Leased: 90}), "too few")
	require.Equal(t, 42, sizer.Target(now.Add(2*time.Hour), scaling.Load{Leased: 40}))
}

func TestPolicy(t *testing.T) {
	policy, err := scaling.ParsePolicy(nil)
	require.NoError(t, err)
	require.Equal(t, scaling.Policy{ShrinkDelay: 5 * time.Minute}, policy)
	policy, err = scaling.ParsePolicy(map[string]any{"warm": 3.0, "shrink_delay": "90s"})
	require.NoError(t, err)
	require.Equal(t, scaling.Policy{Warm: 3, ShrinkDelay: 90 * time.Second}, policy)

	for key, values := range map[string][]any{
		"warm": {-1.0, 1.5, 1e30, "2", nil}, "shrink_delay": {"soon", "0s", "-1m", 30.0, nil}, "cooldown": {"1m"},
	} {
		for _, value := range values {
			_, err := scaling.ParsePolicy(map[string]any{key: value})
			require.ErrorContains(t, err, key, "%v", value)
		}
	}
}
