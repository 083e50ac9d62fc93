package toolchain

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"github.com/paddock-rl/paddock/tools"
)

func runscKey() string { return recipeKey("runsc", tools.RunscMod, tools.RunscSum) }

// findRunsc does not look on PATH: the runsc that distributions ship is years too old.
func (c Cache) findRunsc() (string, error) {
	if c.Runsc == "" {
		if path, ok := packagedRunsc(); ok {
			return path, nil
		}
		return c.find(runscKey(), "runsc")
	}
	path, err := exec.LookPath(c.Runsc)
	if err != nil {
		return "", fmt.Errorf("PADDOCK_RUNSC must name a program, or be unset for the pinned build: %w", err)
	}
	return filepath.Abs(path)
}

func (c Cache) buildRunsc(ctx context.Context) (string, error) {
	path, err := c.ensure(ctx, runscKey(), "runsc", func(dir, scratch string) error {
		c.say("Building runsc from the pinned gVisor source (a minute or two)")
		if err := errors.Join(
			os.WriteFile(filepath.Join(scratch, "go.mod"), []byte(tools.RunscMod), 0o644),
			os.WriteFile(filepath.Join(scratch, "go.sum"), []byte(tools.RunscSum), 0o644),
		); err != nil {
			return err
		}
		binary := filepath.Join(dir, "runsc")
		cmd := command(ctx, "go", "build", "-mod=readonly", "-buildvcs=false", "-o", binary, "gvisor.dev/gvisor/runsc")
		cmd.Dir = scratch
		cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0", "GOWORK=off", "GOOS=linux", "GOARCH="+runtime.GOARCH)
		if err := run(ctx, cmd); err != nil {
			return err
		}
		// runsc starts itself again as nobody, so the umask must not decide this.
		return os.Chmod(binary, 0o755)
	})
	if err != nil {
		return "", fmt.Errorf("cannot build runsc, which needs Go (or set PADDOCK_RUNSC to a gVisor release): %w", err)
	}
	return path, nil
}
