package toolchain

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	goversion "github.com/hashicorp/go-version"
	"github.com/hashicorp/hc-install/product"
	"github.com/hashicorp/hc-install/releases"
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
