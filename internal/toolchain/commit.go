package toolchain

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

var goDirective = regexp.MustCompile(`(?m)^go (\S+)$`)

// BuildCommit returns a directory with Paddock's programs as they were at a commit, and builds them first
// if need be. The commit is a whole hash in the history of the clone that has the directory checkout.
// Every caller shares the result, so none may change it.
func (c Cache) BuildCommit(ctx context.Context, checkout, commit string) (string, error) {
	path, err := c.ensure(ctx, "commit-"+commit, "paddock", func(dir, scratch string) error {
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
		c.say("Building Paddock %.7s with Go %s (some minutes)", commit, version[1])
		cmd := command(ctx, "go", "build", "-mod=readonly", "-buildvcs=false", "-o", dir+"/", "./cmd/...", "./plugins/nomad-driver-paddock")
		cmd.Dir = scratch
		cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0", "GOWORK=off", "GOTOOLCHAIN=go"+string(version[1]))
		return run(ctx, cmd)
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
	top, err := output(ctx, command(ctx, "git", "-C", checkout, "rev-parse", "--show-toplevel"))
	if err == nil {
		err = run(ctx, command(ctx, "git", "-C", strings.TrimSuffix(top, "\n"), "archive", "--output", archive, commit))
	}
	if err != nil {
		return fmt.Errorf("it takes a clone whose history has that commit (in a shallow one, run `git fetch --unshallow`): %w", err)
	}
	return run(ctx, command(ctx, "tar", "-xf", archive, "-C", dir))
}
