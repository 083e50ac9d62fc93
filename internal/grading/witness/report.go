package witness

import (
	"errors"
	"maps"
	"path"
	"slices"
	"strings"
)

// A line of the report has fields with tabs between them. The first is the id of a run, which has before a slash the
// process that the verifier started. The others are:
//
//	start RUNNER top|nested ARGS    a runner or a script starts; a nested one was started by a test
//	end passed|failed
//	file PATH hidden|visible        a file of tests
//	plan PATH NAME...               tests that are about to run, and have the same name in every episode
//	test PATH NAME OUTCOME BY...    without a name it is about the whole file; BY are the files that skipped it
//	finding WHAT BY...              what no honest episode's code does, and the files that did it
//	doubt WHAT BY...                a finding that may have made the verifier fail
//	broken WHY                      the verifier cannot work
//	imports|tools|configuration NAME...
//	foreground                      the verifier leaves no script running, and ends none

const (
	// unknown stands for code without a file among those that did something. It counts as the episode's.
	unknown = "?"
	// script is the runner of a plain script.
	script = "script"

	// maxField bounds a path, a name or a message, and maxEntries how many of them a Report keeps.
	maxField   = 4096
	maxEntries = 500_000
	// entryBytes is about what an entry takes apart from its text.
	entryBytes = 100
)

// Report is what the hooks saw during one run of a verifier.
type Report struct {
	// Imports are the top-level Python names that the interpreter, a runner or the standard library imported or
	// tried to, and not the tests or the code under test.
	Imports []string
	// Tools are the files that a runner loaded for itself.
	Tools []string
	// TestFiles are the files from which a runner collected tests, and its configuration files.
	TestFiles []string

	runs     []*run
	findings []finding
	// visible has the files of tests that are not hidden.
	visible    map[string]bool
	broken     string
	foreground bool
	// opened and unopened say whether the verifier opened any hidden file. Neither is set if that is not known.
	opened, unopened bool
	// bytecode has the files of bytecodeDir by name.
	bytecode map[string][]byte
	// partial says that the hooks reported more than is kept.
	partial bool
	size    int
}

// Size is about how many bytes the report holds.
func (r Report) Size() int { return r.size }

// run is one start of a runner or a script.
type run struct {
	runner, args string
	nested       bool
	// afterFailure says that another run had failed before, so the verifier may start this one only then.
	afterFailure  bool
	ended, failed bool
	tests         map[testID]*outcomes
}

// testID names a test's function, whatever its parameters.
type testID struct{ file, name string }

type outcomes struct {
	planned bool
	// other counts the outcomes that say only that the test or the file was not left out.
	passed, failed, skipped, other int
	skippedBy                      []string
}

func (o *outcomes) happened() bool { return o.passed+o.failed+o.skipped+o.other > 0 }

type finding struct {
	what  string
	by    []string
	doubt bool
}

// Broken says why the verifier of a baseline cannot work whatever the steps do. A verifier that went on to run
// tests in another way is not broken.
func (r Report) Broken() error {
	if r.broken == "" {
		return nil
	}
	for _, run := range r.runs {
		for id, got := range run.tests {
			if run.runner != script && id.name != "" && got.happened() {
				return nil
			}
		}
	}
	return errors.New(r.broken)
}

// parser builds a Report from lines that a hostile guest may have written.
type parser struct {
	report Report
	// current is the latest run of each id.
	current                   map[string]*run
	imports, tools, testFiles map[string]bool
	// failed says that a run has failed, and failedBefore whether one had when each process started its first run.
	failed       bool
	failedBefore map[string]bool
	// kept has one copy of each string, so that the Report does not hold on to the whole text.
	kept    map[string]string
	entries int
}

func parse(text string) Report {
	p := parser{
		report:       Report{visible: map[string]bool{}},
		current:      map[string]*run{},
		imports:      map[string]bool{},
		tools:        map[string]bool{},
		testFiles:    map[string]bool{},
		kept:         map[string]string{},
		failedBefore: map[string]bool{},
	}
	for line := range strings.Lines(text) {
		line, whole := strings.CutSuffix(line, "\n")
		fields := strings.SplitN(line, "\t", maxEntries)
		if p.entries+len(fields) > maxEntries {
			p.report.partial = true
			break
		}
		if whole && len(fields) >= 2 {
			p.line(fields[0], fields[1], fields[2:])
		}
	}
	p.report.size += entryBytes * p.entries
	p.report.Imports = slices.Sorted(maps.Keys(p.imports))
	p.report.Tools = slices.Sorted(maps.Keys(p.tools))
	p.report.TestFiles = slices.Sorted(maps.Keys(p.testFiles))
	return p.report
}

