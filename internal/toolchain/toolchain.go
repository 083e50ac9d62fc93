// Package toolchain finds or gets what a local cluster runs on: Nomad, Consul,
// Vault, QEMU, a guest kernel and the root of the template "base". What it
// gets is cached per user, and any number of processes may ask at once.
package toolchain

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
)

// ErrMissing is wrapped by the Find methods when something is not on this host yet.
var ErrMissing = errors.New("not installed")

// Cache says where things are kept and where they come from. The zero value is the per-user
// cache with the public sources, and is silent.
type Cache struct {
	Dir         string    // default: "paddock" in the user's cache directory
	Runsc       string    // a runsc to use in place of paddock-sentry
	HostQEMU    string    // a QEMU of the host's to use in place of Debian's
	KernelDir   string    // a kernel directory to use in place of Debian's cloud kernel
	ReleasesURL string    // a mirror of HashiCorp's release site
	ReleasesKey string    // the armored PGP key that signs the releases; default: HashiCorp's
	BaseImage   string    // a Debian image to make the base root from, in place of the host's apt sources
	Progress    io.Writer // told of anything that takes a while
}

// FromEnv returns the cache that the PADDOCK_* settings describe, with progress on stderr.
func FromEnv() Cache {
	return Cache{
		Dir:         os.Getenv("PADDOCK_CACHE"),
		Runsc:       os.Getenv("PADDOCK_RUNSC"),
		HostQEMU:    os.Getenv("PADDOCK_QEMU"),
		KernelDir:   os.Getenv("PADDOCK_KERNEL"),
		ReleasesURL: os.Getenv("PADDOCK_RELEASES_URL"),
		BaseImage:   os.Getenv("PADDOCK_BASE_IMAGE"),
		Progress:    os.Stderr,
	}
}

// Path returns the absolute path of the cache's directory, which need not exist.
func (c Cache) Path() (string, error) {
	if c.Dir != "" {
		return filepath.Abs(c.Dir)
	}
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", errors.New("this user has no cache directory: set HOME or PADDOCK_CACHE")
	}
	return filepath.Join(dir, "paddock"), nil
}

// BaseRoot returns the unpacked root of the template "base", and makes it first if need be.
// Every caller shares the directory, so none may change it.
func BaseRoot(ctx context.Context) (string, error) { return FromEnv().BaseRoot(ctx) }
