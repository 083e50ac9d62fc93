package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/paddock-rl/paddock/internal/toolchain"
)

// workDir is where episodes write. It is an empty directory of the template "base".
const workDir = "/mnt"

// container runs argv to its end with runc, on the host's kernel. Only workDir is writable, which spares runc an overlay.
func (r *rig) container(ctx context.Context, argv ...string) (err error) {
	runc, err := toolchain.FromEnv().DebianProgram(ctx, "runc", "usr/sbin/runc")
	if err != nil {
		return err
	}
	spec := r.bare.spec(argv)
	spec.Root.Readonly = true
	spec.Mounts = []specs.Mount{
		{Destination: "/proc", Type: "proc", Source: "proc"},
		{Destination: "/dev", Type: "tmpfs", Source: "tmpfs"},
		{Destination: workDir, Type: "bind", Source: "work", Options: []string{"bind"}},
	}
	spec.Linux = &specs.Linux{Namespaces: []specs.LinuxNamespace{
		{Type: specs.PIDNamespace}, {Type: specs.MountNamespace}, {Type: specs.NetworkNamespace}, {Type: specs.IPCNamespace}, {Type: specs.UTSNamespace},
	}}
	dir, err := writeBundle(r.dir, spec)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if err := os.Mkdir(filepath.Join(dir, "work"), 0o755); err != nil {
		return err
	}
	// Like runsc it gets no context and no Ctrl-C, so that it removes its cgroups.
	cmd := exec.Command(runc, "--root="+dir, "run", "--bundle="+dir, filepath.Base(dir))
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("runc: %w: %q", err, output)
	}
	return ctx.Err()
}
