package gvisor

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/internal/atomicfile"
	"github.com/paddock-rl/paddock/internal/guest/rootfs"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

// Platforms are the ways in which gVisor may intercept a guest's system calls. The first is the default.
var Platforms = []string{protocol.Systrap, protocol.KVM}

// CheckPlatform refuses a name that is not one of Platforms.
func CheckPlatform(name string) error {
	if !slices.Contains(Platforms, name) {
		return fmt.Errorf("gVisor's platform must be %s, not %q", strings.Join(Platforms, " or "), name)
	}
	return nil
}

// engine is the program that runs gVisor: paddock-sentry, or runsc.
type engine interface {
	// cgroup says where a sandbox's cgroup belongs.
	cgroup(parent, id string) (*cgroup.Group, error)
	// start makes that cgroup, and returns once the guest runs in it. It sets the sandbox's processes, in
	// its record too.
	start(ctx context.Context, b *gvisorSandbox, l launch) error
	// cleanUp follows a start that failed, once the sandbox has been killed.
	cleanUp(ctx context.Context) error
	// pause and resume stop and continue the guest. Both are safe to repeat, also in a later process.
	pause(ctx context.Context, b *gvisorSandbox) error
	resume(ctx context.Context, b *gvisorSandbox) error
	// checkpoint writes gVisor's files of a snapshot into dir.
	checkpoint(ctx context.Context, b *gvisorSandbox, dir string) error
	// awaitCheckpoint follows resume, and returns once no checkpoint of an earlier process holds the guest still.
	awaitCheckpoint(ctx context.Context, b *gvisorSandbox) error
	// export adds the guest's changes to layer.
	export(ctx context.Context, b *gvisorSandbox, layer *layerWriter) error
	// listUpper lists all of the writable layer, sorted by path.
	listUpper(ctx context.Context, b *gvisorSandbox) ([]sandbox.Change, error)
}

// engineBuild identifies an engine's programs.
type engineBuild struct {
	// version is for people.
	version string
	digest  string
}

// launch is what an engine starts a sandbox with.
type launch struct {
	spec sandbox.Spec
	// root is the mounted root. snapshot is the directory to restore, or is empty for a boot.
	root, snapshot string
	// stdin and stdout are the guest's ends of the channel.
	stdin, stdout *os.File
}

// Layout is raised whenever this package builds a sandbox in a way that older snapshots do not fit.
type Layout int

const (
	// FirstLayout has an agent that answers DNS on 127.0.0.1.
	FirstLayout   Layout = 1
	currentLayout Layout = 2
)

// nameserver is where the agent answers DNS.
func (l Layout) nameserver() string {
	if l == FirstLayout {
		return "127.0.0.1"
	}
	return rootfs.Nameserver
}

// identify picks the engine, works out Info, and installs the agent as a layer.
func (r *Runtime) identify() (err error) {
	var kernel engineBuild
	if r.config.Runsc != "" {
		r.engine, kernel, err = openRunsc(r.config)
	} else {
		r.engine, kernel, err = openOwnSentry(r.config)
	}
	if err != nil {
		return err
	}
	if r.config.Platform != Platforms[0] {
		kernel.digest += " " + r.config.Platform
	}
	agentDigest, err := digest(r.config.Agent)
	if err != nil {
		return fmt.Errorf("read the agent: %w", err)
	}
	r.roots.layout = r.config.Layout
	r.roots.agentLayer = filepath.Join(r.config.Dir, "agents", agentDigest[:32])
	if err := installAgent(r.config.Agent, r.roots.agentLayer); err != nil {
		return fmt.Errorf("install the agent: %w", err)
	}
	features, err := cpuFeatures()
	if err != nil {
		return err
	}
	build := sha256.Sum256(fmt.Appendln(nil, r.config.Layout, kernel.digest, agentDigest, runtime.GOARCH, features))
	r.info = sandbox.Info{Name: "gvisor", Version: kernel.version, Build: hex.EncodeToString(build[:16])}
	return r.roots.pruneAgents()
}

func digest(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = f.Close() }()
	sum := sha256.New()
	if _, err := io.Copy(sum, f); err != nil {
		return "", err
	}
	return hex.EncodeToString(sum.Sum(nil)), nil
}

// findProgram returns the real path of a program, its digest, and the rest of the line that it prints
// after prefix when it is run with arg.
func findProgram(name, path, arg, prefix string) (string, engineBuild, error) {
	var build engineBuild
	path, err := exec.LookPath(path)
	if err == nil {
		path, err = state.RealPath(path)
	}
	if err != nil {
		return "", build, fmt.Errorf("find %s: %w", name, err)
	}
	if build.digest, err = digest(path); err != nil {
		return "", build, fmt.Errorf("read %s: %w", name, err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), controlLimit)
	defer cancel()
	out, err := exec.CommandContext(ctx, path, arg).Output()
	if err != nil {
		return "", build, fmt.Errorf("run %s %s: %w", path, arg, err)
	}
	line, _, _ := strings.Cut(string(out), "\n")
	var ok bool
	build.version, ok = strings.CutPrefix(line, prefix)
	if !ok {
		return "", build, fmt.Errorf("%s is not %s: %s printed %.80q", path, name, arg, line)
	}
	return path, build, nil
}

func cpuFeatures() (string, error) {
	info, err := os.ReadFile("/proc/cpuinfo")
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(info)) {
		key, value, _ := strings.Cut(line, ":")
		key = strings.TrimSpace(key)
		if key == "flags" || key == "Features" {
			return strings.TrimSpace(value), nil
		}
	}
	return "", errors.New("/proc/cpuinfo lists no CPU features")
}

// installAgent copies the agent, so that replacing the original cannot change a running sandbox.
func installAgent(source, layer string) error {
	target := filepath.Join(layer, agentPath)
	if _, err := os.Stat(target); err == nil {
		return nil
	}
	program, err := os.ReadFile(source)
	if err != nil {
		return err
	}
	if err := rootfs.MakeDirs(filepath.Dir(target)); err != nil {
		return err
	}
	return atomicfile.Write(target, program, 0o755)
}
