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
	Needs  Resources
	// WorkDir, if set, takes the place of the image's.
	WorkDir string
	// Env is for every command, and SolutionEnv for the solution besides.
	Env, SolutionEnv map[string]string
	// Network holds until the agent starts.
	Network         Network
	Healthcheck     *Healthcheck
	Agent, Verifier Phase
	Tests           Tree
	// Files, if set, go into the working directory: the task has a ready image, and files beside it.
	Files *Tree

	dir         string
	solutionErr error
	environment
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
	t := &Task{dir: dir, Tests: Tree{dir: filepath.Join(dir, "tests"), script: "test.sh", filtered: true}}
	config, err := readText(filepath.Join(dir, configFile))
	if errors.Is(err, fs.ErrNotExist) && exists(filepath.Join(dir, legacyConfigFile)) {
		return nil, fmt.Errorf("%s is in the format of Terminal-Bench 1: convert it with `harbor task migrate`", dir)
	} else if err != nil {
		return nil, err
	}
	if err := t.configure(config, lookup); err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Join(dir, configFile), err)
	}
	if err := t.readEnvironment(); err != nil {
		return nil, err
	}
	if err := t.Tests.checkScript(); err != nil {
		return nil, err
	}
	tests, testsErr := t.Tests.digest()
	solution, solutionErr := t.solution().digest()
	t.Digest = digestOf(strings.ReplaceAll(config, "\r\n", "\n"), t.digest, tests, solution)
	if err := errors.Join(testsErr, solutionErr); err != nil {
		return nil, err
	}
	return t, nil
}

func (t *Task) solution() Tree {
	return Tree{dir: filepath.Join(t.dir, "solution"), script: "solve.sh", filtered: true}
}

// Solution returns the reference solution, or why it cannot be run.
func (t *Task) Solution() (Tree, error) {
	if t.solutionErr != nil {
		return Tree{}, fmt.Errorf("%s: %w", filepath.Join(t.dir, configFile), t.solutionErr)
	}
	return t.solution(), t.solution().checkScript()
}

// checkScript finds a script that cannot start, which would score 0 whatever the agent did.
func (t Tree) checkScript() error {
	path := filepath.Join(t.dir, t.script)
	if info, err := os.Lstat(t.dir); err == nil && !info.IsDir() {
		return fmt.Errorf("%s must be a directory, not a link or a file", t.dir)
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
