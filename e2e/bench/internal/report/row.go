// Package report turns the benchmark's samples into rows, judges them against their targets, and prints them.
package report

import (
	"fmt"
	"slices"
)

// Unit is what a row's samples count.
type Unit string

// The units. A megabyte is a million bytes.
const (
	Milliseconds       Unit = "ms"
	Microseconds       Unit = "µs"
	Megabytes          Unit = "MB"
	Mebibytes          Unit = "MiB"
	MegabytesPerSecond Unit = "MB/s"
	PerSecond          Unit = "/s"
	PercentOfCore      Unit = "%"
	Count              Unit = ""
)

// Row sets a figure of Paddock's beside a baseline from the same run.
type Row struct {
	Name string    `json:"name"`
	Unit Unit      `json:"unit"`
	Ours []float64 `json:"ours"`
	// Against says what Baseline measured.
	Against  string    `json:"against"`
	Baseline []float64 `json:"baseline"`
	Target   Target    `json:"target,omitzero"`
}

// Target bounds a row's median. The zero Target bounds nothing.
type Target struct {
	Kind  Kind    `json:"kind"`
	Limit float64 `json:"limit"`
}

// Kind says how a Target's limit applies.
type Kind string

// AtMost and AtLeast are in the row's unit. The ratios are multiples of the baseline's median,
// and ExcessAtMost is added to it.
const (
	AtMost       Kind = "at_most"
	AtLeast      Kind = "at_least"
	RatioAtMost  Kind = "ratio_at_most"
	RatioAtLeast Kind = "ratio_at_least"
	ExcessAtMost Kind = "excess_at_most"
)

// Verdict is "met" or "missed", or empty for a row with no target.
func (r Row) Verdict() string {
	var met bool
	switch ours := median(r.Ours); r.Target.Kind {
	case AtMost:
		met = ours <= r.Target.Limit
	case AtLeast:
		met = ours >= r.Target.Limit
	case RatioAtMost:
		met = ours <= r.Target.Limit*median(r.Baseline)
	case RatioAtLeast:
		met = ours >= r.Target.Limit*median(r.Baseline)
	case ExcessAtMost:
		met = ours <= r.Target.Limit+median(r.Baseline)
	default:
		return ""
	}
	if met {
		return "met"
	}
	return "missed"
}

func (r Row) target() string {
	switch r.Target.Kind {
	case AtMost:
		return "≤ " + r.Unit.format(r.Target.Limit)
	case AtLeast:
		return "≥ " + r.Unit.format(r.Target.Limit)
	case RatioAtMost:
		return fmt.Sprintf("≤ %g×", r.Target.Limit)
	case RatioAtLeast:
		return fmt.Sprintf("≥ %g×", r.Target.Limit)
	case ExcessAtMost:
		return "≤ +" + r.Unit.format(r.Target.Limit)
	}
	return ""
}

// Summary is what a table shows of some samples.
type Summary struct {
	Median float64 `json:"median"`
	// P99 is by nearest rank, at the bad end: the long times, but the low rates.
	P99 float64 `json:"p99"`
}

// Summarize needs at least one sample.
func Summarize(samples []float64, unit Unit) Summary {
	sorted := slices.Sorted(slices.Values(samples))
	if unit == MegabytesPerSecond || unit == PerSecond {
		slices.Reverse(sorted)
	}
	return Summary{Median: median(samples), P99: sorted[(99*len(sorted)+99)/100-1]}
}

func median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func (u Unit) format(value float64) string {
	switch {
	case u == Count:
		return fmt.Sprintf("%.0f", value)
	case u == PercentOfCore:
		return fmt.Sprintf("%.3f%%", value)
	case u == PerSecond && value < 100:
		return fmt.Sprintf("%.1f/s", value)
	case u == PerSecond:
		return fmt.Sprintf("%.0f/s", value)
	case value < 100:
		return fmt.Sprintf("%.1f %s", value, u)
	}
	return fmt.Sprintf("%.0f %s", value, u)
}
