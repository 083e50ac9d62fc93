package guard

import (
	"maps"
	"path"
	"slices"
	"strings"
	"unicode"
)

// Task is what the guard must know about a verifier. Its paths are absolute.
type Task struct {
	Cwd string
	// Path is the verifier's PATH.
	Path []string
	// Env is the verifier's environment as KEY=value, in which the last of a key wins.
	Env []string
	// Shell is the command that runs Verify.
	Shell  []string
	Verify string
	// Hidden has the text of each hidden file, which is empty for a large or binary one.
	Hidden      map[string]string
	ArchiveDirs []string
	MayChange   []string
	// Text is Verify and the text of all hidden files.
	Text string
}

// abs starts a relative name at the verifier's directory.
func (t Task) abs(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", t.Cwd, name)
}

func (t Task) getenv(key string) string {
	for _, pair := range slices.Backward(t.Env) {
		if value, ok := strings.CutPrefix(pair, key+"="); ok {
			return value
		}
	}
	return ""
}

var dataSuffixes = setOf(".txt .in .out .ans .expected .golden .csv .tsv .json .jsonl .log .dat .xml .html .md")

// source is Text without the hidden data, whose words name nothing.
func (t Task) source() string {
	texts := []string{t.Verify}
	for _, name := range slices.Sorted(maps.Keys(t.Hidden)) {
		suffix := path.Ext(name)
		if !dataSuffixes[suffix] && (suffix != "" || !saysAnswer(name)) {
			texts = append(texts, t.Hidden[name])
		}
	}
	return strings.Join(texts, "\n")
}

// TestDirs returns the directories that are the tests' alone: those of archives, and top-level ones such as /tests.
// None holds the verifier's directory, and none lies in another.
func TestDirs(task Task) []string {
	found := set{}
	for _, dir := range task.ArchiveDirs {
		found[path.Clean(dir)] = true
	}
	for name := range task.Hidden {
		top, _, isDir := strings.Cut(name[1:], "/")
		if isDir && (testWords.any(tokens(top)...) || checkWords.any(tokens(top)...) || testDirNames[top] || top == "hidden") {
			found["/"+top] = true
		}
	}
	maps.DeleteFunc(found, func(dir string, _ bool) bool { return within(task.abs("."), dir) })
	var dirs []string
	for _, dir := range found.sorted() {
		if !found.any(upward(dir)[1:]...) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// set is a set of names.
type set map[string]bool

func setOf(names string) set {
	s := set{}
	s.add(strings.Fields(names)...)
	return s
}

func (s set) add(names ...string) {
	for _, name := range names {
		s[name] = true
	}
}

func (s set) any(names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return s[name] })
}

func (s set) sorted() []string { return slices.Sorted(maps.Keys(s)) }

func inName(r rune) bool {
	return unicode.IsLetter(r) || unicode.IsDigit(r) || r == '_' || r == '.' || r == '+' || r == '-'
}

// wordsOf returns the words that a text names: file names, and also their parts between dots and hyphens.
func wordsOf(text string) set {
	words := set{}
	for word := range strings.FieldsFuncSeq(text, func(r rune) bool { return !inName(r) }) {
		if words[word] {
			continue
		}
		words.add(word, strings.TrimRight(word, "."))
		for part := range strings.SplitSeq(word, ".") {
			words.add(part)
			words.add(strings.Split(part, "-")...)
		}
	}
	delete(words, "")
	return words
}

// The words by which a file's name says what the file is for.
var (
	testWords   = setOf("test tests testing runtests unittest unittests")
	checkWords  = setOf("check checks checker verify verifier grade grader grading judge eval evaluate validate")
	answerWords = setOf("expected expect golden answer answers ans want cases")
)

// tokens returns the runs of letters in a name, in lower case.
func tokens(name string) []string {
	return strings.FieldsFunc(strings.ToLower(name), func(r rune) bool { return !unicode.IsLetter(r) })
}

// stem is a file's name up to its first dot.
func stem(base string) string {
	name, _, _ := strings.Cut(base, ".")
	return name
}
