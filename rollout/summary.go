package rollout

import (
	"slices"
	"time"
)

// Summary covers all episodes of the tasks, also those that an earlier run finished.
type Summary struct {
	Episodes int `json:"episodes"`
	// Resumed counts the results that were there at the start; Unfinished, those that are missing at the end.
	Resumed    int            `json:"resumed"`
	Unfinished int            `json:"unfinished"`
	Statuses   map[Status]int `json:"statuses"`
	// Rewarded counts the results that have a reward. MeanReward is theirs, and nil if there is none.
	Rewarded   int      `json:"rewarded"`
	MeanReward *float64 `json:"mean_reward"`
	// SetAside counts the results in which the verifier was not shown some change of the episode.
	SetAside int `json:"set_aside"`
	// Kept counts the results that have a snapshot; NotKept, those that should have had one.
	Kept    int `json:"kept"`
	NotKept int `json:"not_kept"`
	// Retries counts the attempts that were thrown away.
	Retries   int   `json:"retries"`
	ElapsedMS int64 `json:"elapsed_ms"`
	// DurationMS and WaitMS are over the episodes that were played out.
	DurationMS Spread `json:"duration_ms"`
	WaitMS     Spread `json:"wait_ms"`

	// Stability is set with Config.CompareSamples.
	Stability *Stability `json:"stability,omitempty"`

	// Outcomes is in the order of the tasks.
	Outcomes []Outcome `json:"-"`
}

// Spread describes a set of times.
type Spread struct {
	Median int64 `json:"median"`
	P95    int64 `json:"p95"`
	Max    int64 `json:"max"`
}

// Complete reports whether every episode has a final result.
func (s *Summary) Complete() bool {
	return s.Unfinished+s.Statuses[StatusInvalidTask]+s.Statuses[StatusPlatformFault] == 0
}

func summarize(outcomes []*Outcome, resumed int, elapsed time.Duration) *Summary {
	s := &Summary{Episodes: len(outcomes), Resumed: resumed, Statuses: map[Status]int{}, ElapsedMS: elapsed.Milliseconds()}
	for _, status := range Statuses {
		s.Statuses[status] = 0
	}
	var rewards []float64
	var durations, waits []int64
	for _, o := range outcomes {
		if o == nil {
			s.Unfinished++
			continue
		}
		s.Outcomes = append(s.Outcomes, *o)
		s.Statuses[o.Status]++
		s.Retries += max(o.Attempts-1, 0)
		if o.setAside {
			s.SetAside++
		}
		if o.Snapshot != "" {
			s.Kept++
		} else if o.SnapshotError != "" {
			s.NotKept++
		}
		if o.Reward != nil {
			rewards = append(rewards, *o.Reward)
		}
		if o.Status.Final() {
			durations, waits = append(durations, o.DurationMS), append(waits, o.WaitMS)
		}
	}
	s.Rewarded = len(rewards)
	if s.Rewarded > 0 {
		s.MeanReward = new(mean(rewards))
	}
	s.DurationMS, s.WaitMS = spread(durations), spread(waits)
	return s
}

// mean stays finite, as JSON needs, whatever numbers the verifiers wrote.
func mean(values []float64) float64 {
	const scale = 1 << 64 // a power of two, so nothing is rounded
	sum := 0.0
	for _, value := range values {
		sum += value / scale
	}
	return sum / float64(len(values)) * scale
}

func spread(times []int64) Spread {
	if len(times) == 0 {
		return Spread{}
	}
	slices.Sort(times)
	rank := func(percent int) int64 { return times[(len(times)*percent+99)/100-1] }
	return Spread{Median: rank(50), P95: rank(95), Max: rank(100)}
}

// Stability compares the rewards of each task's episodes. One that was not played out counts for nothing.
type Stability struct {
	// Stable counts the tasks whose rewards agree; Unknown, those with fewer than two episodes to compare.
	Stable   int        `json:"stable"`
	Unknown  int        `json:"unknown"`
	Unstable []Unstable `json:"unstable"`
}

// Unstable is a task whose episodes got different rewards. An invalid_reward in an old results file has null, which is one of those.
type Unstable struct {
	ID      ID         `json:"id"`
	Rewards []*float64 `json:"rewards"`
	// Leases has the lease of each of Rewards.
	Leases []string `json:"leases"`
}

// stabilityOf takes each task's outcomes side by side, and nil for those that are missing.
func stabilityOf(outcomes []*Outcome, samples int) *Stability {
	s := &Stability{Unstable: []Unstable{}}
	for ; len(outcomes) > 0; outcomes = outcomes[samples:] {
		var task Unstable
		agree := true
		for _, o := range outcomes[:samples] {
			if o == nil || !o.Status.Final() {
				continue
			}
			task.ID, task.Rewards, task.Leases = o.ID, append(task.Rewards, o.Reward), append(task.Leases, o.LeaseID)
			first := task.Rewards[0]
			agree = agree && (first == o.Reward || first != nil && o.Reward != nil && *first == *o.Reward)
		}
		switch {
		case len(task.Rewards) < 2:
			s.Unknown++
		case agree:
			s.Stable++
		default:
			s.Unstable = append(s.Unstable, task)
		}
	}
	return s
}
