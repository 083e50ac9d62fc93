package gvisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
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
