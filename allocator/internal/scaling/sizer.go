package scaling

import (
	"math"
	"slices"
	"time"
)

// shrinkTimeout is how long a request to shrink may still take effect when nothing has come of it.
const shrinkTimeout = 15 * time.Second

// Job is what a Sizer needs of a pool's job.
type Job struct {
	// Index is Nomad's JobModifyIndex.
	Index           uint64
	Count, Min, Max int
	Policy
}

// Load is a pool as its nodes and all allocators report it, in slots.
type Load struct{ Slots, Leased, Waiting int }

// State is what has become of an allocation.
type State int

// The states of an allocation that Nomad has not finished with.
const (
	// Live is running, or on its way there.
	Live State = iota
	// Failed is yet to be replaced.
	Failed
	// Disconnected is on a node that Nomad does not hear from.
	Disconnected
	// Stopping is no longer wanted by Nomad, but may still be a slot on its node.
	Stopping
)

// Alloc is one of a pool's allocations. Node is Nomad's name for its node, and Index its NOMAD_ALLOC_INDEX.
type Alloc struct {
	ID, Node string
	Index    int
	State    State
}

// Sizer decides one pool's size, and does no I/O. The zero Sizer is ready. A round is: Observe what
// Nomad has, ask for the Target, close the slots that Close names, and scale to Count.
//
// Nomad shrinks a job by stopping its highest indexes. So a count of n is safe once every allocation
// from index n on is closed and empty, and those stay closed until Nomad has done it.
type Sizer struct {
	job    Job
	allocs []Alloc
	// peaks has the needs of the last ShrinkDelay that no later one reached, so the greatest is first.
	peaks  []peak
	target int
	// asked is the last request to shrink. It is open until it has taken effect or no longer can.
	asked struct {
		at    time.Time
		index uint64
		from  int
		open  bool
	}
	// from is the least index that Close named for the sake of the target.
	from int
}

type peak struct {
	at   time.Time
	need int
}

// Observe takes in a job, and its allocations as they were read after it.
func (s *Sizer) Observe(now time.Time, job Job, allocs []Alloc) {
	// Whoever raised the count had a reason, and a new Sizer knows nothing of the past.
	if job.Count > s.job.Count {
		s.remember(now, job.Count)
	}
	s.job, s.allocs = job, allocs
	done := job.Index != s.asked.index && !s.surplus() && s.orderly(job.Count)
	if done || now.Sub(s.asked.at) > shrinkTimeout {
		s.asked.open = false
	}
}

// Target returns the size that the pool should have: what it needs now if that is more than it has,
// and else the most that it needed within ShrinkDelay.
func (s *Sizer) Target(now time.Time, load Load) int {
	job := s.job
	need := load.Leased + load.Waiting + job.Warm
	if need > 0 {
		need += s.count(Disconnected) // Nomad counts them and does not replace them
	}
	if load.Waiting > 0 {
		need = max(need, job.Count) // a closed slot may be the only one that fits
	}
	need = min(max(need, job.Min), job.Max)
	s.remember(now, min(need, job.Count))
	s.target = min(s.peaks[0].need, job.Count)
	switch {
	case need > job.Count:
		s.target = min(max(need, job.Count+job.Count/4), job.Max)
	case !s.worthShrinking(s.target):
		s.target = job.Count
	}
	return s.target
}

func (s *Sizer) remember(now time.Time, need int) {
	s.peaks = slices.DeleteFunc(s.peaks, func(p peak) bool { return p.need <= need || now.Sub(p.at) >= s.job.ShrinkDelay })
	s.peaks = append(s.peaks, peak{now, need})
}

// worthShrinking wants a tenth of the pool or an idle pool's size, since each change touches every allocation.
func (s *Sizer) worthShrinking(to int) bool {
	return to < s.job.Count && (s.job.Count-to >= s.job.Count/10 || to <= max(s.job.Min, s.job.Warm))
}

// Close returns the allocations that must take no lease. All others should be open.
func (s *Sizer) Close(load Load) []Alloc {
	s.from = math.MaxInt
	switch {
	case s.target >= s.job.Count || s.count(Disconnected) > 0:
		// When a node returns Nomad stops what is then too many, and nothing would be closed.
	case s.orderly(s.target):
		s.from = s.target
	case load.Leased == 0:
		// Nomad may stop any of them.
		s.from = 0
	}
	from := s.from
	if s.asked.open {
		from = min(from, s.asked.from)
	}
	if s.surplus() {
		from = min(from, s.job.Count)
	}
	return slices.DeleteFunc(slices.Clone(s.allocs), func(a Alloc) bool {
		return a.State != Stopping && (a.State != Live || a.Index < from)
	})
}

// Count returns the count to ask Nomad for, given which of the closed allocations are empty.
// If that is not the job's, the caller must ask at once and only if the job's Index is unchanged.
func (s *Sizer) Count(now time.Time, empty map[string]bool) int {
	job := s.job
	if s.target > job.Count && !s.surplus() {
		return s.target
	}
	if s.from >= job.Count || s.asked.open || !s.asked.at.IsZero() && now.Sub(s.asked.at) < job.ShrinkDelay {
		return job.Count
	}
	to, orderly := s.target, s.orderly(s.target)
	for _, a := range s.allocs {
		if a.State == Live && a.Index >= s.from && !empty[a.ID] {
			if !orderly {
				return job.Count
			}
			to = max(to, a.Index+1)
		}
	}
	if !s.worthShrinking(to) {
		return job.Count
	}
	s.asked.at, s.asked.index, s.asked.from, s.asked.open = now, job.Index, to, true
	if !orderly {
		s.asked.from = 0
	}
	return to
}

// surplus says that somebody has shrunk the job, and Nomad is yet to stop the slots.
func (s *Sizer) surplus() bool {
	return s.count(Live)+s.count(Failed) > s.job.Count &&
		slices.ContainsFunc(s.allocs, func(a Alloc) bool { return a.State == Live && a.Index >= s.job.Count })
}

// orderly says whether Nomad would shrink to n by stopping the highest indexes. It picks others at
// random when an index is there twice, or when one that it would stop has failed.
func (s *Sizer) orderly(n int) bool {
	seen := make(map[int]bool, len(s.allocs))
	for _, a := range s.allocs {
		if a.State == Stopping {
			continue
		}
		if seen[a.Index] || a.State == Failed && a.Index >= n {
			return false
		}
		seen[a.Index] = true
	}
	return true
}

func (s *Sizer) count(state State) (n int) {
	for _, a := range s.allocs {
		if a.State == state {
			n++
		}
	}
	return n
}