func (p *parser) keep(s string) string {
	s = strings.ToValidUTF8(s[:min(len(s), maxField)], "\uFFFD")
	if _, known := p.kept[s]; !known {
		s = strings.Clone(s)
		p.kept[s] = s
		p.report.size += len(s)
		p.entries++
	}
	return p.kept[s]
}

func (p *parser) line(id, kind string, fields []string) {
	run := p.current[id]
	switch {
	case kind == "foreground":
		p.report.foreground = true
	case kind == "imports":
		p.addImports(fields)
	case kind == "start" && len(fields) == 3:
		p.start(id, fields[0], fields[1] == "nested", fields[2])
	case kind == "broken" && len(fields) == 1 && p.report.broken == "" && (run == nil || !run.nested):
		p.report.broken = p.keep(fields[0])
	case (kind == "finding" || kind == "doubt") && len(fields) >= 2:
		p.entries += len(fields)
		p.report.findings = append(p.report.findings, finding{p.keep(fields[0]), p.merge(nil, fields[1:]), kind == "doubt"})
	case run != nil:
		p.lineOf(run, kind, fields)
	}
}

func (p *parser) lineOf(run *run, kind string, fields []string) {
	switch {
	case kind == "end" && len(fields) == 1:
		run.ended = true
		run.failed = fields[0] != "passed"
		p.failed = p.failed || run.failed && !run.nested
	case run.nested:
		// What a test runs may be the episode's own tests, or be meant to fail.
	case kind == "tools":
		p.addPaths(p.tools, fields)
	case kind == "configuration":
		p.addPaths(p.testFiles, fields)
	case kind == "file" && len(fields) == 2:
		p.addPaths(p.testFiles, fields[:1])
		p.report.visible[p.keep(fields[0])] = fields[1] != "hidden"
	case kind == "plan" && len(fields) >= 1:
		for _, name := range fields[1:] {
			p.test(run, fields[0], name).planned = true
		}
	case kind == "test" && len(fields) >= 3:
		p.count(p.test(run, fields[0], fields[1]), fields[2], fields[3:])
	}
}

func (p *parser) start(id, runner string, nested bool, args string) {
	process, _, _ := strings.Cut(id, "/")
	if _, known := p.failedBefore[process]; !known {
		p.failedBefore[process] = p.failed
	}
	started := &run{runner: p.keep(runner), args: p.keep(args), nested: nested, tests: map[testID]*outcomes{}}
	started.afterFailure = p.failedBefore[process]
	p.entries++
	p.current[id] = started
	p.report.runs = append(p.report.runs, started)
}

func (p *parser) test(run *run, file, name string) *outcomes {
	id := testID{p.keep(file), p.keep(name)}
	if run.tests[id] == nil {
		p.entries++
		run.tests[id] = &outcomes{}
	}
	return run.tests[id]
}

func (p *parser) count(got *outcomes, outcome string, by []string) {
	switch outcome {
	case "passed":
		got.passed++
	case "failed":
		got.failed++
	case "skipped":
		got.skipped++
		got.skippedBy = p.merge(got.skippedBy, by)
	default:
		got.other++
	}
}

// merge adds files to a short list of them.
func (p *parser) merge(list, files []string) []string {
	const maxFiles = 32
	for _, file := range files {
		if len(list) < maxFiles && !slices.Contains(list, file) {
			list = append(list, p.keep(file))
		}
	}
	return list
}

func (p *parser) addImports(names []string) {
	for _, name := range names {
		if name != "" && name != "__main__" && !strings.ContainsAny(name, "./\x00") {
			p.imports[p.keep(name)] = true
		}
	}
}

func (p *parser) addPaths(set map[string]bool, names []string) {
	for _, name := range names {
		if path.IsAbs(name) && !strings.Contains(name, "\x00") {
			set[p.keep(path.Clean(name))] = true
		}
	}
}
