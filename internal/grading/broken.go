package grading

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/grading/guard"
)

// Nearly every verifier fails without steps, and many do so for want of a program that the episode is to make. So a
// verifier counts as broken only by a complaint about something that is its own: a test runner, the one program that
// it consists of, or a hidden file.

var (
	// missingProgram matches the words of bash, dash, BusyBox, env and python -m.
	missingProgram = regexp.MustCompile(`(?m)(?:: ([\w.+-]+): (?:command )?not found|env: ['‘]?([\w.+-]+)['’]?: No such file or directory|python[\d.]*: No module named '?([\w.]+)'?)\r?$`)
	// unusableFile matches a script that cannot be found, started or parsed.
	unusableFile = regexp.MustCompile(`(?m)(?:\w*sh: (?:line \d+: |\d+: )?(/\S+): (?:No such file or directory|not found|Permission denied|cannot execute|\S+ bad interpreter)|` +
		`(?:can't open file '|cannot open |Cannot find module ')(/[^\s':]+)|^(/\S+): (?:line )?\d+: (?:[Ss]yntax error[: ] ?(?:near|[Uu]n|"|end)|unexpected EOF)).*`)
	// unparsedCommand matches a shell's complaint about the text of verify itself.
	unparsedCommand = regexp.MustCompile(`(?m)^(?:bash|sh): (?:-c: |eval: )?(?:line )?\d+: (?:[Ss]yntax error|unexpected EOF).*`)
)

// verifierTools are programs that verifiers run tests or compare results with.
var verifierTools = strings.Fields(`bash python python3 pytest unittest tox nose2 uv uvx pip pip3 node npm npx jest mocha
	vitest cargo make cmake ctest gradle rspec bats diff grep curl`)

// complaint is a line of a baseline's output that shows its verifier to be broken.
type complaint struct {
	line, advice string
}

func (c complaint) madeBy(o outcome) bool {
	return c.line != "" && strings.Contains(o.output(), c.line)
}

// complaintOf returns the zero value if the output of a baseline has no such line.
func (t *Task) complaintOf(o outcome) complaint {
	output := o.output()
	for _, match := range missingProgram.FindAllStringSubmatch(output, -1) {
		if name := strings.Join(match[1:], ""); t.needsProgram(name) {
			return complaint{match[0], fmt.Sprintf("; if the episode is to provide %s, name its path in may_change", name)}
		}
	}
	for _, match := range unusableFile.FindAllStringSubmatch(output, -1) {
		if t.ownsFile(strings.Join(match[1:], "")) {
			return complaint{match[0], "; check the script's path, mode, first line and line endings"}
		}
	}
	if code := o.result.ExitCode; code != nil && *code == 2 {
		return complaint{line: unparsedCommand.FindString(o.result.Stderr)}
	}
	return complaint{}
}

// needsProgram reports whether a missing program is one of the verifier's own, and not the episode's to make.
func (t *Task) needsProgram(name string) bool {
	if slices.ContainsFunc(t.guarded.MayChange, func(allowed string) bool { return path.Base(allowed) == name }) {
		return false
	}
	resembles := func(tool string) bool { return name == tool || len(tool) >= 4 && oneSlipApart(name, tool) }
	// A command that goes on to check the program's work is a test of that program.
	script := strings.TrimSpace(t.command.Script)
	isWholeVerifier := !t.hasCases() && strings.Fields(script)[0] == name && !strings.ContainsAny(script, "|&;>\n")
	return isWholeVerifier || slices.ContainsFunc(verifierTools, resembles)
}

func (t *Task) ownsFile(name string) bool {
	_, hidden := t.guarded.Hidden[name]
	return hidden || slices.ContainsFunc(guard.TestDirs(t.guarded), func(dir string) bool { return within(name, dir) })
}

func within(name, dir string) bool { return strings.HasPrefix(name, dir+"/") }

// oneSlipApart reports whether a and b differ by one letter, or by two that have changed places.
func oneSlipApart(a, b string) bool {
	for a != "" && b != "" && a[0] == b[0] {
		a, b = a[1:], b[1:]
	}
	for a != "" && b != "" && a[len(a)-1] == b[len(b)-1] {
		a, b = a[:len(a)-1], b[:len(b)-1]
	}
	swapped := len(a) == 2 && len(b) == 2 && a[0] == b[1] && a[1] == b[0]
	return swapped || len(a) <= 1 && len(b) <= 1
}

// junkOf returns why a baseline's verifier can give no valid reward, or nil. One that failed, or left its file blank,
// may only have lacked the episode's work. One that names a reward file and wrote none may keep it for a success.
func (t *Task) junkOf(o outcome) error {
	grade := score(t.request, t.anySource(), o)
	if grade.Status != api.GradeInvalidReward || !o.succeeded() {
		return nil
	}
	written := o.written()
	if len(written) == 0 && len(t.namedRewardFiles()) > 0 || len(written) > 0 && strings.TrimSpace(o.logs[written[0]]) == "" {
		return nil
	}
	return errors.New(*grade.Error)
}

// brokenBy returns why a task is to blame for an episode that has earned nothing, or nil. The episode must have
// failed just as the baseline did. So a policy cannot bring this about, and one that mends the fault is graded.
func (b *Baseline) brokenBy(grade api.Grade, o outcome, runnerFailed bool) error {
	switch {
	case b.complaint.madeBy(o) && !b.complaintHarmless.Load():
		return fmt.Errorf("it says %.300q%s", strings.TrimLeft(b.complaint.line, ": "), b.complaint.advice)
	case b.junk != nil && grade.Status == api.GradeInvalidReward:
		return b.junk
	case runnerFailed:
		return b.report.Broken()
	default:
		return nil
	}
}
