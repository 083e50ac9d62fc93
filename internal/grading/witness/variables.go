package witness

import (
	"regexp"
	"slices"
	"strings"
)

// variables returns the environment that leads the verifier's programs to the hooks in dir.
func variables(dir string, task Task) []string {
	var env []string
	if old := task.getenv("PYTHONPATH"); old != "" {
		env = append(env, "PYTHONPATH="+dir+"/path:"+old)
	} else if !task.testsIfSet("PYTHONPATH") {
		// The slash tells the hook that the variable would have been empty.
		env = append(env, "PYTHONPATH="+dir+"/path/")
	}
	return env
}

func (t Task) getenv(key string) string {
	for _, entry := range slices.Backward(t.Env) {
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
