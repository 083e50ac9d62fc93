package harbor

import (
	"fmt"
	"maps"
	"slices"

	"github.com/paddock-rl/paddock/api"
)

// defaultReward is Harbor's name for the number in reward.txt.
const defaultReward = "reward"

// Passes reports whether the next step follows a step that got this grade.
func (s Step) Passes(grade api.Grade) bool {
	if grade.Status != api.GradeOK {
		return false
	}
	rewards := namedRewards(grade)
	for key, least := range s.minReward {
		if reward, found := rewards[key]; !found || reward < least {
			return false
		}
	}
	return true
}

// namedRewards has the grade's reward under Harbor's name for it, whichever member it came from.
func namedRewards(grade api.Grade) map[string]float64 {
	rewards := map[string]float64{}
	maps.Copy(rewards, grade.Rewards)
	rewards[defaultReward] = *grade.Reward
	return rewards
}

// Combine returns the task's grade from those of the steps that ran, of which all but the last passed.
//
// A last step that has no reward of its verifier's gives the task its status. Harbor leaves such a step out
// of the mean, which would pay a policy for breaking the verifier of a step that it cannot solve.
// testdata/steps.json holds the Python SDK to the same rules.
func (t *Task) Combine(grades []api.Grade) api.Grade {
	last := len(grades) - 1
	whole := grades[last]
	if !t.MultiStep() {
		return whole
	}
	whole.SetAside = []string{}
	for _, grade := range grades {
		whole.SetAside = append(whole.SetAside, grade.SetAside...)
	}
	slices.Sort(whole.SetAside)
	whole.SetAside = slices.Compact(whole.SetAside)
	if whole.Error != nil {
		whole.Error = new(fmt.Sprintf("step %q: %s", t.Steps[last].Name, *whole.Error))
	}
	if whole.Status != api.GradeOK {
		return whole
	}
	if t.finalOnly {
		grades = grades[last:]
	}
	// The sums are scaled so that they stay finite, as JSON needs, and by a power of two so that nothing is rounded.
	const scale = 1 << 16
	whole.Rewards = map[string]float64{}
	for _, grade := range grades {
		for key, reward := range namedRewards(grade) {
			whole.Rewards[key] += reward / scale
		}
	}
	for key, sum := range whole.Rewards {
		whole.Rewards[key] = sum / float64(len(grades)) * scale
	}
	whole.Reward = new(whole.Rewards[defaultReward])
	return whole
}
