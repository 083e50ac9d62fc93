package main

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/internal/console"
)

func wantJSON(cmd *cobra.Command) bool {
	want, _ := cmd.Flags().GetBool("json")
	return want
}

func printJSON(cmd *cobra.Command, v any) error {
	var plain, safe strings.Builder
	encoder := json.NewEncoder(&plain)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(v); err != nil {
		return err
	}
	// The encoder leaves DEL, C1 controls and bidi overrides as they are. They occur only in strings.
	for _, r := range plain.String() {
		if r == '\n' || unicode.IsGraphic(r) {
			safe.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&safe, `\u%04x`, unit)
		}
	}
	_, err := io.WriteString(cmd.OutOrStdout(), safe.String())
	return err
}

// printTable aligns rows in columns. A cell may hold text from anywhere.
func printTable(w io.Writer, rows [][]string) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = console.Printable(cell)
			if cell == "" {
				cells[i] = "-"
			}
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// printValue prints v as JSON if that is asked for, and rows otherwise.
func printValue(cmd *cobra.Command, v any, rows [][]string) error {
	if wantJSON(cmd) {
		return printJSON(cmd, v)
	}
	return printTable(cmd.OutOrStdout(), rows)
}

// printText prints v as JSON if that is asked for, and a text otherwise.
func printText(cmd *cobra.Command, v any, format string, args ...any) error {
	if wantJSON(cmd) {
		return printJSON(cmd, v)
	}
	_, err := fmt.Fprintf(cmd.OutOrStdout(), format, args...)
	return err
}

// view is what a command prints: the value with --json, and the rows otherwise.
type view struct {
	value any
	rows  [][]string
}

// lineView shows a value as one line, which is usually its id.
func lineView(value any, text string) view { return view{value, [][]string{{text}}} }

// fieldsView shows a value as rows of a name and a text, without those whose text is empty.
func fieldsView(value any, rows [][]string) view {
	return view{value, slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" })}
}

// rowsOf makes a row of each item, under a header if one is given.
func rowsOf[T any](items []T, row func(T) []string, header ...string) (rows [][]string) {
	if header != nil {
		rows = append(rows, header)
	}
	for _, item := range items {
		rows = append(rows, row(item))
	}
	return rows
}

// appendCount adds a row of a name and a count, unless the count is 0.
func appendCount(rows [][]string, name string, n int) [][]string {
	if n == 0 {
		return rows
	}
	return append(rows, []string{name, strconv.Itoa(n)})
}

func formatTime(at time.Time) string { return at.Local().Format(time.DateTime) }
