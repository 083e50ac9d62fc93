package main

import (
	"maps"
	"strings"
	"testing"
)

func TestParsers(t *testing.T) {
	junit := func(cases string) string { return "<testsuites><testsuite>" + cases + "</testsuite></testsuites>" }
	for _, c := range []struct {
		name  string
		parse func([]byte) (results, error)
		input string
		want  results // nil for an error
	}{
		{"pytest", parseJUnit, junit(`<testcase classname="m" name="a"/><testcase classname="m" name="b"><skipped/></testcase>
			<testcase classname="m" name="c"><failure/></testcase><testcase classname="m" name="c"/>
			<testcase classname="" name="module"><error/></testcase>`), results{"m.a": passed, "m.b": skipped, "m.c": failed, "module": failed}},
		{"pytest interrupted", parseJUnit, junit(`<testcase classname="m" name="a"/><testcase time="0.1"/>`), nil},
		{"pytest with no report", parseJUnit, "", nil},
		{"tape", parseTape, "TAP version 13\n# a\nok 1 x\n# a\nnot ok 2 x\nok 3 y\n# SKIP b\n\n1..3\n# tests 3\n", results{"a": passed, "a #2": failed, "b": skipped}},
		{"tape cut short", parseTape, "TAP version 13\n# a\nok 1 x\n", nil},
		{
			"go", parseGoTest, "=== RUN   TestA\n--- FAIL: TestA (0.1s)\n    --- PASS: TestA/b (0.0s)\n--- SKIP: TestC (0.0s)\nFAIL\n",
			results{"TestA": failed, "TestA/b": passed, "TestC": skipped},
		},
		{"go cut short", parseGoTest, "--- PASS: TestA (0.1s)\n", nil},
	} {
		got, err := c.parse([]byte(c.input))
		if (err != nil) != (c.want == nil) || !maps.Equal(got, c.want) {
			t.Errorf("%s: got %v, %v; want %v", c.name, got, err, c.want)
		}
	}
}

func TestReport(t *testing.T) {
	c := comparison{
		suite:   "s",
		host:    results{"same": passed, "listed": passed, "lost": passed},
		sandbox: results{"same": passed, "listed": failed, "extra": skipped},
	}
	var text strings.Builder
	agree, unknown := c.report(&text, "# s lost\ns listed\nother extra\n")
	if agree != 1 || unknown != 2 || !strings.Contains(text.String(), "NEW   lost: passed on the host, absent in the sandbox") {
		t.Errorf("%d agree and %d are unknown; want 1 and 2:\n%s", agree, unknown, &text)
	}
}
