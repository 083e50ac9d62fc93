package scaling

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"time"
)

// DefaultShrinkDelay outlasts the gap between two steps of most trainers.
const DefaultShrinkDelay = 5 * time.Minute

// Policy is the policy block in a job's scaling block.
type Policy struct {
	// Warm is how many free slots to keep beyond those that are leased or waited for.
	Warm int
	// ShrinkDelay is how long slots must go unneeded, and also the least time between two shrinks.
	ShrinkDelay time.Duration
}

// ParsePolicy reads the block as Nomad's API gives it. Its error names the setting at fault.
func ParsePolicy(block map[string]any) (Policy, error) {
	policy := Policy{ShrinkDelay: DefaultShrinkDelay}
	for _, key := range slices.Sorted(maps.Keys(block)) {
		switch value := block[key]; key {
		case "warm":
			n, ok := value.(float64)
			if !ok || n < 0 || n > math.MaxInt32 || n != math.Trunc(n) {
				return Policy{}, fmt.Errorf("warm must be a whole number of slots, 0 or more, not %#v", value)
			}
			policy.Warm = int(n)
		case "shrink_delay":
			text, _ := value.(string)
			delay, err := time.ParseDuration(text)
			if err != nil || delay < time.Second {
				return Policy{}, fmt.Errorf(`shrink_delay must be a duration of a second or more, such as "5m", not %#v`, value)
			}
			policy.ShrinkDelay = delay
		default:
			return Policy{}, fmt.Errorf("there is no setting %q, only warm and shrink_delay", key)
		}
	}
	return policy, nil
}
