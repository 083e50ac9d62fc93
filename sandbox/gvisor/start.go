package gvisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/sandbox"
	"github.com/paddock-rl/paddock/sandbox/cgroup"
	"github.com/paddock-rl/paddock/sandbox/internal/state"
	"github.com/paddock-rl/paddock/sandbox/pidfd"
)

const (
	// goferLogBytes bounds the gofer's log, which has about 4 kB unless a guest provokes warnings.
	goferLogBytes = 256 << 10
	cleanupLimit  = time.Minute
)

// Boot implements sandbox.Runtime.
func (r *Runtime) Boot(ctx context.Context, spec sandbox.Spec) (sandbox.Sandbox, error) {
	spec, err := checkSpec(spec)
	var b *box
	if err == nil {
		b, err = r.start(ctx, spec, "run")
	}
	if err != nil {
		return nil, fmt.Errorf("boot sandbox %q: %w", spec.ID, err)
	}
	return b, nil
}

// start makes a sandbox with one run of runsc, whose subcommand is verb.
func (r *Runtime) start(ctx context.Context, spec sandbox.Spec, verb ...string) (*box, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if err := becomeSubreaper(); err != nil {
		return nil, err
	}
	group, err := cgroup.Locate(r.roster.CgroupParent(), spec.ID)
	if err != nil {
		return nil, err
	}
	if err := r.roster.Reserve(spec.ID); err != nil {
		return nil, err
	}
	b := r.newBox(spec.ID)
	b.record = record{Version: recordVersion, Shape: spec.Shape, Mounts: spec.Mounts, GPUs: spec.GPUs, Build: r.info.Build, Root: r.roots.key(spec), Cgroup: group}
	if err := b.launch(ctx, spec, verb); err != nil {
		cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupLimit)
		defer cancel()
		err = errors.Join(err, b.Kill(cleanup), reapStrays(cleanup))
		b.Detach()
		return nil, err
	}
	b.watch()
	r.roster.Hold(b.ID, b)
	return b, nil
}

func (b *box) launch(ctx context.Context, spec sandbox.Spec, verb []string) error {
	if err := state.WriteJSON(b.Path(state.RecordFile), b.record); err != nil {
		return err
	}
	if err := b.runtime.roots.acquire(spec); err != nil {
		return err
	}
	group := b.record.Cgroup
	if err := group.Create(startLimits(spec)); err != nil {
		return err
	}
	defer cgroup.EaseMoves()() // Its first move holds the lock that making a group needs.
	if err := state.WriteJSON(b.Path("config.json"), bundle(spec, b.runtime.roots.path(b.record.Root), group)); err != nil {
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

	cmd := b.runsc(ctx, append(append(b.startFlags(), verb...), "--detach", "--bundle="+b.Dir)...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, b.stderr
	if err := b.run(ctx, cmd); err != nil {
		if kills, _ := group.OOMKills(); kills != (cgroup.OOMKills{}) {
			return fmt.Errorf("%w (it ran out of memory)", err)
		}
		return err
	}
	if err := b.findProcesses(); err != nil {
		return err
	}
	if err := b.checkDevices(); err != nil {
		return err
	}
	b.exposeStubs()
	return state.WriteJSON(b.Path(state.RecordFile), b.record)
}

func (b *box) startFlags() []string {
	return []string{
		"--network=none", "--host-uds=none", "--host-fifo=none", "--allow-suid", "--host-settings=ignore",
		// It widens the sentry's seccomp filter, so no other sandbox has it.
		"--nvproxy=" + strconv.FormatBool(len(b.record.GPUs) > 0),
		fmt.Sprintf("--overlay2=root:dir=%s,size=%dm", workDir, b.record.Shape.DiskMB),
		// Restore has compared what matters. The cgroup, the hook and the sources of mounts differ by design.
		"--restore-spec-validation=ignore",
		// The sentry's own log stays off, since the guest could fill it.
		"--panic-log=" + panicLog, "--traceback=single", "--final-metrics-log=" + exitMetrics,
		"--debug-log=" + goferLog, "--debug-command=gofer",
	}
}

// findProcesses takes hold of the two processes that runsc has left running.
func (b *box) findProcesses() error {
	data, err := os.ReadFile(b.Path(fmt.Sprintf("%s_sandbox:%[1]s.state", b.ID)))
	if err != nil {
		return fmt.Errorf("read runsc's state: %w", err)
	}
	var status struct {
		GoferPid int
		Sandbox  struct{ Pid int }
	}
	if err := json.Unmarshal(data, &status); err != nil {
		return fmt.Errorf("read runsc's state: %w", err)
	}
	// Both are our children now, so their pids cannot have passed to others.
	if b.sentry, err = pidfd.Open(status.Sandbox.Pid); err != nil {
		return fmt.Errorf("find the sentry: %w", err)
	}
	if b.gofer, err = pidfd.Open(status.GoferPid); err != nil {
		return fmt.Errorf("find the gofer: %w", err)
	}
	b.record.Sentry, b.record.Gofer = b.sentry.Identity(), b.gofer.Identity()
	// The log is the only file that the gofer writes: the sentry writes to mounts by itself.
	if err := unix.Prlimit(status.GoferPid, unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: goferLogBytes, Max: goferLogBytes}, nil); err != nil {
		return fmt.Errorf("bound the gofer's log: %w", err)
	}
	return nil
}

// exposeStubs has the kernel's OOM killer take a guest process before the sentry, for when the agent is
// too slow. Later stubs are forked from one of these, and inherit the score.
func (b *box) exposeStubs() {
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
