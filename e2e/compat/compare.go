package main

import (
	_ "embed"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
)

// knownList has a line "SUITE TEST" for each test that may differ. Its comments match no test.
//
//go:embed known.txt
var knownList string

// comparison is one suite's results on both sides.
type comparison struct {
	suite         string
	host, sandbox results
}

// tests returns the names that either side reported, in order.
func (c comparison) tests() []string {
	all := maps.Clone(c.host)
	maps.Copy(all, c.sandbox)
	return slices.Sorted(maps.Keys(all))
}

// report prints the counts and each test that differs. It returns how many agree, and how many of the others known lacks.
func (c comparison) report(w io.Writer, known string) (agree, unknown int) {
	tests, listed := c.tests(), strings.Split(known, "\n")
	var differences strings.Builder
	both := results{}
	for _, name := range tests {
		if c.host[name] == c.sandbox[name] {
			both[name] = c.host[name]
			continue
		}
		mark := "known"
		if !slices.Contains(listed, c.suite+" "+name) {
			mark = "NEW"
			unknown++
		}
		fmt.Fprintf(&differences, "  %-5s %s: %s on the host, %s in the sandbox\n", mark, name, c.host[name], c.sandbox[name])
	}
	fmt.Fprintf(w, "%s: %s (%d passed, %d skipped and %d failed on both sides)\n%s",
		c.suite, share(len(both), len(tests)), both.count(passed), both.count(skipped), both.count(failed), &differences)
	return len(both), unknown
}

func share(agree, tests int) string {
	return fmt.Sprintf("%d tests, %d agree, %.1f%%", tests, agree, 100*float64(agree)/float64(tests))
}
