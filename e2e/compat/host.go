package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/paddock-rl/paddock/internal/guest/rootfs"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

// host runs suites on the host's kernel, in containers like Docker's with only a loopback interface.
// The suites signal processes and open sockets, so they must never run outside one.
type host struct {
	runc string
	// base and files are the layers of the root, and dir gets a directory for each container.
	base, files, dir string
}

func newHost(ctx context.Context, files, dir string) (h host, err error) {
	h = host{files: files, dir: dir}
	if h.runc, err = toolchain.FromEnv().DebianProgram(ctx, "runc", "usr/sbin/runc"); err != nil {
		return h, err
	}
	h.base, err = toolchain.BaseRoot(ctx)
	return h, err
}

// startScript runs in a mount namespace of its own, so the overlay ends with it.
const startScript = `mkdir root upper work && chmod 755 upper &&
mount -t overlay -o "lowerdir=$1:$2,upperdir=upper,workdir=work" overlay root &&
exec "$0" --root=state run "$3"`

func (h host) run(ctx context.Context, s suite) (output, error) {
	bundle, err := os.MkdirTemp(h.dir, "paddock-compat-")
	if err != nil {
		return output{}, err
	}
	config, err := json.Marshal(containerSpec(s.argv()))
	if err := errors.Join(err, os.WriteFile(filepath.Join(bundle, "config.json"), config, 0o600)); err != nil {
		return output{}, err
	}
	id := filepath.Base(bundle)
	cmd := exec.CommandContext(ctx, "sh", "-c", startScript, h.runc, h.files, h.base, id)
	cmd.Dir = bundle
	// runc itself gets no Ctrl-C and is never killed, so that it removes its cgroups.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Unshareflags: syscall.CLONE_NEWNS}
	cmd.Cancel = exec.Command(h.runc, "--root="+filepath.Join(bundle, "state"), "kill", id, "KILL").Run
	if said, err := cmd.CombinedOutput(); err != nil {
		return output{}, fmt.Errorf("runc: %w: %q", err, said)
	}
	return collect(func(path string) ([]byte, error) { return os.ReadFile(filepath.Join(bundle, "upper", path)) })
}

// capabilities are Docker's.
var capabilities = []string{
	"CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL", "CAP_MKNOD",
	"CAP_NET_BIND_SERVICE", "CAP_NET_RAW", "CAP_SETFCAP", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID", "CAP_SYS_CHROOT",
}

func containerSpec(argv []string) specs.Spec {
	return specs.Spec{
		Version:  specs.Version,
		Hostname: rootfs.Hostname,
		Root:     &specs.Root{Path: "root"},
		Process: &specs.Process{
			Args:         argv,
			Cwd:          "/",
			Env:          append([]string{"HOME=/root"}, toolchain.BaseEnv...),
			Capabilities: &specs.LinuxCapabilities{Bounding: capabilities, Effective: capabilities, Permitted: capabilities},
		},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc"},
			{Destination: "/sys", Type: "sysfs", Source: "sysfs", Options: []string{"ro"}},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs", Options: []string{"mode=755"}},
			{Destination: "/dev/pts", Type: "devpts", Source: "devpts", Options: []string{"newinstance", "ptmxmode=0666", "mode=0620", "gid=5"}},
			{Destination: "/dev/shm", Type: "tmpfs", Source: "shm", Options: []string{"mode=1777"}},
		},
		Linux: &specs.Linux{
			Namespaces: []specs.LinuxNamespace{
				{Type: specs.PIDNamespace}, {Type: specs.MountNamespace}, {Type: specs.NetworkNamespace}, {Type: specs.IPCNamespace}, {Type: specs.UTSNamespace},
			},
			// runc adds /dev/null, the terminals and a few more.
			Resources:     &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Allow: false, Access: "rwm"}}},
			ReadonlyPaths: []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"},
		},
	}
}
