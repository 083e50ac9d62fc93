package soak_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/e2e/internal/soak"
)

func TestNullBiasIsFishersExactTest(t *testing.T) {
	// Fisher's lady, who is right about three cups of four.
	report := soak.Report{Zeros: soak.Count{All: 4, Null: 3}, Others: soak.Count{All: 4, Null: 1}}
	require.InDelta(t, 17.0/70, report.NullBias(), 1e-9)
	require.InDelta(t, 1, new(soak.Report).NullBias(), 1e-9)
}

func TestNullsFailARunIfManyOrOnTheZeros(t *testing.T) {
	for name, c := range map[string]struct {
		zeros, others, steps int
		problem              string
	}{
		"none":             {},
		"just under 1%":    {zeros: 30, others: 69, steps: 4},
		"1%":               {zeros: 30, others: 70, problem: "100 of 10000 episodes"},
		"1% of the steps":  {steps: 5, problem: "5 of 500 graded steps"},
		"zeros by chance":  {zeros: 3, others: 1},
		"mostly the zeros": {zeros: 12, others: 5, problem: "should score 0"},
		"only the others":  {others: 40},
	} {
		report := soak.Report{
			Zeros: soak.Count{All: 3000, Null: c.zeros}, Others: soak.Count{All: 7000, Null: c.others},
			Steps: soak.Count{All: 500, Null: c.steps},
		}
		problems := report.NullProblems()
		if c.problem == "" {
			require.Empty(t, problems, name)
			continue
		}
		require.Len(t, problems, 1, name)
		require.Contains(t, problems[0], c.problem, name)
	}
}
