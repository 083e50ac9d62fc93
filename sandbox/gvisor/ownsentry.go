package gvisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/sandbox/cgroup"
	"github.com/paddock-rl/paddock/sandbox/gvisor/sentry/protocol"
	"github.com/paddock-rl/paddock/sandbox/internal/state"
	"github.com/paddock-rl/paddock/sandbox/pidfd"
)

const (
	sentryName = "paddock-sentry"
	// sentryNamespaces are those that runsc gives its sentry.
	sentryNamespaces = unix.CLONE_NEWCGROUP | unix.CLONE_NEWIPC | unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWUTS
	// threadsPerProcess is how many threads a guest may have for each process that its shape allows.
	threadsPerProcess = 16
)

// ownSentry is the engine that runs paddock-sentry.
type ownSentry struct {
	path, platform string

	// mu is held while a filter is built, which takes some tens of milliseconds for each of three profiles.
	mu      sync.Mutex
	filters map[protocol.Profile]protocol.Filter
}

func openOwnSentry(config Config) (*ownSentry, engineBuild, error) {
	path, build, err := findProgram(sentryName, config.Sentry, protocol.CommandVersion, protocol.VersionPrefix)
	if err == nil {
		err = widenDescriptorTable()
	}
	return &ownSentry{path: path, platform: config.Platform, filters: map[protocol.Profile]protocol.Filter{}}, build, err
}

// widenDescriptorTable keeps a descriptor with a high number open, so that each child inherits a table with
// room for what a sentry opens. A process with threads waits 10 ms or more each time that its table doubles.
var widenDescriptorTable = sync.OnceValue(func() error {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return err
	}
	defer func() { _ = null.Close() }()
	_, err = unix.FcntlInt(null.Fd(), unix.F_DUPFD_CLOEXEC, 1000)
	return os.NewSyscallError("open a thousandth descriptor", err)
})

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
	request, err := requestFile(profile)
	if err != nil {
		return filter, err
	}
	defer func() { _ = request.Close() }()
	cmd := exec.CommandContext(ctx, s.path, protocol.CommandFilter)
	cmd.Env, cmd.ExtraFiles, cmd.SysProcAttr = []string{}, []*os.File{request}, &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID}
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

// requestFile returns a file in memory that holds v, for protocol.RequestFD.
func requestFile(v any) (*os.File, error) {
	data, err := json.Marshal(v)
	if err != nil {
		return nil, err
	}
	fd, err := unix.MemfdCreate("request", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "request")
	if _, err := file.WriteAt(data, 0); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func (s *ownSentry) start(ctx context.Context, b *box, l launch) (err error) {
	shape := l.spec.Shape
	config := protocol.Config{
		ID: b.ID, Spec: bundle(l.spec, l.root, threadsPerProcess*shape.Processes), Snapshot: l.snapshot,
		Profile: protocol.Profile{Platform: s.platform, Mounts: len(l.spec.Mounts) > 0, GPUs: len(l.spec.GPUs) > 0},
		VCPUs:   shape.VCPUs, MemoryMB: shape.MemoryMB, DiskMB: shape.DiskMB, Processes: shape.Processes,
	}
	if config.Filter, err = s.filter(ctx, config.Profile); err != nil {
		return err
	}
	if err := b.record.Cgroup.Create(hostLimits(l.spec)); err != nil {
		return err
	}
	ready, readyEnd, err := os.Pipe()
	if err != nil {
		return err
	}
	defer func() { _ = ready.Close() }()
	if err := errors.Join(s.spawn(b, config, l, readyEnd), readyEnd.Close()); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = ready.Close() })()
	switch _, err := ready.Read(make([]byte, 1)); {
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, io.EOF):
		if words := state.OneLine(string(b.head(panicLog))); words != "" {
			return errors.New(words)
		}
		return errors.New(sentryName + " was killed while it started")
	default:
		return err
	}
}

// spawn starts the sentry as our child, in its cgroup and namespaces.
func (s *ownSentry) spawn(b *box, config protocol.Config, l launch, ready *os.File) error {
	request, requestErr := requestFile(config)
	null, nullErr := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	log, logErr := os.Create(b.Path(panicLog))
	defer func() { _, _, _ = request.Close(), null.Close(), log.Close() }()
	if err := errors.Join(requestErr, nullErr, logErr); err != nil {
		return err
	}
	// The runtime must not keep its cgroup's files open, nor sample a heap that nobody profiles.
	debug := "GODEBUG=containermaxprocs=0,memprofilerate=0"
	if s.platform == protocol.KVM {
		debug += ",asyncpreemptoff=1" // as runsc has it there
	}
	// The sentry ignores the last argument, which tells an operator whose process this is.
	pid, err := b.record.Cgroup.Spawn(s.path, []string{sentryName, protocol.CommandRun, b.Dir}, &syscall.ProcAttr{
		Dir: b.Dir, Env: []string{debug, fmt.Sprint("GOMAXPROCS=", max(config.VCPUs, 2))},
		Files: []uintptr{
			null.Fd(), null.Fd(), log.Fd(), protocol.RequestFD: request.Fd(), protocol.ReadyFD: ready.Fd(),
			protocol.StdinFD: l.stdin.Fd(), protocol.StdoutFD: l.stdout.Fd(), protocol.StderrFD: b.stderr.Fd(),
		},
		Sys: &syscall.SysProcAttr{Setsid: true, Cloneflags: sentryNamespaces},
	})
	if pid != 0 {
		var openErr error
		if b.sentry, openErr = pidfd.Open(pid); openErr == nil {
			b.record.Sentry = b.sentry.Identity()
		}
		err = errors.Join(err, openErr)
	}
	if err != nil {
		return fmt.Errorf("start %s: %w", sentryName, err)
	}
	return nil
}

// cleanUp has nothing to do, since the box knew the sentry from its first moment.
func (*ownSentry) cleanUp(context.Context) error { return nil }

func (*ownSentry) pause(ctx context.Context, b *box) error {
	return callSentry(ctx, b.Path(protocol.ControlSocket), protocol.MethodPause)
}

func (*ownSentry) resume(ctx context.Context, b *box) error {
	return callSentry(ctx, b.Path(protocol.ControlSocket), protocol.MethodResume)
}

func (*ownSentry) checkpoint(ctx context.Context, b *box, dir string) error {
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

func (*ownSentry) export(ctx context.Context, b *box, layer *layerWriter) error {
	return throughPipe(ctx, func(w *os.File) error {
		return callSentry(ctx, b.Path(protocol.ControlSocket), protocol.MethodExport, w)
	}, layer.convert)
}
