package pidfd_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/pprof"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
)

// sleeper has a name that a careless reading of /proc/PID/stat would trip over.
func sleeper(t *testing.T) *pidfd.Process {
	sleep, err := exec.LookPath("sleep")
	require.NoError(t, err)
	name := filepath.Join(t.TempDir(), "a) b (c")
	require.NoError(t, os.Symlink(sleep, name))
	pid, err := syscall.ForkExec(name, []string{"sleep", "900"}, nil)
	require.NoError(t, err)
	p, err := pidfd.Open(pid)
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = p.Signal(unix.SIGKILL)
		require.NoError(t, p.Wait(context.Background()))
		p.Close()
	})
	return p
}

func TestIdentityNamesOneProcess(t *testing.T) {
	p := sleeper(t)
	id := p.Identity()
	require.NotZero(t, id.Started)
	for _, other := range []pidfd.Identity{{PID: id.PID, Started: id.Started + 1, Boot: id.Boot}, {PID: id.PID, Started: id.Started}, {}} {
		_, err := pidfd.Find(other)
		require.ErrorIs(t, err, pidfd.ErrGone)
	}

	found, err := pidfd.Find(id)
	require.NoError(t, err)
	defer found.Close()
	require.False(t, found.Exited())
	require.NoError(t, found.Signal(unix.SIGKILL))
	require.NoError(t, found.Wait(t.Context()))
	require.True(t, p.Exited())
	require.ErrorIs(t, p.Signal(0), pidfd.ErrGone)
	_, err = pidfd.Find(id)
	require.ErrorIs(t, err, pidfd.ErrGone)
}

func TestWaitCanBeCancelledAndRepeated(t *testing.T) {
	p := sleeper(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, p.Wait(ctx), context.Canceled)
	require.NoError(t, p.Signal(unix.SIGKILL))
	require.NoError(t, p.Wait(t.Context()))
}

func TestWaitingHoldsNoThread(t *testing.T) {
	const waiters = 400
	p := sleeper(t)
	var group errgroup.Group
	for range waiters {
		handle, err := pidfd.Find(p.Identity())
		require.NoError(t, err)
		started := make(chan struct{})
		group.Go(func() error {
			defer handle.Close()
			close(started)
			return handle.Wait(t.Context())
		})
		<-started
	}
	require.NoError(t, p.Signal(unix.SIGKILL))
	require.NoError(t, group.Wait())
	require.Less(t, pprof.Lookup("threadcreate").Count(), waiters/2)
}
