package toolchain

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Promtool returns Prometheus's checker, for tests: the one on PATH, or else Debian's. conda-forge's Prometheus has none.
func (c Cache) Promtool(ctx context.Context) (string, error) {
	const name = "promtool"
	if path, err := exec.LookPath(name); err == nil {
		return path, nil
	}
	path, err := c.ensure(ctx, recipeKey(name, archiveRelease), name, func(dir, scratch string) error {
		c.say("Getting promtool from Debian %s", archiveRelease)
		debian, err := c.openArchive(ctx, scratch, false)
		if err != nil {
			return err
		}
		deb, err := debian.download(ctx, "prometheus")
		if err != nil {
			return err
		}
		root := filepath.Join(scratch, "root")
		if _, err := debian.apt.run(ctx, "dpkg-deb", "--extract", deb, root); err != nil {
			return err
		}
		return os.Rename(filepath.Join(root, "usr", "bin", name), filepath.Join(dir, name))
	})
	if err != nil {
		return "", fmt.Errorf("cannot get promtool; install it on PATH, or put this right and try again: %w", err)
	}
	return path, nil
}
