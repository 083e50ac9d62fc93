package report_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
)

func TestSummaryTakesTheBadEnd(t *testing.T) {
	var samples []float64
	for i := range 200 {
		samples = append(samples, float64(200-i))
	}
	require.Equal(t, report.Summary{Median: 100.5, P99: 198}, report.Summarize(samples, report.Milliseconds))
	require.Equal(t, report.Summary{Median: 100.5, P99: 3}, report.Summarize(samples, report.MegabytesPerSecond))
	require.Equal(t, report.Summary{Median: 2, P99: 9}, report.Summarize([]float64{9, 1, 2}, report.Milliseconds))
	require.Equal(t, report.Summary{Median: 7, P99: 7}, report.Summarize([]float64{7}, report.Count))
}

func TestVerdictGoesByMedians(t *testing.T) {
	for target, want := range map[report.Target]string{
		{}:                                       "",
		{Kind: report.AtMost, Limit: 10}:         "met",
		{Kind: report.AtMost, Limit: 9}:          "missed",
		{Kind: report.AtLeast, Limit: 10}:        "met",
		{Kind: report.AtLeast, Limit: 11}:        "missed",
		{Kind: report.RatioAtMost, Limit: 0.25}:  "met",
		{Kind: report.RatioAtMost, Limit: 0.2}:   "missed",
		{Kind: report.RatioAtLeast, Limit: 0.25}: "met",
		{Kind: report.RatioAtLeast, Limit: 0.3}:  "missed",
		{Kind: report.ExcessAtMost, Limit: -30}:  "met",
		{Kind: report.ExcessAtMost, Limit: -31}:  "missed",
	} {
		row := report.Row{Ours: []float64{500, 1, 10}, Baseline: []float64{40, 900, 2}, Target: target}
		require.Equal(t, want, row.Verdict(), "%+v", target)
	}
}

func TestEveryFormJudgesOnlyFullRuns(t *testing.T) {
	r := report.Report{Rows: []report.Row{{
		Name: "Exec", Unit: report.Milliseconds, Ours: []float64{5, 15}, Against: "runsc exec", Baseline: []float64{100, 300},
		Target: report.Target{Kind: report.RatioAtMost, Limit: 0.01},
	}}}
	require.Contains(t, r.Markdown(), "| Exec | 2 | 10.0 ms | 15.0 ms | runsc exec | 200 ms | 300 ms | 0.050× | ≤ 0.01× | missed |\n")
	for _, r.Quick = range []bool{false, true} {
		data, err := r.JSON()
		require.NoError(t, err)
		require.True(t, json.Valid(data))
		for _, form := range []string{r.Text(), r.Markdown(), string(data)} {
			if r.Quick {
				require.NotContains(t, form, "missed")
			} else {
				require.Contains(t, form, "missed")
			}
		}
	}
}
