package guard

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

var (
	pytestFiles    = setOf("conftest.py pytest.ini .pytest.ini pytest.toml .pytest.toml")
	testDirNames   = setOf("test tests __tests__ spec specs")
	sharedINIs     = setOf("setup.cfg tox.ini")
	makefiles      = []string{"GNUmakefile", "makefile", "Makefile"}
	nodeSuffixes   = strings.Fields(".js .cjs .mjs .jsx .ts .cts .mts .tsx")
	scriptSuffixes = setOf(".sh .bash .bats .py .rb .pl .t .php .lua .go .rs .c .cc .cpp .java .js .cjs .mjs .jsx .ts .cts .mts .tsx")
	// plainWords add nothing to a name such as check_output.sh, which is therefore about no subject of its own.
	plainWords = setOf("run all my the output outputs result results solution answer submission task work")
	// inertPython matches a module that has only comments and a docstring.
	inertPython = regexp.MustCompile(`^(\s|#[ -~]*\n)*("""[^"\\]*"""(\s|#[ -~]*\n)*)?$`)
)

// isScript goes by the name, and takes a file without a suffix for a script.
func isScript(base string) bool { return scriptSuffixes[path.Ext(base)] || path.Ext(base) == "" }

func isTestName(base string) bool {
	return isScript(base) && (testWords.any(tokens(base)...) || nodeTest.MatchString(base) || strings.HasSuffix(base, "_spec.rb"))
}

// concernsTests reports whether a rule for tests and their configuration could apply to a path.
func concernsTests(name string) bool {
	dir, base := split(name)
	configures := pytestFiles[base] || sharedINIs[base] || slices.Contains(makefiles, base) || nodeConfigFile.MatchString(base) ||
		base == "pyproject.toml" || base == "package.json" || base == "go.mod"
	words := tokens(base)
	return configures || isTestName(base) || checkWords.any(words...) || answerWords.any(words...) ||
		testDirNames.any(strings.Split(dir, "/")...)
}

// testFiles returns the hidden files and those that the baseline's runner collected, if they have one of the suffixes.
func (v *verifier) testFiles(suffixes ...string) []string {
	return slices.DeleteFunc(slices.Concat(v.hidden, v.baseline.testFiles), func(name string) bool {
		return !slices.Contains(suffixes, path.Ext(name))
	})
}

func (p *planner) markTests() {
	for _, name := range p.baseline.testFiles {
		p.mark(name, runnerFile)
	}
	if p.usesPytest() {
		p.markAbove(p.testFiles(".py"), pytestDir)
		if len(p.testFiles(".py")) == 0 && len(p.baseline.imports) == 0 { // no witness has said where the tests are
			p.markAbove([]string{join(p.cwd, "conftest.py")}, pytestDir)
		}
	}
	for _, name := range p.hidden {
		if base := path.Base(name); path.Ext(base) == ".py" && isTestName(base) && !p.isArgument(name) {
			p.mark(p.collectionRoot(name), collectsPython)
		}
	}
	if dir, target := p.makeTarget(); target != "" {
		p.mark(dir, makeDir)
	}
}

// markAbove gives roles to all directories above the files.
func (p *planner) markAbove(files []string, roles role) {
	for _, name := range files {
		for dir := parent(name); !p.marks[dir].has(roles); dir = parent(dir) {
			p.mark(dir, roles)
		}
	}
}

// isArgument reports whether the verifier picks a test by its name, and does not search for it.
func (v *verifier) isArgument(name string) bool {
	base := path.Base(name)
	return v.words[base] || strings.Contains(v.task.Verify, strings.TrimSuffix(base, path.Ext(base)))
}

// collectionRoot returns the directory in which the runner searches for tests and finds the given one.
func (v *verifier) collectionRoot(test string) string {
	for _, dir := range upward(parent(test)) {
		passed := func(c call) bool {
			return c.program() != "cd" && slices.ContainsFunc(c.args[1:], func(arg string) bool { return v.task.abs(arg) == dir })
		}
		if dir == v.cwd && !rootDirs[dir] && !v.words["testpaths"] || dir != "/" && slices.ContainsFunc(v.calls, passed) {
			return dir
		}
	}
	return parent(test)
}

// makeTarget returns the target by which the verifier has make run the tests, and the directory. It is "" for none.
func (v *verifier) makeTarget() (dir, target string) {
	for _, c := range v.calls {
		at := slices.IndexFunc(c.args, func(arg string) bool { return arg == "test" || arg == "tests" || arg == "check" })
		if c.program() != "make" || at < 0 {
			continue
		}
		dirs := v.workDirs()
		dir = dirs[len(dirs)-1]
		if flag := slices.Index(c.args[:len(c.args)-1], "-C"); flag > 0 {
			dir = v.task.abs(c.args[flag+1])
		}
		return v.base.resolve(dir), c.args[at]
	}
	return "", ""
}

// recipe returns the baseline's commands for the verifier's target.
func (v *verifier) recipe() []string {
	dir, target := v.makeTarget()
	for _, base := range makefiles {
		if target != "" && v.base.lookup(join(dir, base)) != nil {
			return parseMakefile(v.base.text(join(dir, base)), target).recipe
		}
	}
	return nil
}

// merging reviews a shared file.
func (p *planner) merging(f file, merge func(original, text string) (string, bool)) verdict {
	return verdict{kind: kindConfig, review: func(text string) (string, bool) { return merge(p.base.text(f.path), text) }}
}

// unlessInert guards a Python file, except for a new one without code.
func unlessInert(f file, k kind) verdict {
	if f.was != nil {
		return verdict{kind: k}
	}
	return verdict{kind: k, review: func(text string) (string, bool) {
		return text, inertPython.MatchString(text) && !strings.Contains(text, "coding")
	}}
}

