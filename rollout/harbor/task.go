// Package harbor reads the task directories of Harbor, the harness of Terminal-Bench, and
// translates what they ask for into templates, pools and egress lists.
package harbor

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Where a task's files go in its sandbox.
const (
	TestsDir       = "/tests"
	TestScript     = TestsDir + "/test.sh"
	SolutionDir    = "/solution"
	SolutionScript = SolutionDir + "/solve.sh"
)

const (
	configFile = "task.toml"
	// legacyConfigFile marks a task of Terminal-Bench 1.
	legacyConfigFile = "task.yaml"
	maxTextBytes     = 1 << 20
)

// Task is a task directory that has been read and checked. It never changes.
type Task struct {
	// Digest names the content of the task, wherever it lies.
	Digest string
	// Needs covers the agent's sandbox and that of each separate verifier.
	Needs Resources
	// Environment is the agent's.
	Environment
	// Agent and Verifier are what a step has unless it says otherwise.
	Agent, Verifier Phase
	Steps           []Step
	// SolutionEnv is for the solution, beside Env.
	SolutionEnv map[string]string
	Grading     Grading

	dir         string
	solutionErr error
	// finalOnly says that the reward is that of the last step that ran, and not the mean.
	finalOnly bool
}

// Grading is the table [metadata.paddock]. Its first three fields are those of api.GradeRequest.
type Grading struct {
	MayChange   []string
	RewardRange []float64
	RewardKey   string
	// KeepVerifierEffects says that a later step needs what the verifier of an earlier one did to the sandbox.
	KeepVerifierEffects bool
}

// Phase is how the agent or the verifier runs.
type Phase struct {
	User string
	// Timeout is zero if the task sets none.
	Timeout time.Duration
	Network Network
	Env     map[string]string
}

// LookupEnv gives the value for a ${NAME} in task.toml, as os.LookupEnv does.
type LookupEnv func(name string) (string, bool)

// Read reads the task in dir. A task that needs what a sandbox lacks is an error that names the need.
func Read(dir string, lookup LookupEnv) (*Task, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	t := &Task{dir: dir}
	config, err := readText(filepath.Join(dir, configFile))
	if errors.Is(err, fs.ErrNotExist) && exists(filepath.Join(dir, legacyConfigFile)) {
		return nil, fmt.Errorf("%s is in the format of Terminal-Bench 1: convert it with `harbor task migrate`", dir)
	} else if err != nil {
		return nil, err
	}
	root, err := parseTOML(config)
	if err == nil {
		t.configure(root, lookup)
		err = *root.err
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Join(dir, configFile), err)
	}
	t.source.dir = filepath.Join(dir, "environment")
	if err := t.read(); err != nil {
		return nil, err
	}
	err = t.readSteps(root, lookup)
	if *root.err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Join(dir, configFile), *root.err)
	} else if err != nil {
		return nil, err
	}
	t.Needs = t.needs
	for _, step := range t.Steps {
		if step.Separate != nil {
			t.Needs = t.Needs.atLeast(step.Separate.needs)
		}
	}
	if t.Digest, err = t.digestWith(config); err != nil {
		return nil, err
	}
	return t, nil
}

func (t *Task) digestWith(config string) (string, error) {
	trees := []Tree{testsIn(t.dir), solutionIn(t.dir)}
	if t.MultiStep() {
		trees = append(trees, Tree{dir: filepath.Join(t.dir, "steps")})
	}
	parts := []string{strings.ReplaceAll(config, "\r\n", "\n"), t.digest}
	for _, tree := range trees {
		digest, err := tree.digest()
		if err != nil {
			return "", err
		}
		parts = append(parts, digest)
	}
	for _, step := range t.Steps {
		if step.Separate != nil {
			parts = append(parts, step.Separate.digest)
		}
	}
	return digestOf(parts...), nil
}

// Solutions returns the reference solution of each step, or why one cannot be run.
func (t *Task) Solutions() ([]Tree, error) {
	if t.solutionErr != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Join(t.dir, configFile), t.solutionErr)
	}
	var solutions []Tree
	for _, step := range t.Steps {
		if err := step.solution.checkScript(); err != nil {
			return nil, err
		}
		solutions = append(solutions, step.solution)
	}
	return solutions, nil
}

// checkDir lets a missing directory pass.
func (t Tree) checkDir() error {
	if info, err := os.Lstat(t.dir); err == nil && !info.IsDir() {
		return fmt.Errorf("%s must be a directory, not a link or a file", t.dir)
	}
	return nil
}

// checkScript finds a script that cannot start, which would score 0 whatever the agent did.
func (t Tree) checkScript() error {
	path := filepath.Join(t.dir, t.script)
	if err := t.checkDir(); err != nil {
		return err
	}
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s must be a regular file", path)
	}
	if rules, err := ignoreRules(nil).with(t.dir, ""); err != nil {
		return err
	} else if rules.ignore(t.script, false) {
		return fmt.Errorf("%s is left out by the %s beside it", path, ignoreFile)
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	head, err := io.ReadAll(io.LimitReader(file, 4096))
	first, _, _ := bytes.Cut(head, []byte("\n"))
	switch {
	case err != nil:
		return err
	case bytes.HasPrefix(first, []byte("\ufeff")), bytes.IndexByte(first, 0) >= 0:
		return fmt.Errorf("%s cannot run: save it as UTF-8 without a byte order mark", path)
	case bytes.IndexByte(first, '\r') >= 0:
		return fmt.Errorf("%s cannot run with its CR line endings: save it with LF, or check it out with core.autocrlf=false", path)
	}
	return nil
}

// readText reads a small file in UTF-8, or in UTF-16 with a byte order mark.
func readText(path string) (string, error) {
	if info, err := os.Stat(path); err == nil && (!info.Mode().IsRegular() || info.Size() > maxTextBytes) {
		return "", fmt.Errorf("%s must be a regular file of at most %d MiB", path, maxTextBytes>>20)
	}
	text, err := os.ReadFile(path)
	if err == nil {
		text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	}
	return string(text), err
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func digestOf(parts ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return hex.EncodeToString(sum[:8])
}

// maxDepth reaches the tasks in Harbor's own cache, and ends a loop of links.
const maxDepth = 4

// Find returns the paths of the task directories under dir, relative to it and in order; "." if dir is one.
// A directory that only looks like a task is among them, so that Read can say what it lacks.
func Find(dir string) ([]string, error) {
	found, err := find(dir, ".", maxDepth)
	if err == nil && len(found) == 0 {
		err = fmt.Errorf("%s has no Harbor task: no %s lies in it, or up to %d directories below", dir, configFile, maxDepth)
	}
	return found, err
}

func find(root, name string, depth int) (found []string, err error) {
	entries, err := os.ReadDir(filepath.Join(root, name))
	if err != nil {
		return nil, err
	}
	has := func(names ...string) bool {
		return slices.ContainsFunc(entries, func(e os.DirEntry) bool { return slices.Contains(names, strings.ToLower(e.Name())) })
	}
	if has(configFile) {
		return []string{name}, nil
	}
	for _, entry := range entries {
		child := path.Join(name, entry.Name())
		hidden := strings.HasPrefix(entry.Name(), ".") || entry.Name() == "__MACOSX"
		if info, err := os.Stat(filepath.Join(root, child)); hidden || depth == 0 || err != nil || !info.IsDir() {
			continue
		}
		below, err := find(root, child, depth-1)
		if err != nil {
			return nil, err
		}
		found = append(found, below...)
	}
	if len(found) == 0 && has("instruction.md", legacyConfigFile) {
		return []string{name}, nil
	}
	return found, nil
}
