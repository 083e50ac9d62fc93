package gvisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
)

const cleanupLimit = time.Minute

// Boot implements sandbox.Runtime.
func (r *Runtime) Boot(ctx context.Context, spec sandbox.Spec) (sandbox.Sandbox, error) {
	spec, err := checkSpec(spec)
	var b *gvisorSandbox
	if err == nil {
		b, err = r.start(ctx, spec, "")
	}
	if err != nil {
		return nil, fmt.Errorf("boot sandbox %q: %w", spec.ID, err)
	}
	return b, nil
}

// start makes a sandbox from the snapshot in a directory, or boots one if that is empty.
func (r *Runtime) start(ctx context.Context, spec sandbox.Spec, snapshot string) (*gvisorSandbox, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	group, err := r.engine.cgroup(r.roster.Cgroup(spec.ID))
	if err != nil {
		return nil, err
	}
	if err := r.roster.Reserve(spec.ID); err != nil {
		return nil, err
	}
	b := r.newSandbox(spec.ID)
	b.record = record{Version: recordVersion, Shape: spec.Shape, Mounts: spec.Mounts, GPUs: spec.GPUs, Build: r.info.Build, Root: r.roots.key(spec), Cgroup: group}
	if err := b.launch(ctx, spec, snapshot); err != nil {
		cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupLimit)
		defer cancel()
		err = errors.Join(err, b.Kill(cleanup), r.engine.cleanUp(cleanup))
		b.Detach()
		return nil, err
	}
	b.watch()
	r.roster.Hold(b.ID, b)
	return b, nil
}

func (b *gvisorSandbox) launch(ctx context.Context, spec sandbox.Spec, snapshot string) error {
	if err := state.WriteJSON(b.Path(state.RecordFile), b.record); err != nil {
		return err
	}
	if err := b.runtime.roots.acquire(spec); err != nil {
		return err
	}
	stdin, err := state.MakeFIFO(b.Path(toGuest))
	if err != nil {
		return err
	}
	defer func() { _ = stdin.Close() }()
	stdout, err := makeOutput(b.Path(fromGuest))
	if err != nil {
		return err
	}
	defer func() { _ = stdout.Close() }()
	if b.stderr, err = state.MakeStderr(); err != nil {
		return err
	}

	root := b.runtime.roots.path(b.record.Root)
	if err := b.runtime.engine.start(ctx, b, launch{spec: spec, root: root, snapshot: snapshot, stdin: stdin, stdout: stdout}); err != nil {
		if kills, _ := b.record.Cgroup.OOMKills(); kills != (cgroup.OOMKills{}) {
			return fmt.Errorf("%w (it ran out of memory)", err)
		}
		return err
	}
	b.exposeStubs()
	return state.WriteJSON(b.Path(state.RecordFile), b.record)
}

// exposeStubs has the kernel's OOM killer take a guest process before the sentry, for when the agent is
// too slow. Later stubs are forked from one of these, and inherit the score.
func (b *gvisorSandbox) exposeStubs() {
	pids, err := b.record.Cgroup.PIDs()
	if err != nil {
		b.log.Warn("cannot list the sandbox's processes; its memory limit may kill all of it", "error", err)
	}
	for _, pid := range pids {
		if pid != b.record.Sentry.PID && pid != b.record.Gofer.PID {
			_ = os.WriteFile("/proc/"+strconv.Itoa(pid)+"/oom_score_adj", []byte("1000"), 0) // It may have exited.
		}
	}
}

// sentryNamespaces are those that runsc gives its sentry.
const sentryNamespaces = unix.CLONE_NEWCGROUP | unix.CLONE_NEWIPC | unix.CLONE_NEWNET | unix.CLONE_NEWNS |
	unix.CLONE_NEWPID | unix.CLONE_NEWUSER | unix.CLONE_NEWUTS

// sentryAttributes start a sentry without copying the driver's memory, which Go does for a new user namespace
// so that the child can wait for its maps. Here the maps are written after the exec instead. Until then the
// child is not root in its namespace, and keeps across the exec only the capabilities that are ambient.
func sentryAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{
		Setsid: true, Cloneflags: sentryNamespaces | unix.CLONE_VM | unix.CLONE_VFORK,
		AmbientCaps: []uintptr{
			unix.CAP_CHOWN, unix.CAP_DAC_OVERRIDE, unix.CAP_DAC_READ_SEARCH, unix.CAP_FOWNER, unix.CAP_FSETID, unix.CAP_SYS_PTRACE,
			// The sentry confines itself with these, and then gives them up.
			unix.CAP_SETGID, unix.CAP_SETPCAP, unix.CAP_SYS_ADMIN,
		},
	}
}

// spawn starts a sentry as our child, in its cgroup and namespaces. It returns our end of protocol.DriverFD.
func (s *ownSentry) spawn(b *gvisorSandbox, l launch) (*os.File, error) {
	null, nullErr := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	log, logErr := os.Create(b.Path(panicLog))
	defer func() { _, _ = null.Close(), log.Close() }()
	if err := errors.Join(nullErr, logErr); err != nil {
		return nil, err
	}
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	defer func() { _ = unix.Close(ends[1]) }()
	// Go's runtime must not keep its cgroup's files open, nor sample a heap that nobody profiles.
	debug := "GODEBUG=containermaxprocs=0,memprofilerate=0"
	if s.platform == protocol.KVM {
		debug += ",asyncpreemptoff=1" // as runsc has it there
	}
	// The sentry ignores the last argument, which tells an operator whose process this is.
	pid, err := b.record.Cgroup.Spawn(s.path, []string{sentryName, protocol.CommandRun, b.Dir}, &syscall.ProcAttr{
		Dir: b.Dir, Sys: sentryAttributes(),
		// It starts with the fewest threads, since it must drop each capability on every one. It raises both itself.
		Env: []string{debug, "GOMAXPROCS=1", "GOGC=off"},
		Files: []uintptr{
			null.Fd(), null.Fd(), log.Fd(), protocol.DriverFD: uintptr(ends[1]),
			protocol.StdinFD: l.stdin.Fd(), protocol.StdoutFD: l.stdout.Fd(), protocol.StderrFD: b.stderr.Fd(),
		},
	})
	if pid != 0 {
		err = errors.Join(err, b.takeSentry(pid), mapIdentities(pid), unix.SetNonblock(ends[0], true))
		// gVisor locks ranges of the guest's memory for a moment, to fault them in at once. It does without
		// where we may not raise the limit.
		_ = unix.Prlimit(pid, unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}, nil)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(ends[0]))
	}
	return os.NewFile(uintptr(ends[0]), sentryName), nil
}

// takeSentry takes hold of a child of this process, whose pid therefore cannot have passed to another.
func (b *gvisorSandbox) takeSentry(pid int) (err error) {
	if b.sentry, err = pidfd.Open(pid); err != nil {
		return fmt.Errorf("find the sentry: %w", err)
	}
	b.record.Sentry = b.sentry.Identity()
	return nil
}

// mapIdentities gives a child's user namespace each of our users and groups under the same number.
func mapIdentities(pid int) error {
	for _, name := range []string{"uid_map", "gid_map"} {
		own, err := os.ReadFile("/proc/self/" + name)
		if err != nil {
			return err
		}
		var theirs []byte
		for line := range strings.Lines(string(own)) {
			fields := strings.Fields(line) // the first id here, the first outside, and how many
			theirs = fmt.Appendln(theirs, fields[0], fields[0], fields[2])
		}
		if err := os.WriteFile(fmt.Sprintf("/proc/%d/%s", pid, name), theirs, 0); err != nil {
			return err
		}
	}
	return nil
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
