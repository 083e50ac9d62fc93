package guard

import (
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// verifier is what is known of a task's verifier, whatever the episode did.
type verifier struct {
	task     Task
	baseline *Baseline
	base     *tree

	// cwd and hidden are resolved, and hidden is sorted.
	cwd    string
	hidden []string
	// hiddenNames has the last elements of their paths.
	hiddenNames set
	// text is the task's, and that of the baseline's scripts which the verifier calls. words has what it names.
	text  string
	words set
	calls []call

	provided map[string]bool // the answers of provides
	// installs reports whether the text has a command that installs packages.
	installs func() bool
}

func newVerifier(b *Baseline, layers []string, task Task) *verifier {
	v := &verifier{task: task, baseline: b, base: newTree(newTemplate(layers), b.start), hiddenNames: set{}, provided: map[string]bool{}}
	v.cwd = v.base.resolve(task.abs("."))
	for name := range task.Hidden {
		v.hidden = append(v.hidden, v.base.place(name))
		v.hiddenNames.add(path.Base(name))
	}
	slices.Sort(v.hidden)
	v.text = task.source() + "\n" + b.scripts
	v.words = wordsOf(v.text)
	v.calls = append(entryCalls(task), parseCalls(b.scripts)...)
	v.installs = sync.OnceValue(func() bool { return installCommand.MatchString(v.text) })
	return v
}

// named reports whether the verifier mentions a file, by its name or as a module.
func (v *verifier) named(base string) bool { return v.words[base] || v.words[stem(base)] }

// pathDirs returns the verifier's PATH as absolute paths, after what npm or its own text puts before that. A directory
// of the project that it adds is left out, since it is there for the episode's programs, whatever their names.
func (v *verifier) pathDirs() (dirs []string) {
	if v.usesPackageScripts() {
		for _, dir := range v.workDirs() {
			for _, above := range upward(dir) {
				dirs = append(dirs, join(above, "node_modules/.bin"))
			}
		}
	}
	for _, dir := range v.absDirs(v.assigned("PATH")) {
		if !within(dir, v.task.abs(".")) || rootDirs[v.cwd] || strings.Contains(dir, "venv/") || strings.HasSuffix(dir, "/.bin") {
			dirs = append(dirs, dir)
		}
	}
	for _, dir := range v.task.Path {
		dirs = append(dirs, v.task.abs(dir))
	}
	return dirs
}

// workDirs returns the directories in which the verifier runs its commands.
func (v *verifier) workDirs() []string {
	dirs := []string{v.task.abs(".")}
	for _, c := range v.calls {
		if (c.program() == "cd" || c.program() == "pushd") && len(c.args) == 2 && isLiteral(c.args[1]) {
			dirs = append(dirs, v.task.abs(c.args[1]))
		}
	}
	return dirs
}

var assignment = regexp.MustCompile(`\b([A-Z_]*PATH)=["']?([^\s"';&|]+)`)

// assigned returns the values that the verifier's text gives a variable.
func (v *verifier) assigned(key string) (values []string) {
	for line := range strings.Lines(v.text) {
		if !strings.Contains(line, key+"=") {
			continue
		}
		for _, match := range assignment.FindAllStringSubmatch(line, -1) {
			if match[1] == key {
				values = append(values, match[2])
			}
		}
	}
	return values
}

// searchPath returns the directories that the environment or the verifier's text puts in a variable.
func (v *verifier) searchPath(key string) []string {
	return v.absDirs(append(v.assigned(key), v.task.getenv(key)))
}

// absDirs takes lists of directories between colons, and leaves out those that a shell would expand.
func (v *verifier) absDirs(lists []string) (dirs []string) {
	for dir := range strings.SplitSeq(strings.Join(lists, ":"), ":") {
		if dir != "" && isLiteral(dir) {
			dirs = append(dirs, v.task.abs(dir))
		}
	}
	return dirs
}

func isLiteral(word string) bool { return !strings.ContainsAny(word, "$`~*") }

// which returns the baseline's program of that name on PATH, resolved, or "".
func (v *verifier) which(name string) string {
	for _, dir := range v.task.Path {
		program := v.base.resolve(path.Join(v.task.abs(dir), name))
		if v.base.lookup(program).isRegular() {
			return program
		}
	}
	return ""
}
