package share_test

import (
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/channel"
	guest "github.com/paddock-rl/paddock/internal/guest/machine/share"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/share"
)

// Most of these tests run both ends, with this host's kernel in the guest's place.
// This process serves the mounts, so it opens files there with package unix, or in another process.

// TestMain runs the tests in a mount namespace, so that not even a crash leaves a mount.
func TestMain(m *testing.M) {
	const unshared = "PADDOCK_SHARE_TEST_UNSHARED"
	if os.Getenv(unshared) != "" {
		_ = flag.Set("rapid.seed", "1")
		_ = flag.Set("rapid.checks", "30")
		_ = flag.Set("rapid.nofailfile", "true")
		os.Exit(m.Run())
	}
	runtime.LockOSThread()
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), unshared+"=1"), os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL}
	if err := cmd.Run(); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

// socketPair returns the guest's end of a port, and a way to open the host's end again and again.
func socketPair(t *testing.T) (*os.File, func() *os.File) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	port := os.NewFile(uintptr(fds[0]), "guest")
	t.Cleanup(func() {
		port.Close()
		unix.Close(fds[1])
	})
	return port, func() *os.File {
		fd, err := unix.FcntlInt(uintptr(fds[1]), unix.F_DUPFD_CLOEXEC, 0)
		assert.NoError(t, err)
		return os.NewFile(uintptr(fd), "host")
	}
}

// rig is a guest with one mount, and a host that is replaced whenever it dies.
type rig struct {
	t      *testing.T
	dir    string // where the guest has the mount
	source string
	spool  string
	dial   func() *os.File
	stop   func()
	// dieIn, if positive, counts the host's writes down to one that it dies in the middle of.
	dieIn  atomic.Int32
	deaths atomic.Int32
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, dir: t.TempDir(), source: t.TempDir(), spool: t.TempDir()}
	require.NoError(t, os.Chmod(filepath.Dir(r.dir), 0o755))
	var port *os.File
	port, r.dial = socketPair(t)
	g := guest.NewGuest(r.spool)
	var serving sync.WaitGroup
	serving.Go(func() { assert.ErrorIs(t, g.Serve(port), channel.ErrBroken) })
	require.NoError(t, g.Mount(0, r.dir, false))
	r.serve(r.source)
	t.Cleanup(func() {
		assert.NoError(t, unix.Unmount(r.dir, unix.MNT_DETACH))
		r.stop()
		port.Close()
		serving.Wait()
	})
	return r
}

func (r *rig) serve(source string) {
	quit := make(chan struct{})
	var keeper sync.WaitGroup
	r.stop = sync.OnceFunc(func() {
		close(quit)
		keeper.Wait()
	})
	keeper.Go(func() {
		for {
			server, err := share.Start(&mortal{ReadWriteCloser: r.dial(), rig: r}, []sandbox.Mount{{Source: source, Target: "/mnt"}}, func(int64) {})
			if !assert.NoError(r.t, err) {
				return
			}
			select {
			case <-quit:
				server.Close()
				return
			case <-server.Done():
				assert.ErrorIs(r.t, server.Err(), channel.ErrBroken)
			}
		}
	})
}

type mortal struct {
	io.ReadWriteCloser
	rig *rig
}

func (m *mortal) Write(p []byte) (int, error) {
	if m.rig.dieIn.Load() > 0 && m.rig.dieIn.Add(-1) == 0 {
		m.rig.deaths.Add(1)
		n, _ := m.ReadWriteCloser.Write(p[:len(p)-1])
		return n, errors.New("the host died")
	}
	return m.ReadWriteCloser.Write(p)
}

func (r *rig) path(name string) string { return filepath.Join(r.dir, name) }

// sh runs a script in the mount, and returns its output.
func (r *rig) sh(script string) string {
	r.t.Helper()
	out, err := exec.CommandContext(r.t.Context(), "bash", "-euc", `cd "$0"; umask 022; `+script, r.dir).CombinedOutput()
	require.NoError(r.t, err, "%s", out)
	return strings.TrimSpace(string(out))
}

// describe returns all that matters about each file under a directory of the host.
func describe(t require.TestingT, dir string, withTimes bool) map[string]string {
	files := map[string]string{}
	require.NoError(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		require.NoError(t, err)
		var s unix.Stat_t
		require.NoError(t, unix.Lstat(path, &s))
		text, _ := os.Readlink(path)
		if s.Mode&unix.S_IFMT == unix.S_IFREG {
			data, err := os.ReadFile(path)
			require.NoError(t, err)
			text = fmt.Sprintf("%d bytes, sum %x", len(data), crc32.ChecksumIEEE(data))
		}
		if withTimes {
			text += fmt.Sprint(" ", s.Mtim, s.Ctim)
		}
		files[strings.TrimPrefix(path, dir)] = fmt.Sprintf("%o %d:%d %d %s", s.Mode, s.Uid, s.Gid, s.Nlink, text)
		return nil
	}))
	return files
}
