package soak

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// Report is what a run did and found.
type Report struct {
	Seed uint64
	// Took is the whole run, and Worked the part with episodes and faults.
	Took, Worked time.Duration
	Rounds       int
	// Faults counts them by kind.
	Faults map[string]int

	Episodes, Retries, Nulls, WrongRewards int
	// SecretCalls reached the upstream server with the secret from Vault.
	SecretCalls int
	// Leases were granted, on Slots, and made a history of Operations.
	Leases, Slots, Operations int
	// Moves are those of all leases, and MovedCanaries those that are known to have kept a file and a process.
	Moves, MovedCanaries int
	LostLeases           int
	// SlowestLoss is the longest time from cutting a node off to node_lost.
	SlowestLoss time.Duration
	Memory      []Memory

	// Problems has a line for each broken promise.
	Problems []string
}

func (r *Report) String() string {
	var text strings.Builder
	row := func(name, format string, args ...any) {
		fmt.Fprintf(&text, "%-10s %s\n", name, fmt.Sprintf(format, args...))
	}
	var faults []string
	for _, kind := range slices.Sorted(maps.Keys(r.Faults)) {
		faults = append(faults, fmt.Sprintf("%s %d", kind, r.Faults[kind]))
	}
	row("Seed", "%d", r.Seed)
	row("Time", "%s, with episodes and faults for %s", r.Took.Round(time.Second), r.Worked.Round(time.Second))
	row("Faults", "%s", strings.Join(faults, ", "))
	row("Episodes", "%d, with %d wrong rewards, %d nulls and %d retries; %d calls used the secret",
		r.Episodes, r.WrongRewards, r.Nulls, r.Retries, r.SecretCalls)
	row("History", "%d operations of %d leases on %d slots", r.Operations, r.Leases, r.Slots)
	row("Leases", "%d moved; %d lost, at most %.1f s after their node was cut off", r.Moves, r.LostLeases, r.SlowestLoss.Seconds())
	for _, m := range r.Memory {
		row("Memory", "%s: a floor of %.1f MiB in the second quarter and %.1f in the last, and a peak of %.1f", m.Name, m.Early, m.Late, m.Peak)
	}
	row("Problems", "%d", len(r.Problems))
	for _, problem := range r.Problems {
		row("", "%s", problem)
	}
	return text.String()
}
