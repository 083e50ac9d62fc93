// Package doctor says what a host lacks for running sandboxes, and how to cure it.
// It changes nothing, and runs sandboxes only for the conformance suite.
package doctor

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/toolchain"
)

// Status is the outcome of one check.
type Status string

const (
	OK      Status = "ok"
	Warning Status = "warning" // sandboxes run, but fewer than they might
	Missing Status = "missing" // sandboxes do not run until it is cured
	Failed  Status = "failed"  // a conformance check did not pass
)

// Check is one finding. It has a Cure if its Status is Warning or Missing.
type Check struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Cure   string `json:"cure,omitempty"`
}

// Report is every finding. OK means that none is Missing or Failed.
type Report struct {
	OK     bool    `json:"ok"`
	Checks []Check `json:"checks"`
}

// Host is what the checks look at.
type Host struct {
	Platform  string // as in "linux/amd64"
	UID       int
	Files     fs.FS // its root directory, with /proc and /sys
	FreeBytes func(dir string) (uint64, error)
	Cache     toolchain.Cache
}

// Local returns the host that this process runs on.
func Local() Host {
	return Host{
		Platform:  runtime.GOOS + "/" + runtime.GOARCH,
		UID:       os.Geteuid(),
		Files:     os.DirFS("/"),
		FreeBytes: freeBytes,
		Cache:     toolchain.FromEnv(),
	}
}

// Examine runs every check, whatever the earlier ones find.
func (h Host) Examine(ctx context.Context) Report {
	checks := []Check{
		h.platform().named("platform"),
		h.root().named("root"),
		h.kernel().named("kernel"),
		h.userNamespaces().named("namespaces"),
		h.overlayfs().named("overlayfs"),
		h.cgroups().named("cgroups"),
		h.threads().named("threads"),
		h.openFiles().named("open files"),
		h.disk().named("disk"),
	}
	for _, name := range toolchain.Programs {
		checks = append(checks, h.program(ctx, name).named(name))
	}
	if h.Cache.Runsc != "" {
		checks = append(checks, h.program(ctx, "runsc").named("runsc"))
	}
	checks = append(checks, h.baseRoot().named("base root"), h.qemu(ctx).named("qemu"), h.guestKernel().named("guest kernel"), h.kvm().named("kvm"))
	lacking := slices.ContainsFunc(checks, func(c Check) bool { return c.Status == Missing })
	return Report{OK: !lacking, Checks: checks}
}

func (c Check) named(name string) Check {
	c.Name = name
	return c
}

func ok(detail string) Check            { return Check{Status: OK, Detail: detail} }
func warning(detail, cure string) Check { return Check{Status: Warning, Detail: detail, Cure: cure} }

func missing(detail, cure string) Check { return Check{Status: Missing, Detail: detail, Cure: cure} }

// freeBytes measures the file system that dir is on, or will be on once it is made.
func freeBytes(dir string) (uint64, error) {
	var stat unix.Statfs_t
	err := unix.Statfs(dir, &stat)
	if parent := filepath.Dir(dir); errors.Is(err, fs.ErrNotExist) && parent != dir {
		return freeBytes(parent)
	}
	return stat.Bavail * uint64(stat.Bsize), err
}
