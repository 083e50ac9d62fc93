package build

import (
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/paddock-rl/paddock/api"
)

// maxExpandedBytes bounds all that a Dockerfile's variables put into its text.
const maxExpandedBytes = 64 << 20

// replaceAll finds ${NAME//pattern/text}, which can repeat text for each byte of the value.
var replaceAll = regexp.MustCompile(`\$\{([^/${}:]+)//`)

// variables holds NAME=value.
type variables []string

func (v variables) get(name string) (string, bool) {
	for _, entry := range slices.Backward(v) {
		if key, value, _ := strings.Cut(entry, "="); key == name {
			return value, true
		}
	}
	return "", false
}

// with returns a copy of v in which name has that value.
func (v variables) with(name, value string) (variables, error) {
	if name == "" || strings.Contains(name, "=") {
		return nil, refuse("%.80q cannot be the name of a variable", name)
	}
	isName := func(entry string) bool { return strings.HasPrefix(entry, name+"=") }
	at := slices.IndexFunc(v, isName)
	if at < 0 {
		at = len(v)
	}
	v = slices.Insert(slices.DeleteFunc(slices.Clone(v), isName), at, name+"="+value)
	size := 0
	for _, entry := range v {
		size += len(entry)
	}
	if size > api.MaxEnvBytes {
		return nil, refuse("ENV and ARG come to more than the limit of %d bytes", api.MaxEnvBytes)
	}
	return v, nil
}

// predefined returns the ARGs that exist before the first line.
func predefined(target string) variables {
	v := variables{"TARGETSTAGE=" + target}
	for _, side := range []string{"BUILD", "TARGET"} {
		v = append(v, side+"PLATFORM=linux/"+runtime.GOARCH, side+"OS=linux", side+"OSVERSION=",
			side+"ARCH="+runtime.GOARCH, side+"VARIANT=")
	}
	return v
}

// isProxy reports whether an argument reaches RUN without an ARG, and is left out of its cache key.
func isProxy(name string) bool {
	return slices.Contains([]string{"http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"}, strings.ToLower(name))
}

// expander replaces variables, and keeps a few lines from growing to fill the host's memory.
type expander struct {
	vars  variables
	spent int
	// repeats is how often the word in hand may repeat a value.
	repeats int
}

// Get is for shell.Lex.
func (e *expander) Get(name string) (string, bool) {
	value, ok := e.vars.get(name)
	e.spend(len(value) * e.repeats)
	if e.spent > maxExpandedBytes {
		return "", ok
	}
	return value, ok
}

// Keys is for shell.Lex.
func (e *expander) Keys() []string {
	names := make([]string, len(e.vars))
	for i, entry := range e.vars {
		names[i], _, _ = strings.Cut(entry, "=")
	}
	return names
}

func (e *expander) spend(bytes int) { e.spent = min(e.spent+bytes, maxExpandedBytes+1) }

func (e *expander) expand(lex *shell.Lex, word string, vars variables) (string, error) {
	e.vars, e.repeats = vars, 1
	for _, match := range replaceAll.FindAllStringSubmatch(word, -1) {
		value, _ := vars.get(match[1])
		e.repeats = min(e.repeats*(len(value)+1), maxExpandedBytes)
	}
	e.spend(len(word) * e.repeats)
	expanded, _, err := lex.ProcessWord(word, e)
	if e.spent > maxExpandedBytes {
		return "", refuse("variables may expand the Dockerfile past the limit of %d bytes", maxExpandedBytes)
	} else if err != nil {
		return "", refuse("%s", summary(err.Error()))
	}
	return expanded, nil
}
