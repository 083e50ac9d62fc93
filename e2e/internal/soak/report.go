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

	// Zeros are the episodes that should score 0, and Others the rest. Steps are those that were graded one by one.
	Zeros, Others, Steps Count
	// Copied are those of the episodes that were to be graded in a copy.
	Copied Count
	// Kinds has the episodes again, by kind.
	Kinds map[string]Count
	// Retries counts them by cause.
	Retries map[string]int

	Pauses, PausesPastWatchdog int
	LongestPause               time.Duration
	Load                       Load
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

// Episodes counts those that have ended.
func (r *Report) Episodes() Count { return r.Zeros.plus(r.Others) }

func (r *Report) count(p *play, own, steps Count) {
	if p.reward == 0 {
		r.Zeros = r.Zeros.plus(own)
	} else {
		r.Others = r.Others.plus(own)
	}
	if p.inCopy() {
		r.Copied = r.Copied.plus(own)
	}
	r.Steps = r.Steps.plus(steps)
	r.Kinds[p.kind] = r.Kinds[p.kind].plus(own)
	for _, retry := range p.retried {
		r.Retries[causeOf(retry.why)]++
	}
}

// table is the text of a report.
type table struct{ strings.Builder }

func (t *table) row(name, format string, args ...any) {
	fmt.Fprintf(t, "%-10s %s\n", name, fmt.Sprintf(format, args...))
}

// figures are the rows that mean something while a run is under way.
func (r *Report) figures() string {
	var t table
	t.row("Episodes", "%s; %.1f a second", r.Episodes(), float64(r.Episodes().All)/max(r.Worked.Seconds(), 1))
	t.row("  worth 0", "%s", r.Zeros)
	t.row("  others", "%s", r.Others)
	t.row("  copied", "%s", r.Copied)
	t.row("Null bias", "p = %.2g by Fisher's exact test, one-sided; under %v fails", r.NullBias(), significance)
	t.row("Steps", "%s", r.Steps)
	retries := 0
	for _, n := range r.Retries {
		retries += n
	}
	t.row("Retries", "%d", retries)
	for _, cause := range slices.Sorted(maps.Keys(r.Retries)) {
		t.row("", "%5d %s", r.Retries[cause], cause)
	}
	t.row("Pauses", "%d of up to %.0f s; %d outlasted the watchdog", r.Pauses, r.LongestPause.Seconds(), r.PausesPastWatchdog)
	t.row("Load", "%s", r.Load)
	var faults []string
	for _, kind := range slices.Sorted(maps.Keys(r.Faults)) {
		faults = append(faults, fmt.Sprintf("%s %d", kind, r.Faults[kind]))
	}
	t.row("Faults", "%s", strings.Join(faults, ", "))
	return t.String()
}

func (r *Report) String() string {
	var t table
	t.row("Seed", "%d", r.Seed)
	t.row("Time", "%s, with episodes and faults for %s", r.Took.Round(time.Second), r.Worked.Round(time.Second))
	t.WriteString(r.figures())
	for _, kind := range slices.Sorted(maps.Keys(r.Kinds)) {
		t.row("Kind", "%-20s %s", kind, r.Kinds[kind])
	}
	t.row("Secret", "%d calls used it", r.SecretCalls)
	t.row("History", "%d operations of %d leases on %d slots", r.Operations, r.Leases, r.Slots)
	t.row("Leases", "%d moved; %d lost, at most %.1f s after their node was cut off", r.Moves, r.LostLeases, r.SlowestLoss.Seconds())
	for _, m := range r.Memory {
		t.row("Memory", "%s: a floor of %.1f MiB in the second quarter and %.1f in the last, and a peak of %.1f", m.Name, m.Early, m.Late, m.Peak)
	}
	t.row("Problems", "%d", len(r.Problems))
	for _, problem := range r.Problems {
		t.row("", "%s", problem)
	}
	return t.String()
}