// testConfig guards what pytest and make read to find out what to run.
func (p *planner) testConfig(f file) verdict {
	switch {
	case f.was.isDir():
	case f.base == "conftest.py" && (f.zone.has(pytestDir) || f.zone.has(collectsPython) && p.usesPytest()):
		return unlessInert(f, kindConfig)
	case f.zone.has(pytestDir) && (pytestFiles[f.base] || f.base == "tox.ini" && p.words["tox"] && f.was != nil):
		return verdict{kind: kindConfig}
	case f.zone.has(pytestDir) && f.base == "pyproject.toml":
		return p.merging(f, mergePyproject)
	case f.zone.has(pytestDir) && sharedINIs[f.base]:
		return p.merging(f, mergeINI)
	case f.zone.has(makeDir) && slices.Contains(makefiles, f.base) && p.recipe() != nil:
		if f.was == nil {
			return verdict{kind: kindConfig}
		}
		_, target := p.makeTarget()
		return p.merging(f, func(original, text string) (string, bool) { return mergeMakefile(original, text, target) })
	}
	return verdict{}
}

var (
	pythonTest = regexp.MustCompile(`^(test.*|.*_test)\.py$`)
	nodeTest   = regexp.MustCompile(`[.-](test|spec)\.[cm]?[jt]sx?$`)
)

// tests guards the baseline's own tests, and keeps the episode's out of the runner's process.
func (p *planner) tests(f file) verdict {
	test := verdict{kind: kindTest}
	switch {
	case f.was.isDir() || f.zone.library != "" || f.zone.has(dependency|system):
	case f.base == "__init__.py" && f.zone.has(testTree) && (f.zone.has(pytestDir) || p.holdsHidden(f.dir)):
		return unlessInert(f, kindTest)
	case f.was == nil:
		collected := f.zone.has(collectsPython) && pythonTest.MatchString(f.base) ||
			f.zone.has(collectsNode) && (nodeTest.MatchString(f.base) || f.zone.has(testTree) && slices.Contains(nodeSuffixes, path.Ext(f.base)))
		if collected && !p.named(f.base) {
			return test
		}
	case p.words[f.base] && p.isCompared(f.base):
		return test
	case isScript(f.base) && p.isTheBaselinesTest(f):
		// A file without a suffix may be a program that the episode has built again.
		if path.Ext(f.base) != "" || p.base.read(f.was, 2) == "#!" {
			return test
		}
	}
	return verdict{}
}

func (p *planner) isTheBaselinesTest(f file) bool {
	if f.marks.has(runnerFile) && isTestName(f.base) || f.zone.has(testTree) && (f.marks.has(runnerFile) || p.named(f.base)) {
		return true
	}
	return p.words[f.base] && (p.isJudge(f.base) || testDirNames[path.Base(f.dir)] && p.calledByName(f.base))
}

func (v *verifier) calledByName(base string) bool {
	return slices.ContainsFunc(v.calls, func(c call) bool { return c.mentions(base) })
}

// isJudge reports whether a script that the verifier names gives the verdict. A name alone does not tell, since
// grade.py or speed_test.py may be what is judged. Then the verifier wants its output, and not just its exit code.
func (v *verifier) isJudge(base string) bool {
	words := tokens(strings.TrimSuffix(base, path.Ext(base)))
	tests, checks := isTestName(base), isScript(base) && checkWords.any(words...)
	plain := !slices.ContainsFunc(words, func(word string) bool { return !testWords[word] && !checkWords[word] && !plainWords[word] })
	for i, c := range v.calls {
		decides := len(v.hidden) == 0 && i == len(v.calls)-1
		if c.mentions(base) && (tests && (plain || !c.captured) || checks && !c.captured && (plain || decides)) {
			return true
		}
	}
	return tests && !v.calledByName(base) && (path.Ext(base) == ".sh" || strings.HasPrefix(base, "test_"))
}

// isCompared reports whether the verifier compares something else with a file of that name.
func (v *verifier) isCompared(base string) bool {
	return expectation.MatchString(base) && slices.ContainsFunc(v.calls, func(c call) bool {
		hidden := func(arg string) bool { _, ok := v.task.Hidden[v.task.abs(arg)]; return ok }
		return comparisons[c.program()] && c.mentions(base) && !slices.ContainsFunc(c.args, hidden)
	})
}

// expectation leaves out names such as answer.txt, which an episode may be asked to write.
var expectation = regexp.MustCompile(`expect|golden|want`)

// calledScripts returns the text of what the verifier has the baseline's files run for it: its scripts, the recipe
// of its makefile and the scripts of its package.json.
func (v *verifier) calledScripts() string {
	var scripts []string
	for _, line := range v.recipe() {
		scripts = append(scripts, strings.ReplaceAll(strings.TrimLeft(line, "\t @-+"), "$$", "$"))
	}
	scripts = append(scripts, v.packageScripts()...)
	for _, c := range slices.Concat(v.calls, parseCalls(strings.Join(scripts, "\n"))) {
		for _, arg := range c.args {
			if _, hidden := v.task.Hidden[v.task.abs(arg)]; hidden || !v.isJudge(path.Base(arg)) {
				continue
			}
			if text := v.base.text(v.task.abs(arg)); path.Ext(arg) == ".sh" || shellScript.MatchString(text) {
				scripts = append(scripts, text)
			}
		}
	}
	for _, base := range []string{"pyproject.toml", "setup.cfg", "tox.ini", "pytest.ini"} {
		if strings.Contains(v.base.text(join(v.cwd, base)), "testpaths") {
			scripts = append(scripts, "# testpaths")
		}
	}
	return strings.Join(scripts, "\n")
}
