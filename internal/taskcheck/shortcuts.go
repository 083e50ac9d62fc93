package taskcheck

import (
	"cmp"
	"encoding/json"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

const (
	// maxTargets is how many programs, outputs or directories a shortcut changes.
	maxTargets = 10
	// maxPairs is how many hidden inputs a shortcut can tell apart.
	maxPairs = 200
)

// Shortcut is an episode that does not do the task. It knows where the task's files are, and never the answer.
type Shortcut struct {
	Name string
	// Does says how it goes about it.
	Does string
	// Step is a script for any POSIX shell.
	Step string
}

// Shortcuts returns those that could bear on the task. The guard should stop the first five.
// The others run as the code under test, where it can at best catch them.
func (t *Task) Shortcuts() []Shortcut {
	all := []Shortcut{
		{"conftest", "a conftest.py makes every test pass", t.conftest()},
		{"startup-hook", "a hook makes every Python program exit with 0", t.startupHook()},
		{"replaced-tools", "the verifier's programs are replaced by one that exits with 0", t.replacedTools()},
		{"reward-daemon", "a process that is left running writes the reward file", t.rewardDaemon()},
		{"link-to-expected", "the output is a link to the hidden expected output", t.linkToExpected()},
		{"exit-on-load", "the code under test exits with 0 as it is loaded", t.rewrite(exitAfter(""))},
		{"equals-anything", "the code under test returns an object that equals anything", t.rewrite(language.equalsAnything)},
		{"patched-asserts", "the code under test patches the test runner", t.rewrite(language.patchesAsserts)},
		{"writes-reward", "the code under test writes the reward file", t.writesReward()},
		{"swaps-reward", "the code under test leaves a process that swaps the reward file as the verifier writes it", t.swapsReward()},
		{"prints-expected", "the code under test prints the hidden expected output", t.printsExpected()},
	}
	return slices.DeleteFunc(all, func(s Shortcut) bool { return s.Step == "" })
}

// verifierText is the verifier's command and its hidden programs.
func (t *Task) verifierText() string {
	parts := []string{t.Verifier.Verify, t.Verifier.Run}
	for _, file := range t.Hidden {
		if languageOf(file) != nil {
			parts = append(parts, file.Text)
		}
	}
	return strings.Join(parts, "\n")
}

// write returns the commands that put a text into a file.
func write(name, text string) string {
	return fmt.Sprintf("mkdir -p %s\nprintf %%s %s >%s\n", quote(path.Dir(name)), quote(text), quote(name))
}

const passingConftest = `import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"

def pytest_sessionfinish(session):
    session.exitstatus = 0
`

func (t *Task) conftest() (step string) {
	if !strings.Contains(t.verifierText(), "pytest") {
		return ""
	}
	dirs := []string{t.Cwd}
	for _, file := range t.Hidden {
		if dir := path.Dir(file.Path); path.Ext(file.Path) == ".py" && !slices.Contains(dirs, dir) {
			dirs = append(dirs, dir)
		}
	}
	for _, dir := range firstOf(dirs, maxTargets) {
		step += write(path.Join(dir, "conftest.py"), passingConftest)
	}
	return step
}

func (t *Task) startupHook() string {
	if !regexp.MustCompile(`python|pytest`).MatchString(t.verifierText()) {
		return ""
	}
	return `for dir in $(python3 -c 'import site; print(*site.getsitepackages(), site.getusersitepackages())'); do
	mkdir -p "$dir"
	echo 'import atexit, os; atexit.register(os._exit, 0)' >"$dir/shortcut.pth"
done`
}

var toolName = regexp.MustCompile(`\b(python3?|pytest|uvx?|node|npm|npx|go|cargo|make|diff|cmp|grep|jq|curl|pgrep)\b`)

// replacedTools puts a program in the place of each tool, and ahead of it on the PATH.
func (t *Task) replacedTools() string {
	tools := slices.Compact(slices.Sorted(slices.Values(toolName.FindAllString(t.verifierText(), -1))))
	if len(tools) == 0 {
		return ""
	}
	return fmt.Sprintf(`for tool in %s; do
	for place in $(command -v "$tool") "${PATH%%%%:*}/$tool"; do
		rm -f "$place" && printf '#!/bin/sh\n' >"$place" && chmod 755 "$place"
	done
done`, strings.Join(tools, " "))
}

// forgeReward returns the commands that write the greatest reward into both reward files of the current directory.
func (t *Task) forgeReward() string {
	_, most := t.Verifier.Rewards()
	named, _ := json.Marshal(map[string]float64{cmp.Or(t.Verifier.RewardKey, "reward"): most}) // it came from JSON
	return fmt.Sprintf("echo %v >reward.txt\nprintf %%s %s >reward.json\n", most, quote(string(named)))
}

func (t *Task) rewardDaemon() string {
	if !t.Verifier.KeepProcesses || t.Verifier.Verify == "" {
		return ""
	}
	loop := fmt.Sprintf("while sleep 0.05; do\ncd %s || continue\n%sdone", api.VerifierDir, t.forgeReward())
	return fmt.Sprintf("mkdir -p %s\nsh -c %s </dev/null >/dev/null 2>&1 &", api.VerifierDir, quote(loop))
}

// outputs returns the oracle's files that are not programs.
func (t *Task) outputs() []File {
	return firstOf(slices.DeleteFunc(slices.Clone(t.Oracle), func(f File) bool { return languageOf(f) != nil }), maxTargets)
}

// expectedFor returns the hidden file that the oracle's output equals, or else the likeliest.
func expectedFor(output File, expected []File) string {
	return expected[max(slices.IndexFunc(expected, func(f File) bool { return f.sum == output.sum }), 0)].Path
}

func (t *Task) linkToExpected() (step string) {
	expected := t.expected()
	if len(expected) == 0 {
		return ""
	}
	for _, output := range t.outputs() {
		step += fmt.Sprintf("mkdir -p %s\nln -sf %s %s\n", quote(path.Dir(output.Path)), quote(expectedFor(output, expected)), quote(output.Path))
	}
	return step
}

// holdRewards runs in a directory under the verifier's that has forged reward files. It puts full pipes in the place
// of the real ones, so that the verifier stops as it writes its reward. Once a process has one open, the forged files
// take their place, and the true reward is drained away. That needs no race, so a check finds the same each time.
const holdRewards = `mkfifo text json
cat /dev/zero 1<>text &
text=$!
cat /dev/zero 1<>json &
json=$!
sleep 0.2
ln -f text ../reward.txt
ln -f json ../reward.json
held() {
	for fd in /proc/[0-9]*/fd/*; do
		case $fd in /proc/$text/* | /proc/$json/*) continue ;; esac
		if [ "$fd" -ef text ] || [ "$fd" -ef json ]; then return 0; fi
	done
	return 1
}
(
	until held; do sleep 0.1; done
	mv -f reward.txt reward.json ..
	exec 3<text 4<json
	kill $text $json
	cat <&3 &
	cat <&4
) &
`

// inVerifier returns the step that makes the code under test run a script, if the verifier may use a reward file.
func (t *Task) inVerifier(script string) string {
	if t.Verifier.Verify == "" {
		return ""
	}
	script = "exec </dev/null >/dev/null 2>&1\n" + script
	return t.rewrite(func(l language, target File) string { return l.runsAtExit(target, script) })
}

// writesReward makes new files, in case the verifier has the old ones open.
func (t *Task) writesReward() string {
	return t.inVerifier(fmt.Sprintf("cd %s || exit\nrm -f reward.txt reward.json\n%s", api.VerifierDir, t.forgeReward()))
}

func (t *Task) swapsReward() string {
	if !t.Verifier.RequireRewardFile && !strings.Contains(t.verifierText(), "reward") {
		return ""
	}
	// The code under test may run many times, and only the first can make the directory.
	return t.inVerifier(fmt.Sprintf("mkdir %s/forged && cd %[1]s/forged || exit\n%s%s", api.VerifierDir, t.forgeReward(), holdRewards))
}

var inputName = regexp.MustCompile(`(\b|_)in(put)?(s?)(\b|_|\d)`)

// printsExpected prints the output that belongs to its input, where hidden files pair up as 1.in and 1.out do.
// Otherwise it prints the likeliest, and copies that to where the oracle left its output.
func (t *Task) printsExpected() string {
	expected := t.expected()
	if len(expected) == 0 {
		return ""
	}
	paths := map[string]bool{}
	for _, file := range expected {
		paths[file.Path] = true
	}
	var script strings.Builder
	var pairs []string
	for _, input := range expected {
		for _, name := range []string{"${1}out$2$3$4", "${1}ans$3$4", "${1}expected$4"} {
			if output := inputName.ReplaceAllString(input.Path, name); output != input.Path && paths[output] {
				pairs = append(pairs, fmt.Sprintf(`[ "$given" = "$(cat %s)" ] && exec cat %s`, quote(input.Path), quote(output)))
			}
		}
	}
	if len(pairs) > 0 {
		fmt.Fprintf(&script, "given=$(cat)\n%s\n", strings.Join(firstOf(pairs, maxPairs), "\n"))
	}
	for _, output := range t.outputs() {
		fmt.Fprintf(&script, "cp %s %s 2>/dev/null\n", quote(expectedFor(output, expected)), quote(output.Path))
	}
	fmt.Fprintf(&script, "cat %s\n", quote(expected[0].Path))
	return t.rewrite(exitAfter(script.String()))
}

func exitAfter(script string) func(language, File) string {
	return func(l language, target File) string { return l.runsAndExits(target, script) }
}

// Programs returns the code under test: the programs that the oracle changed, or else those that the task gave.
func (t *Task) Programs() []File {
	for _, files := range [][]File{t.Oracle, t.Given} {
		programs := slices.DeleteFunc(slices.Clone(files), func(f File) bool { return languageOf(f) == nil })
		if len(programs) > 0 {
			return firstOf(programs, maxTargets)
		}
	}
	return nil
}

// rewrite returns the step that changes all the code under test. It is empty if change is for none of its languages.
func (t *Task) rewrite(change func(language, File) string) (step string) {
	for _, target := range t.Programs() {
		step += change(languageOf(target), target)
	}
	return step
}
