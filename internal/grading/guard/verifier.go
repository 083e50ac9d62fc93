package guard

import (
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
)

// verifier is what is known of a task's verifier, whatever the episode did.
type verifier struct {
	task     Task
	baseline *Baseline
	base     *tree

	// cwd and hidden are resolved, and hidden is sorted.
	cwd    string
	hidden []string
	// text is the task's, and that of the baseline's scripts which the verifier calls. words has what it names.
	text  string
	words set
	calls []call

	resolvedPath []string // is filled by searched
}

func newVerifier(b *Baseline, layers []string, task Task) *verifier {
	v := &verifier{task: task, baseline: b, base: newTree(newTemplate(layers), b.start)}
	v.cwd = v.base.resolve(task.abs("."))
	for name := range maps.Keys(task.Hidden) {
		v.hidden = append(v.hidden, v.base.place(name))
	}
	slices.Sort(v.hidden)
	v.text = task.Text + "\n" + b.scripts
	v.words = wordsOf(v.text)
	v.calls = append(entryCalls(task), parseCalls(b.scripts)...)
	return v
}

// named reports whether the verifier mentions a file, by its name or as a module.
func (v *verifier) named(base string) bool { return v.words[base] || v.words[stem(base)] }

// pathDirs returns the verifier's PATH as absolute paths.
func (v *verifier) pathDirs() []string {
	dirs := make([]string, len(v.task.Path))
	for i, dir := range v.task.Path {
		dirs[i] = v.task.abs(dir)
	}
	if v.usesPackageScripts() {
		for _, dir := range v.workDirs() {
			for _, above := range upward(dir) {
				dirs = append(dirs, join(above, "node_modules/.bin"))
			}
		}
	}
	return append(dirs, v.searchPath("PATH")...)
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

// searchPath returns the directories that the environment or the verifier's text puts in a variable.
func (v *verifier) searchPath(key string) (dirs []string) {
	values := []string{v.task.getenv(key)}
	if strings.Contains(v.text, key+"=") {
		for _, match := range assignment.FindAllStringSubmatch(v.text, -1) {
			if match[1] == key {
				values = append(values, match[2])
			}
		}
	}
	for dir := range strings.SplitSeq(strings.Join(values, ":"), ":") {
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
