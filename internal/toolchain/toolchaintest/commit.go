package toolchaintest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/paddock-rl/paddock/internal/toolchain"
)

var goDirective = regexp.MustCompile(`(?m)^go (\S+)$`)

// BuildCommit returns a directory with Paddock's programs as they were at a commit, and builds them first
// if need be. The commit is a whole hash in the history of the clone that has the directory checkout.
// Every caller shares the result, so none may change it.
func BuildCommit(ctx context.Context, cache toolchain.Cache, checkout, commit string) (string, error) {
	path, err := cache.Ensure(ctx, "commit-"+commit, "paddock", func(dir, scratch string) error {
		if err := exportCommit(ctx, checkout, commit, scratch); err != nil {
			return err
		}
		module, err := os.ReadFile(filepath.Join(scratch, "go.mod"))
		if err != nil {
			return err
		}
		version := goDirective.FindSubmatch(module)
		if version == nil {
			return fmt.Errorf("the go.mod of %s names no version of Go", commit)
		}
		fmt.Fprintf(os.Stderr, "Building Paddock %.7s with Go %s (some minutes)\n", commit, version[1])
		cmd := exec.CommandContext(ctx, "go", "build", "-mod=readonly", "-buildvcs=false", "-o", dir+"/", "./cmd/...", "./plugins/nomad-driver-paddock")
		cmd.Dir = scratch
		cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0", "GOWORK=off", "GOTOOLCHAIN=go"+string(version[1]))
		return run(cmd)
	})
	if err != nil {
		return "", fmt.Errorf("build Paddock %.7s: %w", commit, err)
	}
	return filepath.Dir(path), nil
}

// exportCommit writes the files of a commit into dir.
func exportCommit(ctx context.Context, checkout, commit, dir string) error {
	archive := filepath.Join(dir, "source.tar")
	// In a directory below the top of the clone, git would export only that directory.
	top, err := output(exec.CommandContext(ctx, "git", "-C", checkout, "rev-parse", "--show-toplevel"))
	if err == nil {
		err = run(exec.CommandContext(ctx, "git", "-C", strings.TrimSuffix(top, "\n"), "archive", "--output", archive, commit))
	}
	if err != nil {
		return fmt.Errorf("it takes a clone whose history has that commit (in a shallow one, run `git fetch --unshallow`): %w", err)
	}
	return run(exec.CommandContext(ctx, "tar", "-xf", archive, "-C", dir))
}

// output runs cmd and returns its stdout. An error has its stderr.
func output(cmd *exec.Cmd) (string, error) {
	stdout, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%s: %w\n%s", cmd.Args[0], err, exit.Stderr)
	}
	return string(stdout), err
}

func run(cmd *exec.Cmd) error {
	_, err := output(cmd)
	return err
}
