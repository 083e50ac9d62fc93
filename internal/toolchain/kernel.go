package toolchain

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// kernelPackage depends on the newest of Debian's kernels for virtual machines.
const kernelPackage = "linux-image-cloud-amd64"

func kernelKey() string { return recipeKey("kernel", archiveRelease, kernelPackage) }

// FindKernel returns the kernel directory of microVMs, or ErrMissing. It installs nothing.
func (c Cache) FindKernel() (string, error) {
	if err := checkPlatform(); err != nil {
		return "", err
	}
	if c.KernelDir == "" {
		return c.find(kernelKey(), "kernel")
	}
	if _, err := os.Stat(filepath.Join(c.KernelDir, "vmlinuz")); err != nil {
		return "", fmt.Errorf("PADDOCK_KERNEL must name a directory with a vmlinuz, or be unset for Debian's kernel: %w", err)
	}
	return filepath.Abs(c.KernelDir)
}

// Kernel is FindKernel, except that it gets Debian's cloud kernel if that is missing.
func (c Cache) Kernel(ctx context.Context) (string, error) {
	if dir, err := c.FindKernel(); !errors.Is(err, ErrMissing) {
		return dir, err
	}
	dir, err := c.Ensure(ctx, kernelKey(), "kernel", func(dir, scratch string) error {
		_, err := c.unpackKernel(ctx, filepath.Join(dir, "kernel"), scratch)
		return err
	})
	if err != nil {
		return "", fmt.Errorf("cannot get a guest kernel (PADDOCK_KERNEL names one of your own): %w", err)
	}
	return dir, nil
}

// WriteKernel makes dir a kernel directory with today's cloud kernel of Debian, and returns the kernel's
// release. dir must be absent or empty, and is filled in one step.
func (c Cache) WriteKernel(ctx context.Context, dir string) (release string, err error) {
	if err := checkPlatform(); err != nil {
		return "", err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return "", err
	}
	if entries, err := os.ReadDir(dir); len(entries) > 0 {
		return "", fmt.Errorf("%s is not empty, and snapshots may need the kernel in it: name a new directory", dir)
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return "", err
	}
	scratch, err := os.MkdirTemp(filepath.Dir(dir), ".paddock-kernel-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(scratch)
	return c.unpackKernel(ctx, dir, scratch)
}

// unpackKernel makes dir, with vmlinuz, its config and the tree of its modules.
func (c Cache) unpackKernel(ctx context.Context, dir, scratch string) (release string, err error) {
	c.say("Getting the cloud kernel from Debian %s", archiveRelease)
	debian, err := c.openArchive(ctx, scratch, false)
	if err != nil {
		return "", err
	}
	meta, err := debian.download(ctx, kernelPackage)
	if err != nil {
		return "", err
	}
	depends, err := debian.run(ctx, "dpkg-deb", "--field", meta, "Depends")
	if err != nil {
		return "", err
	}
	name, _, _ := strings.Cut(depends, " ")
	release, ok := strings.CutPrefix(name, "linux-image-")
	if !ok {
		return "", fmt.Errorf("%s depends on %q, which is not a kernel", kernelPackage, depends)
	}
	root, err := debian.unpack(ctx, name)
	if err != nil {
		return "", err
	}
	staged := filepath.Join(scratch, "kernel")
	if err := errors.Join(
		os.Mkdir(staged, 0o755),
		os.Rename(filepath.Join(root, "boot", "vmlinuz-"+release), filepath.Join(staged, "vmlinuz")),
		os.Rename(filepath.Join(root, "boot", "config-"+release), filepath.Join(staged, "config")),
		os.Rename(filepath.Join(root, "lib", "modules", release), filepath.Join(staged, "modules")),
	); err != nil {
		return "", err
	}
	// os.Rename refuses to replace even an empty directory.
	if err := unix.Rename(staged, dir); err != nil {
		return "", fmt.Errorf("make %s: %w", dir, err)
	}
	return release, nil
}
