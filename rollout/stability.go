package rollout

// Stability compares the rewards of each task's episodes. One that was not played out counts for nothing.
type Stability struct {
	// Stable counts the tasks whose rewards agree; Unknown, those with fewer than two episodes to compare.
	Stable   int        `json:"stable"`
	Unknown  int        `json:"unknown"`
	Unstable []Unstable `json:"unstable"`
}

// Unstable is a task whose episodes got different rewards. The null of an invalid_reward is one of those.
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
