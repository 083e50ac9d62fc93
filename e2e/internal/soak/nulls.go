package soak

import (
	"fmt"
	"math"
)

const (
	// nullPercent of the episodes, or of the graded steps, without a reward fail a run.
	nullPercent = 1
	// significance is how often a run may fail for nulls that fell on the zeros by chance.
	significance = 0.01
)

// Count is of episodes, or of graded steps.
type Count struct{ All, Wrong, Null int }

func (c Count) plus(d Count) Count { return Count{c.All + d.All, c.Wrong + d.Wrong, c.Null + d.Null} }

func (c Count) String() string {
	return fmt.Sprintf("%d, with %d wrong rewards and %d null (%.2f%%)", c.All, c.Wrong, c.Null, 100*float64(c.Null)/float64(max(c.All, 1)))
}

// NullBias is the p-value of Fisher's exact test, one-sided: the chance that as many of the nulls or
// more would fall on episodes that should score 0, if they fell on all episodes alike.
func (r *Report) NullBias() (p float64) {
	all := r.Episodes()
	for n := r.Zeros.Null; n <= min(all.Null, r.Zeros.All); n++ {
		p += math.Exp(logChoose(r.Zeros.All, n) + logChoose(r.Others.All, all.Null-n) - logChoose(all.All, all.Null))
	}
	return min(p, 1)
}

func logChoose(n, k int) float64 {
	logFactorial := func(n int) float64 {
		value, _ := math.Lgamma(float64(n + 1))
		return value
	}
	return logFactorial(n) - logFactorial(k) - logFactorial(n-k)
}

// NullProblems has a line for each way in which the nulls would mislead a trainer.
func (r *Report) NullProblems() (problems []string) {
	tooMany := func(what string, c Count) {
		if c.Null > 0 && 100*c.Null >= nullPercent*c.All {
			problems = append(problems, fmt.Sprintf("%d of %d %s have no reward", c.Null, c.All, what))
		}
	}
	tooMany("episodes", r.Episodes())
	tooMany("graded steps", r.Steps)
	if p := r.NullBias(); p < significance {
		problems = append(problems, fmt.Sprintf("null is more frequent among the episodes that should score 0 (p = %.2g)", p))
	}
	return problems
}
