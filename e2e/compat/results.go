package main

import (
	"encoding/xml"
	"fmt"
	"regexp"
	"strings"
)

// outcome is how a test ended. The zero value is that of a test that one side never reported.
type outcome int

const (
	absent outcome = iota
	passed
	skipped
	failed
)

func (o outcome) String() string { return [...]string{"absent", "passed", "skipped", "failed"}[o] }

// results has the outcome of each test by its name.
type results map[string]outcome

// note keeps the worst outcome of a test that is reported more than once, as for its body and its teardown.
func (r results) note(name string, o outcome) { r[name] = max(r[name], o) }

func (r results) count(o outcome) (n int) {
	for _, other := range r {
		if other == o {
			n++
		}
	}
	return n
}

// parseJUnit reads the report of pytest, in which an expected failure counts as skipped.
func parseJUnit(data []byte) (results, error) {
	var report struct {
		Cases []struct {
			Class   string    `xml:"classname,attr"`
			Name    string    `xml:"name,attr"`
			Failure *struct{} `xml:"failure"`
			Error   *struct{} `xml:"error"`
			Skipped *struct{} `xml:"skipped"`
		} `xml:"testsuite>testcase"`
	}
	if err := xml.Unmarshal(data, &report); err != nil {
		return nil, fmt.Errorf("read pytest's report: %w", err)
	}
	found := results{}
	for _, c := range report.Cases {
		name := strings.TrimPrefix(c.Class+"."+c.Name, ".")
		switch {
		case name == "":
			// This is how pytest reports the test in which it was interrupted.
			return nil, fmt.Errorf("pytest stopped after %d tests", len(found))
		case c.Failure != nil || c.Error != nil:
			found.note(name, failed)
		case c.Skipped != nil:
			found.note(name, skipped)
		default:
			found.note(name, passed)
		}
	}
	return found, nil
}

// parseTape reads one or more runs of tape. A comment names a test, and each assertion has a line below it.
// Tests in different files may have one name, and so a repeated name gets a number.
func parseTape(data []byte) (results, error) {
	found, seen := results{}, map[string]int{}
	var name string
	var unfinished int
	for line := range strings.SplitSeq(string(data), "\n") {
		switch {
		case strings.HasPrefix(line, "TAP version "):
			unfinished++
		case strings.HasPrefix(line, "1.."):
			unfinished--
		case strings.HasPrefix(line, "# "):
			title, skip := strings.CutPrefix(line[len("# "):], "SKIP ")
			name = title
			seen[title]++
			if seen[title] > 1 {
				name = fmt.Sprintf("%s #%d", title, seen[title])
			}
			if skip {
				found.note(name, skipped)
			}
		case strings.HasPrefix(line, "ok "):
			found.note(name, passed)
		case strings.HasPrefix(line, "not ok "):
			found.note(name, failed)
		}
	}
	if unfinished > 0 {
		return nil, fmt.Errorf("%d of tape's runs stopped with no total", unfinished)
	}
	return found, nil
}

var (
	goTestLine = regexp.MustCompile(`(?m)^ *--- (PASS|SKIP|FAIL): (\S+) \(`)
	goTestEnd  = regexp.MustCompile(`(?m)^(PASS|FAIL)$`)
	goOutcomes = map[string]outcome{"PASS": passed, "SKIP": skipped, "FAIL": failed}
)

// parseGoTest reads the output of -test.v. A test and each of its subtests count.
func parseGoTest(data []byte) (results, error) {
	found := results{}
	for _, match := range goTestLine.FindAllStringSubmatch(string(data), -1) {
		found.note(match[2], goOutcomes[match[1]])
	}
	if !goTestEnd.Match(data) {
		return nil, fmt.Errorf("the test binary stopped after %d tests, with no verdict", len(found))
	}
	return found, nil
}
