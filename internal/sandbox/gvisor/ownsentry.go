package gvisor

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

const (
	sentryName = "paddock-sentry"
	// threadsPerProcess is how many threads a guest may have for each process that its shape allows.
	threadsPerProcess = 16
)

// ownSentry is the engine that runs paddock-sentry.
type ownSentry struct {
	path, platform string
	loadFile       string

	// mu is held while a filter is built, which takes some tens of milliseconds for each of three profiles.
	mu      sync.Mutex
	filters map[protocol.Profile]protocol.Filter
}

func openOwnSentry(config Config) (*ownSentry, engineBuild, error) {
	path, build, err := findProgram(sentryName, config.Sentry, protocol.CommandVersion, protocol.VersionPrefix)
	if err == nil {
		err = widenDescriptorTable()
	}
	return &ownSentry{
		path: path, platform: config.Platform, loadFile: filepath.Join(config.Dir, loadFile),
		filters: map[protocol.Profile]protocol.Filter{},
	}, build, err
}

func (*ownSentry) cgroup(parent, id string) (*cgroup.Group, error) {
	group, err := cgroup.Locate(parent, id)
	if err == nil {
		group.DropUnusedControllers()
	}
	return group, err
}

// filter returns the seccomp filter of a profile. Compiling one would be a third of a sandbox's start.
func (s *ownSentry) filter(ctx context.Context, profile protocol.Profile) (protocol.Filter, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	filter, ok := s.filters[profile]
	if ok {
		return filter, nil
	}
	request, err := json.Marshal(profile)
	if err != nil {
		return filter, err
	}
	cmd := exec.CommandContext(ctx, s.path, protocol.CommandFilter)
	cmd.Env, cmd.Stdin, cmd.SysProcAttr = []string{}, bytes.NewReader(request), &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID}
	out, err := cmd.Output()
	if ctx.Err() != nil {
		return filter, ctx.Err()
	}
	if failed, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%w: %s", err, state.OneLine(string(failed.Stderr)))
	}
	if err == nil {
		err = json.Unmarshal(out, &filter)
	}
	if err != nil {
		return filter, fmt.Errorf("build the sentry's seccomp filter: %w", err)
	}
	s.filters[profile] = filter
	return filter, nil
}

func (s *ownSentry) start(ctx context.Context, b *gvisorSandbox, l launch) (err error) {
	shape := l.spec.Shape
	config := protocol.Config{
		ID: b.ID, Spec: bundle(l.spec, l.root, threadsPerProcess*shape.Processes), Snapshot: l.snapshot, LoadFile: s.loadFile,
		Profile: protocol.Profile{Platform: s.platform, Mounts: len(l.spec.Mounts) > 0, GPUs: len(l.spec.GPUs) > 0},
		VCPUs:   shape.VCPUs, MemoryMB: shape.MemoryMB, DiskMB: shape.DiskMB, Processes: shape.Processes,
	}
	if config.Filter, err = s.filter(ctx, config.Profile); err != nil {
		return err
	}
	if err := b.record.Cgroup.Create(hostLimits(l.spec)); err != nil {
		return err
	}
	socket, err := s.spawn(b, l)
	if err != nil {
		return fmt.Errorf("start %s: %w", sentryName, err)
	}
	defer func() { _ = socket.Close() }()
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	if err = json.NewEncoder(socket).Encode(config); err == nil {
		_, err = socket.Read(make([]byte, 1))
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case hungUp(err):
		if words := state.OneLine(string(b.head(panicLog))); words != "" {
			return errors.New(words)
		}
		return errors.New(sentryName + " was killed while it started")
	default:
		return err
	}
}

// cleanUp has nothing to do, since the sandbox knew the sentry from its first moment.
func (*ownSentry) cleanUp(context.Context) error { return nil }

func (*ownSentry) pause(ctx context.Context, b *gvisorSandbox) error {
	return callSentry(ctx, b.Path(protocol.ControlSocket), protocol.MethodPause)
}

func (*ownSentry) resume(ctx context.Context, b *gvisorSandbox) error {
	return callSentry(ctx, b.Path(protocol.ControlSocket), protocol.MethodResume)
}

func (*ownSentry) checkpoint(ctx context.Context, b *gvisorSandbox, dir string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	var files []*os.File
	for _, name := range protocol.SnapshotFiles {
		file, err := os.OpenFile(filepath.Join(dir, name), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o644)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		files = append(files, file)
	}
	return callSentry(ctx, b.Path(protocol.ControlSocket), protocol.MethodCheckpoint, files...)
}

func (*ownSentry) export(ctx context.Context, b *gvisorSandbox, layer *layerWriter) error {
	return throughPipe(ctx, func(w *os.File) error {
		return callSentry(ctx, b.Path(protocol.ControlSocket), protocol.MethodExport, w)
	}, layer.convert)
}
