package toolchain

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrNoMicroVMs is returned for QEMU and the kernel on a host that can use neither.
var ErrNoMicroVMs = errors.New("microVMs need an x86-64 host")

// QEMUSystem is the name of QEMU's own program.
const QEMUSystem = "qemu-system-x86_64"

// QEMU is an installation of QEMU.
type QEMU struct {
	// Root is the root directory in which QEMU finds its libraries and firmware. It is "/" for the host's own.
	Root string
	// Binary is the path of QEMUSystem within Root.
	Binary string
}

// Program returns a command that runs one of Root's programs from outside it, with Root's libraries.
// The name is QEMUSystem, or in tests of disks fsck.erofs, e2fsck or mke2fs.
func (q QEMU) Program(name string) string {
	switch {
	case q.Root != "/":
		return filepath.Join(filepath.Dir(q.Root), "bin", name)
	case name == QEMUSystem:
		return q.Binary
	}
	return name
}

// qemuRecipe is one of Debian's builds of QEMU.
type qemuRecipe struct {
	version  string
	suite    string
	packages []string
	programs []string
}

var (
	stableQEMU = qemuRecipe{
		version: "7.2", suite: archiveRelease,
		packages: []string{"qemu-system-x86", "erofs-utils", "e2fsprogs"},
		programs: []string{QEMUSystem, "fsck.erofs", "e2fsck", "mke2fs"},
	}
	newerQEMU = qemuRecipe{"10", archiveRelease + "-backports", stableQEMU.packages, stableQEMU.programs}
)

// launcher runs the program that it is named for with the loader, libraries and data of ../root.
const launcher = `#!/bin/sh
name=${0##*/} root=${0%/*}/../root
lib=$root/usr/lib/x86_64-linux-gnu program=$root/usr/bin/$name
[ -e "$program" ] || program=$root/usr/sbin/$name
case $name in qemu-system-*) set -- -L "$root/usr/share/qemu" -L "$root/usr/share/seabios" "$@" ;; esac
export QEMU_MODULE_DIR="$lib/qemu" MKE2FS_CONFIG="${MKE2FS_CONFIG-$root/etc/mke2fs.conf}"
exec "$lib/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$lib" "$program" "$@"
`

func (r qemuRecipe) key() string {
	return recipeKey("qemu-"+r.version, slices.Concat([]string{r.suite, unpackScript, launcher}, r.packages, r.programs)...)
}

func unpackedQEMU(root string) QEMU { return QEMU{Root: root, Binary: "/usr/bin/" + QEMUSystem} }

func checkPlatform() error {
	if runtime.GOARCH != "amd64" {
		return ErrNoMicroVMs
	}
	return nil
}

// FindQEMU returns the QEMU of microVMs, or ErrMissing. It installs nothing, and does not look on
// PATH, where a distribution may have one that is too old.
func (c Cache) FindQEMU() (QEMU, error) {
	if err := checkPlatform(); err != nil {
		return QEMU{}, err
	}
	if c.HostQEMU == "" {
		root, err := c.find(stableQEMU.key(), "root")
		return unpackedQEMU(root), err
	}
	path, err := exec.LookPath(c.HostQEMU)
	if err != nil {
		return QEMU{}, fmt.Errorf("PADDOCK_QEMU must name a program, or be unset for Debian's build: %w", err)
	}
	path, err = filepath.Abs(path)
	return QEMU{Root: "/", Binary: path}, err
}

// QEMU is FindQEMU, except that it gets Debian's QEMU 7.2 if that is missing.
func (c Cache) QEMU(ctx context.Context) (QEMU, error) {
	if q, err := c.FindQEMU(); !errors.Is(err, ErrMissing) {
		return q, err
	}
	return c.unpackQEMU(ctx, stableQEMU)
}

// NewerQEMU returns Debian's QEMU 10, for tests, and gets it first if need be.
func (c Cache) NewerQEMU(ctx context.Context) (QEMU, error) {
	if err := checkPlatform(); err != nil {
		return QEMU{}, err
	}
	return c.unpackQEMU(ctx, newerQEMU)
}

func (c Cache) unpackQEMU(ctx context.Context, r qemuRecipe) (QEMU, error) {
	root, err := c.Ensure(ctx, r.key(), "root", func(dir, scratch string) error {
		c.say("Getting QEMU %s from Debian %s", r.version, r.suite)
		debian, err := c.openArchive(ctx, scratch, r.suite != archiveRelease)
		if err != nil {
			return err
		}
		unpacked, err := debian.unpackWithDependencies(ctx, r.suite, r.packages...)
		if err != nil {
			return err
		}
		q := unpackedQEMU(filepath.Join(dir, "root"))
		if err := errors.Join(os.Rename(unpacked, q.Root), os.Mkdir(filepath.Join(dir, "bin"), 0o755)); err != nil {
			return err
		}
		for _, name := range r.programs {
			if err := os.WriteFile(q.Program(name), []byte(launcher), 0o755); err != nil {
				return err
			}
		}
		return run(ctx, command(ctx, "/bin/sh", q.Program(QEMUSystem), "--version"))
	})
	if err != nil {
		return QEMU{}, fmt.Errorf("cannot get QEMU %s (PADDOCK_QEMU names one of the host's): %w", r.version, err)
	}
	return unpackedQEMU(root), nil
}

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
