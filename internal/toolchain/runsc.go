package toolchain

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/paddock-rl/paddock/tools"
)

// runscSidecars gives the source of each C program that runsc wants in gvisor-bin, beside its sentry.
var runscSidecars = map[string]string{
	"gvisor-sentry-prewarmer": "runsc/prewarmer",
	"gvisor-proc-umounter":    "runsc/procumounter",
	"runsc-fd-parking":        "runsc/fdparking",
}

func runscKey() string { return recipeKey("runsc", tools.RunscMod, tools.RunscSum) }

// findRunsc does not look on PATH: the runsc that distributions ship is years too old.
func (c Cache) findRunsc() (string, error) {
	if c.Runsc == "" {
		return c.find(runscKey(), "runsc")
	}
	path, err := exec.LookPath(c.Runsc)
	if err != nil {
		return "", fmt.Errorf("PADDOCK_RUNSC must name a program, or be unset: %w", err)
	}
	return filepath.Abs(path)
}

// buildRunsc builds the runsc of the gVisor that paddock-sentry contains, for tests and benchmarks to compare with.
func (c Cache) buildRunsc(ctx context.Context) (string, error) {
	path, err := c.Ensure(ctx, runscKey(), "runsc", func(dir, scratch string) error {
		c.say("Building runsc from the pinned gVisor source (a minute or two)")
		sidecars := filepath.Join(dir, "gvisor-bin")
		if err := errors.Join(
			os.WriteFile(filepath.Join(scratch, "go.mod"), []byte(tools.RunscMod), 0o644),
			os.WriteFile(filepath.Join(scratch, "go.sum"), []byte(tools.RunscSum), 0o644),
		); err != nil {
			return err
		}
		goTool := func(args ...string) *exec.Cmd {
			cmd := command(ctx, "go", args...)
			cmd.Dir = scratch
			cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0", "GOWORK=off", "GOOS=linux", "GOARCH="+runtime.GOARCH, ownGoToolchain())
			return cmd
		}
		for program, source := range map[string]string{
			filepath.Join(dir, "runsc"):              "gvisor.dev/gvisor/runsc",
			filepath.Join(sidecars, "gvisor_sentry"): "gvisor.dev/gvisor/runsc/cmd/sentry",
		} {
			if err := run(ctx, goTool("build", "-mod=readonly", "-buildvcs=false", "-o", program, source)); err != nil {
				return err
			}
		}
		module, err := output(ctx, goTool("list", "-m", "-f", "{{.Dir}}", "gvisor.dev/gvisor"))
		if err != nil {
			return err
		}
		for name, source := range runscSidecars {
			file := filepath.Join(strings.TrimSpace(module), source, filepath.Base(source)+".c")
			err = errors.Join(err, run(ctx, command(ctx, "cc", "-O2", "-static", "-nostdlib", "-ffreestanding",
				"-fno-stack-protector", "-fno-builtin", "-o", filepath.Join(sidecars, name), file)))
		}
		return err
	})
	if err != nil {
		return "", fmt.Errorf("cannot build runsc, which needs Go and a C compiler (or set PADDOCK_RUNSC to a gVisor release): %w", err)
	}
	return path, nil
}

// ownGoToolchain is the setting that has a Go of any version build with the one that built this program.
// gVisor reaches into Go's runtime, and so fits few versions of it.
func ownGoToolchain() string {
	version, _, _ := strings.Cut(runtime.Version(), " ")
	return "GOTOOLCHAIN=" + version
}
