package report

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"
)

const jsonVersion = 1

// Report is the outcome of one run.
type Report struct {
	Machine Machine
	// Quick runs are too small to measure anything, so their rows get no verdict.
	Quick bool
	Rows  []Row
}

func (r Report) verdict(row Row) string {
	if r.Quick {
		return ""
	}
	return row.Verdict()
}

func (r Report) cells() [][]string {
	lines := [][]string{{"Measure", "n", "Paddock", "p99", "Baseline", "Its median", "Its p99", "Ratio", "Target", "Result"}}
	for _, row := range r.Rows {
		ours, baseline := Summarize(row.Ours, row.Unit), Summarize(row.Baseline, row.Unit)
		oursTail, baselineTail := "", ""
		if len(row.Ours) > 1 {
			oursTail, baselineTail = row.Unit.format(ours.P99), row.Unit.format(baseline.P99)
		}
		lines = append(lines, []string{
			row.Name, strconv.Itoa(len(row.Ours)), row.Unit.format(ours.Median), oursTail,
			row.Against, row.Unit.format(baseline.Median), baselineTail,
			fmt.Sprintf("%.3f×", ours.Median/baseline.Median), row.target(), r.verdict(row),
		})
	}
	return lines
}

func (r Report) heading() string {
	heading := r.Machine.String() + "\n\n"
	if r.Quick {
		heading += "A quick run only shows that the scenarios work. Its figures mean nothing.\n\n"
	}
	return heading
}

// Text is a table for a terminal.
func (r Report) Text() string {
	var text strings.Builder
	text.WriteString(r.heading())
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, line := range r.cells() {
		_, _ = fmt.Fprintln(table, strings.Join(line, "\t")) // a Builder cannot fail
	}
	_ = table.Flush()
	return text.String()
}

// Markdown is the table of docs/reference/performance.md.
func (r Report) Markdown() string {
	var text strings.Builder
	text.WriteString(r.heading())
	for i, line := range r.cells() {
		text.WriteString("| " + strings.Join(line, " | ") + " |\n")
		if i == 0 {
			text.WriteString("|---|--:|--:|--:|---|--:|--:|--:|---|---|\n")
		}
	}
	return text.String()
}

// JSON holds every sample, in the order taken, with what the tables show of them.
func (r Report) JSON() ([]byte, error) {
	type judged struct {
		Row
		OursSummary     Summary `json:"ours_summary"`
		BaselineSummary Summary `json:"baseline_summary"`
		Verdict         string  `json:"verdict,omitempty"`
	}
	rows := []judged{}
	for _, row := range r.Rows {
		rows = append(rows, judged{row, Summarize(row.Ours, row.Unit), Summarize(row.Baseline, row.Unit), r.verdict(row)})
	}
	data, err := json.MarshalIndent(map[string]any{"version": jsonVersion, "machine": r.Machine, "quick": r.Quick, "rows": rows}, "", "  ")
	return append(data, '\n'), err
}
