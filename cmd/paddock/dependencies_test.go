package main_test

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/paddock-rl/paddock/"

// testLibrary matches the packages that only tests may link. This module names its own "...test".
var testLibrary = regexp.MustCompile(`^(testing|net/http/httptest|github\.com/stretchr/testify|pgregory\.net/rapid|gotest\.tools)(/|$)|^` +
	regexp.QuoteMeta(module) + `(e2e|.*test)(/|$)`)

func TestShippedProgramsLinkNoTestLibrary(t *testing.T) {
	for _, program := range []string{
		"cmd/paddock", "cmd/paddock-guest", "cmd/paddock-init", "cmd/paddock-sentry", "plugins/nomad-driver-paddock",
	} {
		list := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+program)
		list.Env = append(list.Environ(), "CGO_ENABLED=0")
		output, err := list.Output()
		require.NoError(t, err, program)
		require.Contains(t, string(output), module+program)
		for line := range strings.Lines(string(output)) {
			packages := strings.Fields(line)
			for _, imported := range packages[1:] {
				// The library that serves Nomad's plugin protocol keeps its test helpers in its main package.
				if packages[0] == "github.com/hashicorp/go-plugin" && imported == "testing" {
					continue
				}
				assert.False(t, testLibrary.MatchString(imported), "%s links %s through %s", program, imported, packages[0])
			}
		}
	}
}
