package gvisor

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/sandbox/internal/state"
	"github.com/paddock-rl/paddock/sandbox/pidfd"
)

// workDir is how runsc is told of the sandbox's directory, in which it runs. The real name could hold
// characters that runsc splits a flag at, or takes for a pattern.
const workDir = "/proc/self/cwd"

// runsc prepares a command on this sandbox, to be given to run. The id is added as the last argument.
func (b *box) runsc(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, b.runtime.config.Runsc, slices.Concat([]string{"--root=" + workDir, "--log=" + runscLog}, args, []string{b.ID})...)
	cmd.Dir = b.Dir
	// The gofer would inherit our environment, with any secret in it.
	cmd.Env = []string{}
	// A runsc that outlived us could make anew what the next process has just removed.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }
	return cmd
}

func (b *box) run(ctx context.Context, cmd *exec.Cmd) error {
	// Pdeathsig goes by the thread that forked, which must therefore last.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = os.Truncate(b.Path(runscLog), 0)
	err := cmd.Run()
	if err == nil {
		return nil
	}
	if cmd.Process != nil {
		reapGroup(cmd.Process.Pid)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	// The log holds JSON objects, and the first is nearest to the cause.
	var entry struct{ Msg string }
	if json.NewDecoder(bytes.NewReader(b.head(runscLog))).Decode(&entry) == nil {
		err = errors.New(state.OneLine(entry.Msg))
	}
	if crash := b.head(panicLog); len(crash) > 0 {
		return fmt.Errorf("runsc: %w; the sentry said: %s", err, state.OneLine(string(crash)))
	}
	return fmt.Errorf("runsc: %w", err)
}

var becomeSubreaper = sync.OnceValue(func() error {
	return os.NewSyscallError("become a subreaper", unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
})

// reapGroup reaps what a runsc that was killed has left us in its process group, such as the hook.
func reapGroup(pgid int) {
	for {
		if _, err := unix.Wait4(-pgid, nil, unix.WALL, nil); err != nil && !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

// reapStrays reaps the sentry and gofer of a failed start, whose pids runsc never told. A dead process
// is in no cgroup, so they are known by being dead children of ours that were PID 1 of a namespace.
// That may catch another sandbox's, which does no harm: nothing reads their exit status.
func reapStrays(ctx context.Context) error {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return err
	}
	parent := fmt.Sprintf("\nPPid:\t%d\n", os.Getpid())
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		data, _ := os.ReadFile("/proc/" + entry.Name() + "/status") // It may have gone.
		status := string(data)
		// A process has no VmSize from the moment that it begins to exit.
		if !strings.Contains(status, parent) || !strings.Contains(status, fmt.Sprintf("\nNSpid:\t%d\t1\n", pid)) || strings.Contains(status, "\nVmSize:") {
			continue
		}
		p, err := pidfd.Open(pid)
		if err == nil {
			err = p.Wait(ctx)
			p.Close()
		}
		if err != nil && !errors.Is(err, pidfd.ErrGone) {
			return err
		}
	}
	return nil
}
