package toolchain

import (
	"context"
	"debug/elf"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
)

// packagedDir is where the .deb and the archive keep what is not a command, seen from the directory of paddock.
const packagedDir = "../lib/paddock"

// OwnPrograms are those of Paddock's own programs that a local cluster needs besides paddock.
var OwnPrograms = []string{"paddock-guest", "paddock-sentry", "nomad-driver-paddock"}

// ownPackages has the source of each. A microVM's init must lie beside the agent.
var ownPackages = map[string][]string{
	"paddock-guest":        {"./cmd/paddock-guest", "./cmd/paddock-init"},
	"paddock-sentry":       {"./cmd/paddock-sentry"},
	"nomad-driver-paddock": {"./plugins/nomad-driver-paddock"},
}

// staticPrograms cannot be linked with cgo: both change their capabilities on every thread.
var staticPrograms = []string{"paddock-guest", "paddock-sentry"}

// Own returns the path of paddock or one of OwnPrograms. It looks in dir, which is that of paddock,
// then where a package has the driver, and then on PATH. After `go install`, it builds one that is
// missing, or that was linked with cgo and so cannot run in a sandbox.
func (c Cache) Own(ctx context.Context, dir, name string) (string, error) {
	problem := fmt.Errorf("%s is neither in %s nor on PATH: run `make build`, or install it as you did paddock", name, dir)
	for _, candidate := range []string{filepath.Join(dir, name), filepath.Join(dir, packagedDir, "plugins", name), name} {
		path, err := exec.LookPath(candidate)
		if err != nil {
			continue
		}
		if !slices.Contains(staticPrograms, name) || !isDynamic(path) {
			return path, nil
		}
		problem = fmt.Errorf("%s is not static: build it with CGO_ENABLED=0", path)
		break
	}
	// Only a module that `go install` has downloaded has a sum.
	info, ok := debug.ReadBuildInfo()
	if !ok || info.Main.Sum == "" || ownPackages[name] == nil {
		return "", problem
	}
	path, err := c.buildOwn(ctx, info.Main, name)
	if err != nil {
		return "", fmt.Errorf("%w\nand it cannot be built from Go's module cache: %w", problem, err)
	}
	return path, nil
}

func (c Cache) buildOwn(ctx context.Context, source debug.Module, name string) (string, error) {
	return c.Ensure(ctx, recipeKey(name, source.Sum), name, func(dir, _ string) error {
		c.say("Building %s %s", name, source.Version)
		modules, err := output(ctx, command(ctx, "go", "env", "GOMODCACHE"))
		if err != nil {
			return err
		}
		cmd := command(ctx, "go", slices.Concat([]string{"build", "-mod=readonly", "-buildvcs=false", "-o", dir + "/"}, ownPackages[name])...)
		cmd.Dir = filepath.Join(strings.TrimSpace(modules), source.Path+"@"+source.Version)
		cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0", "GOWORK=off", ownGoToolchain())
		return run(ctx, cmd)
	})
}

func isDynamic(path string) bool {
	file, err := elf.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	return slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
}
