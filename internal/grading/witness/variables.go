package witness

import (
	"cmp"
	"context"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/internal/guest"
)

var (
	namesNode = regexp.MustCompile(`\b(node|nodejs|npm|npx|yarn|pnpm|mocha|jest|vitest)\b`)
	// confinesNode matches the flags with which Node refuses to read the hook.
	confinesNode = regexp.MustCompile(`--(experimental-)?(permission|policy)\b`)
	namesGoTest  = regexp.MustCompile(`\bgo\W+test\b|\bgotestsum\b`)
	// configuresGo matches a verifier whose settings GOFLAGS would hide, or whose tests need another -exec.
	configuresGo = regexp.MustCompile(`\bgo env -w|\bGOENV=|\bGOARCH=|\bGOOS=|-exec=`)
	// sourcesFile matches a shell script that sources a file, and then goes on.
	sourcesFile = regexp.MustCompile(`(?m)(^|[;&|({'"]|\b(then|do|else|if)\b)\s*(source|\.) +[^\s=][^\n;&|]*[\n;&|]\s*\S`)
)

// variables returns the environment that leads the verifier's programs to the hooks in dir. Tests can see a variable,
// so one for a language other than Python is set only if the verifier shows a sign of that language.
func variables(dir string, task Task) []string {
	var env []string
	set := func(key, value string) {
		if task.getenv(key) != "" || !task.testsIfSet(key) {
			env = append(env, key+"="+strings.TrimSpace(value))
		}
	}
	if old := task.getenv("PYTHONPATH"); old != "" {
		set("PYTHONPATH", dir+"/path:"+old)
	} else {
		// The slash tells the hook that the variable would have been empty.
		set("PYTHONPATH", dir+"/path/")
	}
	if old := task.getenv("NODE_OPTIONS"); task.usesNode() && !confinesNode.MatchString(task.Text+" "+old) {
		set("NODE_OPTIONS", "--require="+dir+"/"+nodeHook+" "+old)
	}
	if old := task.getenv("GOFLAGS"); task.usesGo() && !configuresGo.MatchString(task.Text+" "+old) {
		set("GOFLAGS", old+" -exec="+dir+"/go-test.sh")
	}
	if task.getenv("BASH_ENV") == "" && sourcesFile.MatchString(task.Text) {
		set("BASH_ENV", dir+"/bash-env.sh")
	}
	return env
}

func (t Task) usesNode() bool {
	return namesNode.MatchString(t.Text) || slices.ContainsFunc(t.Hidden, func(name string) bool {
		return slices.Contains(nodeExtensions, path.Ext(name))
	})
}

func (t Task) usesGo() bool {
	return namesGoTest.MatchString(t.Text) || slices.ContainsFunc(t.Hidden, func(name string) bool {
		return strings.HasSuffix(name, "_test.go")
	})
}

func (t Task) getenv(key string) string { return lastValue(t.Env, key) }

func lastValue(entries []string, key string) string {
	for _, entry := range slices.Backward(entries) {
		if value, found := strings.CutPrefix(entry, key+"="); found {
			return value
		}
	}
	return ""
}

// testsIfSet reports whether the verifier does something else if a variable is set, as with ${KEY:-default}.
func (t Task) testsIfSet(key string) bool {
	if !strings.Contains(t.Text, key) {
		return false
	}
	return regexp.MustCompile(`\$\{` + key + `:?[-=+?][^}]|-[znv] +"?\$?\{?` + key).MatchString(t.Text)
}

// savedGoFlags returns the GOFLAGS of `go env -w` or of the toolchain, which the variable would otherwise hide.
func savedGoFlags(ctx context.Context, agent *guest.Client, task Task) (string, error) {
	const maxBytes = 16 << 10
	account, err := agent.Account(ctx, cmp.Or(task.User, "root"))
	if err != nil && !guest.IsRefusal(err) {
		return "", err
	}
	config := cmp.Or(task.getenv("XDG_CONFIG_HOME"), cmp.Or(task.getenv("HOME"), account.Home)+"/.config")
	for _, name := range []string{
		cmp.Or(task.getenv("GOENV"), config+"/go/env"),
		cmp.Or(task.getenv("GOROOT"), "/usr/local/go") + "/go.env",
	} {
		text, err := readFile(ctx, agent, guest.File{Path: name, Dir: task.Cwd}, maxBytes)
		if err != nil && !guest.IsRefusal(err) {
			return "", err
		}
		if flags := lastValue(strings.Split(text, "\n"), "GOFLAGS"); flags != "" {
			// The episode may have written the file, and no variable can hold these.
			return strings.ToValidUTF8(strings.ReplaceAll(flags, "\x00", ""), ""), nil
		}
	}
	return "", nil
}
