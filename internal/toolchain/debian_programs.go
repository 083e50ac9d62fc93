package toolchain

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Promtool returns Prometheus's checker, for tests. conda-forge's Prometheus has none.
func (c Cache) Promtool(ctx context.Context) (string, error) {
	return c.debianProgram(ctx, "prometheus", "usr/bin/promtool")
}

// Runc returns runc, a baseline of the benchmark.
func (c Cache) Runc(ctx context.Context) (string, error) {
	return c.debianProgram(ctx, "runc", "usr/sbin/runc")
}

// debianProgram returns the program on PATH that is named as file is, or else takes file out of a Debian package.
func (c Cache) debianProgram(ctx context.Context, pkg, file string) (string, error) {
	name := filepath.Base(file)
	if path, err := exec.LookPath(name); err == nil {
		return path, nil
	}
	path, err := c.ensure(ctx, recipeKey(name, archiveRelease), name, func(dir, scratch string) error {
		c.say("Getting %s from Debian %s", name, archiveRelease)
		debian, err := c.openArchive(ctx, scratch, false)
		if err != nil {
			return err
		}
		deb, err := debian.download(ctx, pkg)
		if err != nil {
			return err
		}
		root := filepath.Join(scratch, "root")
		if _, err := debian.apt.run(ctx, "dpkg-deb", "--extract", deb, root); err != nil {
			return err
		}
		return os.Rename(filepath.Join(root, file), filepath.Join(dir, name))
	})
	if err != nil {
		return "", fmt.Errorf("cannot get %s; install it on PATH, or put this right and try again: %w", name, err)
	}
	return path, nil
}
