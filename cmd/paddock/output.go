package main

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"

	"github.com/spf13/cobra"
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
			cells[i] = printable(cell)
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

// printFields is printValue for rows of a name and a value. It leaves out those without a value.
func printFields(cmd *cobra.Command, v any, rows [][]string) error {
	return printValue(cmd, v, slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" }))
}

// printable escapes whatever a terminal would act on instead of showing.
func printable(text string) string {
	var b strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// oneLine makes an error's text fit to print.
func oneLine(text string) string {
	return printable(strings.Join(strings.Fields(text), " "))
}
