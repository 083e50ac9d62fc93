package toolchain

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	goversion "github.com/hashicorp/go-version"
	"github.com/hashicorp/hc-install/product"
	"github.com/hashicorp/hc-install/releases"

	"github.com/paddock-rl/paddock/tools"
)

// Programs are the programs that a local cluster needs.
var Programs = []string{"nomad", "consul", "vault"}

// download is a program that someone else builds.
type download struct {
	name           string
	condaPackage   string
	condaVersion   string
	product        product.Product
	releaseVersion string // empty if HashiCorp does not publish it
}

var downloads = map[string]download{
	"nomad": {"nomad", "nomad", "1.11.3", product.Nomad, "1.11.3"},
	// 1.7.3 is the only Consul on conda-forge.
	"consul": {"consul", "consul", "1.7.3", product.Consul, "1.22.3"},
	"vault":  {"vault", "vault", "1.21.4", product.Vault, "1.21.4"},
	"weed":   {name: "weed", condaPackage: "seaweedfs", condaVersion: "4.18"},
}

// Find returns the absolute path of one of Programs, of "runsc" or of "weed". It installs nothing, and
// returns ErrMissing where Get would.
func (c Cache) Find(name string) (string, error) {
	if name == "runsc" {
		return c.findRunsc()
	}
	d, ok := downloads[name]
	if !ok {
		return "", fmt.Errorf("unknown program %q", name)
	}
	if path, err := exec.LookPath(name); err == nil {
		return path, nil
	}
	if path, err := c.find(name+"-"+d.condaVersion, name); !errors.Is(err, ErrMissing) || d.releaseVersion == "" {
		return path, err
	}
	return c.find(name+"-"+d.releaseVersion, name)
}

// Get is Find, except that it gets a program that is missing.
func (c Cache) Get(ctx context.Context, name string) (string, error) {
	path, err := c.Find(name)
	if !errors.Is(err, ErrMissing) {
		return path, err
	}
	if name == "runsc" {
		return c.buildRunsc(ctx)
	}
	d := downloads[name]
	_, err = exec.LookPath("micromamba")
	if err == nil {
		if path, err = c.fromConda(ctx, d); err == nil {
			return path, nil
		}
	}
	// conda-forge lacks some platforms, so a failure there is not the end.
	if d.releaseVersion != "" && ctx.Err() == nil {
		path, releaseErr := c.fromRelease(ctx, d)
		if releaseErr == nil {
			return path, nil
		}
		err = errors.Join(err, releaseErr)
	}
	return "", fmt.Errorf("cannot get %s; install it on PATH, or put this right and try again:\n%w", name, err)
}

func (c Cache) fromConda(ctx context.Context, d download) (string, error) {
	return c.Ensure(ctx, d.name+"-"+d.condaVersion, d.name, func(dir, scratch string) error {
		c.say("Getting %s %s from conda-forge", d.condaPackage, d.condaVersion)
		// Each of these programs is one file that needs at most the host's libc.
		prefix := filepath.Join(scratch, "env")
		cmd := command(ctx, "micromamba", "create", "--yes", "--quiet", "--no-deps", "--prefix", prefix,
			"--override-channels", "--channel", "conda-forge", d.condaPackage+"="+d.condaVersion)
		if err := run(ctx, cmd); err != nil {
			return err
		}
		return os.Rename(filepath.Join(prefix, "bin", d.name), filepath.Join(dir, d.name))
	})
}

func (c Cache) fromRelease(ctx context.Context, d download) (string, error) {
	return c.Ensure(ctx, d.name+"-"+d.releaseVersion, d.name, func(dir, _ string) error {
		c.say("Getting %s %s from HashiCorp's signed releases", d.name, d.releaseVersion)
		release := releases.ExactVersion{
			Product:          d.product,
			Version:          goversion.Must(goversion.NewVersion(d.releaseVersion)),
			InstallDir:       dir,
			LicenseDir:       dir,
			ApiBaseURL:       c.ReleasesURL,
			ArmoredPublicKey: c.ReleasesKey,
			Timeout:          time.Hour, // the default of 30 s is too short for Vault on most links
		}
		// hc-install 0.10 drops every error of the archive's transfer and unpacking. A bad archive shows
		// only as a missing file, and a full disk as a program that does not run.
		path, err := release.Install(ctx)
		switch {
		case ctx.Err() != nil:
			err = ctx.Err()
		case errors.Is(err, fs.ErrNotExist):
			err = fmt.Errorf("the archive was cut short, or does not match its signed checksum: %w", err)
		case err == nil:
			check := command(ctx, path, "--version")
			check.Env = append(check.Environ(), "CHECKPOINT_DISABLE=1")
			if err = run(ctx, check); err != nil {
				err = fmt.Errorf("the program does not run; is the disk full? %w", err)
			}
		}
		if err != nil {
			return fmt.Errorf("release %s (PADDOCK_RELEASES_URL names a mirror): %w", d.releaseVersion, err)
		}
		return os.Chmod(path, 0o755)
	})
}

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
