package guard

import (
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

// call is one simple command of a shell script.
type call struct {
	// args are as written, without their quotes.
	args []string
	// captured says that the script uses what the command prints, and not just its exit code.
	captured bool
}

func (c call) program() string { return path.Base(c.args[0]) }

// mentions reports whether an argument is a path to a file of that name.
func (c call) mentions(base string) bool {
	return slices.ContainsFunc(c.args, func(arg string) bool { return path.Base(arg) == base })
}

func (c call) switchesUser() bool { return userSwitches.any(c.args...) }

var unquote = strings.NewReplacer(`"`, "", `'`, "")

// parseCalls returns the commands of a script in order, or none if it is no valid script.
func parseCalls(script string) (calls []call) {
	file, err := syntax.NewParser().Parse(strings.NewReader(script), "")
	if err != nil {
		return nil
	}
	var stack []syntax.Node
	syntax.Walk(file, func(node syntax.Node) bool {
		if node == nil {
			stack = stack[:len(stack)-1]
			return true
		}
		stack = append(stack, node)
		if expr, ok := node.(*syntax.CallExpr); ok && len(expr.Args) > 0 {
			c := call{captured: captured(stack)}
			for _, word := range expr.Args {
				c.args = append(c.args, unquote.Replace(script[word.Pos().Offset():word.End().Offset()]))
			}
			calls = append(calls, c)
		}
		return true
	})
	return calls
}

// captured takes the nodes from a script's root down to a command.
func captured(stack []syntax.Node) bool {
	for i, node := range stack {
		switch node := node.(type) {
		case *syntax.CmdSubst, *syntax.ProcSubst:
			return true
		case *syntax.BinaryCmd:
			if (node.Op == syntax.Pipe || node.Op == syntax.PipeAll) && stack[i+1] == syntax.Node(node.X) {
				return true
			}
		case *syntax.Stmt:
			if slices.ContainsFunc(node.Redirs, savesOutput) {
				return true
			}
		}
	}
	return false
}

func savesOutput(r *syntax.Redirect) bool {
	writes := r.Op == syntax.RdrOut || r.Op == syntax.AppOut || r.Op == syntax.RdrAll
	return writes && (r.N == nil || r.N.Value == "1") && r.Word.Lit() != "/dev/null"
}

var (
	shellScript  = regexp.MustCompile(`^#!.*\b(ba|da|z|k|a)?sh\b`)
	userSwitches = setOf("su sudo setpriv runuser gosu su-exec chroot")
	comparisons  = setOf("diff cmp")
)

// entryCalls returns the commands that the verifier runs as its own user: those of Verify, and of the hidden
// shell scripts that Verify calls.
func entryCalls(task Task) []call {
	calls := parseCalls(task.Verify)
	top := slices.Clip(calls)
	for _, name := range slices.Sorted(maps.Keys(task.Hidden)) {
		text := task.Hidden[name]
		runs := func(c call) bool { return c.mentions(path.Base(name)) && !c.switchesUser() }
		if (path.Ext(name) == ".sh" || shellScript.MatchString(text)) && slices.ContainsFunc(top, runs) {
			calls = append(calls, parseCalls(text)...)
		}
	}
	return calls
}

// Answers returns the hidden files that only the verifier's own user needs to read, since all that its entry script
// does with them is to compare them.
func Answers(task Task) []string {
	byBase := map[string][]string{}
	for name := range task.Hidden {
		byBase[path.Base(name)] = append(byBase[path.Base(name)], name)
	}
	compared := map[string]int{}
	for _, c := range entryCalls(task) {
		if !comparisons[c.program()] && (c.program() != "cat" || !c.captured || !saysAnswer(c.args[len(c.args)-1])) {
			continue
		}
		hidden := slices.DeleteFunc(slices.Clone(c.args[1:]), func(arg string) bool { return byBase[path.Base(arg)] == nil })
		for _, arg := range hidden {
			// Of two hidden files that are compared, one is an input that the episode's program changes.
			if len(hidden) == 1 || saysAnswer(arg) {
				compared[path.Base(arg)]++
			}
		}
	}
	var answers []string
	for base, times := range compared {
		if countMentions(task.Text, base) == times {
			answers = append(answers, byBase[base]...)
		}
	}
	slices.Sort(answers)
	return answers
}

func saysAnswer(name string) bool { return answerWords.any(tokens(path.Base(name))...) }

// countMentions counts where a text has a file's name, except in lines that are comments.
func countMentions(text, base string) (count int) {
	for from := 0; ; {
		found := strings.Index(text[from:], base)
		if found < 0 {
			return count
		}
		start := from + found
		from = start + len(base)
		alone := (start == 0 || !inName(rune(text[start-1]))) && (from == len(text) || !inName(rune(text[from])))
		if alone && !strings.HasPrefix(strings.TrimSpace(text[strings.LastIndexByte(text[:start], '\n')+1:start]), "#") {
			count++
		}
	}
}
