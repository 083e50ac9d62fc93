// Package witness shows whether the tests that a verifier was meant to run did run.
package witness

import (
	"context"

	"github.com/paddock-rl/paddock/internal/guest"
)

const (
	// Dir holds the hooks and their reports. Every user can write to it.
	Dir = "/.paddock-verifier"
	// PthName is the one file that Install adds to each site directory.
	PthName = "00-paddock-witness.pth"
)

// Task is what the hooks must know about a verifier.
type Task struct {
	// Hidden has the absolute paths of all hidden files.
	Hidden []string
	// SiteDirs are the site directories of the Pythons that the verifier may use.
	SiteDirs []string
	// Env is the verifier's environment as KEY=value, in which the last of a key wins.
	Env []string
	// Cwd is the verifier's working directory.
	Cwd string
	// Text is the verify command and the text of the hidden scripts.
	Text string
}

// Report is what the hooks saw during one run of a verifier.
type Report struct {
	// Imports are the top-level Python names that the interpreter, a runner or the standard library imported or tried to.
	Imports []string
	// Tools are the files that a runner loaded for itself.
	Tools []string
	// TestFiles are the files from which a runner collected tests, and its configuration files.
	TestFiles []string
}

// Install places the hooks, and returns the variables to append to the verifier's environment.
func Install(context.Context, *guest.Client, Task) ([]string, error) {
	return nil, nil
}

// Collect reads what the hooks reported.
func Collect(context.Context, *guest.Client) (Report, error) {
	return Report{}, nil
}

// Broken says why the verifier of a baseline cannot work whatever the steps do.
func (Report) Broken() error {
	return nil
}

// Compare returns an error if the episode's tests did not run as they were meant to.
func Compare(_, _ Report, _ bool) error {
	return nil
}
