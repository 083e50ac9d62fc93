package history

import (
	"regexp"
	"slices"
	"strings"
	"time"
)

var logLine = regexp.MustCompile(`^(\S+) Lease (\w+) (?:began|left: (\w+))\n$`)

// Stays has each lease's stays, by its id.
type Stays map[string][]Stay

// Read adds what a slot's log says, as `nomad alloc logs` prints it.
func (s Stays) Read(node, slot, log string) {
	for line := range strings.Lines(log) {
		match := logLine.FindStringSubmatch(line)
		if match == nil {
			continue
		}
		at, err := time.Parse(time.RFC3339, match[1])
		if err != nil {
			continue
		}
		id, left := match[2], match[3]
		// A driver that is killed as a lease begins leaves its successor to say so again.
		open := slices.IndexFunc(s[id], func(stay Stay) bool { return stay.Slot == slot && stay.Left == "" })
		if open >= 0 {
			s[id][open].Left = left
		} else if left == "" {
			s[id] = append(s[id], Stay{Node: node, Slot: slot, Began: at})
			slices.SortFunc(s[id], func(a, b Stay) int { return a.Began.Compare(b.Began) })
		}
	}
}
