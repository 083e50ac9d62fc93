package conformance

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"

	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

// checkTimeout only keeps a broken runtime from hanging the suite.
const (
	checkTimeout         = 3 * time.Minute
	emulatedCheckTimeout = 15 * time.Minute
)

// Host is a runtime under test. A runtime's own tests may use it for checks that are not general.
type Host struct {
	T
	Runtime Runtime
	// Dir is the state directory.
	Dir string

	ctx  context.Context
	open func(dir string) Runtime
	ids  []string
	seen []pidfd.Identity
	// template is nil outside a suite.
	template *template
}

// NewHost opens a runtime. When the test ends it kills every sandbox, and fails if one has left a trace.
func NewHost[Test T](t Test, open Open[Test]) *Host {
	// The name is too long for a socket's address, and has all that mount options, flags and patterns treat specially.
	dir := filepath.Join(t.TempDir(), `a b,c:d=e\[*?%ID%`+strings.Repeat("x", 120))
	h := &Host{T: t, Runtime: open(t, dir), Dir: dir, open: func(dir string) Runtime { return open(t, dir) }}
	_, err := toolchain.BaseRoot(t.Context()) // Making it must not use up the check's time.
	require.NoError(t, err)
	var cancel context.CancelFunc
	h.ctx, cancel = context.WithTimeout(t.Context(), scaled(h, checkTimeout, emulatedCheckTimeout))
	t.Cleanup(func() {
		cancel()
		h.killAll()
		require.NoError(t, h.Runtime.Close())
		h.requireNoTrace()
	})
	return h
}

// Context ends with the test, or when it has taken far too long.
func (h *Host) Context() context.Context { return h.ctx }

// Reopen closes the runtime and opens another, as a restart of the driver would.
func (h *Host) Reopen() {
	require.NoError(h, h.Runtime.Close())
	h.Runtime = h.open(h.Dir)
}

// Spec describes a small sandbox with a new id, on the base root with the layers above it.
func (h *Host) Spec(layers ...string) sandbox.Spec {
	base, err := toolchain.BaseRoot(h.ctx)
	require.NoError(h, err)
	return sandbox.Spec{
		ID:     h.newID(),
		Shape:  h.shape(),
		Weight: 1000,
		Layers: append([]string{base}, layers...),
	}
}

func (h *Host) shape() sandbox.Shape {
	return scaled(h,
		sandbox.Shape{VCPUs: 2, MemoryMB: 256, DiskMB: 64, Processes: 128},
		sandbox.Shape{VCPUs: 1, MemoryMB: 128, DiskMB: 32, Processes: 64})
}

// scaled picks how much to ask of a guest. One that is emulated runs some twenty times slower.
func scaled[Amount any](h *Host, native, emulated Amount) Amount {
	if h.Runtime.Info().Emulated {
		return emulated
	}
	return native
}

func (h *Host) newID() string {
	id := strings.ToLower(rand.Text())
	h.ids = append(h.ids, id)
	return id
}

// Eventually waits for something that gives no signal.
func (h *Host) Eventually(what string, happened func() bool) {
	h.Helper()
	tick := time.Tick(20 * time.Millisecond)
	for !happened() {
		select {
		case <-tick:
		case <-h.ctx.Done():
			h.Fatalf("gave up waiting until %s", what)
		}
	}
}

// elapse lets time pass, for the checks that are about time.
func (h *Host) elapse(d time.Duration) { _ = clock.Sleep(h.ctx, d) }

// PIDs lists the host processes of a sandbox, and notes that they must be gone by the end of the test.
func (h *Host) PIDs(id string) []int {
	files, err := filepath.Glob("/proc/[0-9]*/cgroup")
	require.NoError(h, err)
	var pids []int
	for _, file := range files {
		if groups, _ := os.ReadFile(file); !strings.Contains(string(groups), "/"+id+"\n") {
			continue
		}
		pid, err := strconv.Atoi(filepath.Base(filepath.Dir(file)))
		require.NoError(h, err)
		if p, err := pidfd.Open(pid); err == nil {
			pids, h.seen = append(pids, pid), append(h.seen, p.Identity())
			p.Close()
		}
	}
	return pids
}

// cgroupDirs finds a sandbox's cgroup in every hierarchy.
func cgroupDirs(ids ...string) (dirs []string) {
	_ = filepath.WalkDir(cgroup.Mountpoint, func(path string, entry fs.DirEntry, err error) error {
		for _, id := range ids {
			if err == nil && entry.Name() == id {
				dirs = append(dirs, path)
			}
		}
		return nil // Other groups come and go meanwhile.
	})
	return dirs
}

// ControlFile returns the path of the first of the named files that a sandbox's cgroup has.
func (h *Host) ControlFile(id string, names ...string) string {
	for _, dir := range cgroupDirs(id) {
		for _, name := range names {
			if _, err := os.Stat(filepath.Join(dir, name)); err == nil {
				return filepath.Join(dir, name)
			}
		}
	}
	h.Fatalf("sandbox %s has no cgroup with any of %q", id, names)
	return ""
}

func (h *Host) killAll() {
	ctx, cancel := context.WithTimeout(context.Background(), checkTimeout)
	defer cancel()
	ids, err := h.Runtime.List()
	require.NoError(h, err)
	groups := cgroupDirs(ids...)
	h.Reopen()
	for _, id := range ids {
		h.PIDs(id)
		s, adoptErr := h.Runtime.Adopt(ctx, id)
		if adoptErr == nil {
			adoptErr = s.Kill(ctx)
		}
		err = errors.Join(err, adoptErr)
	}
	require.NoError(h, err)
	for _, dir := range groups {
		require.Absent(h, filepath.Dir(dir))
	}
}

func (h *Host) requireNoTrace() {
	h.Helper()
	for _, id := range h.seen {
		p, err := pidfd.Find(id)
		if err == nil {
			p.Close()
		}
		require.ErrorIs(h, err, pidfd.ErrGone, "process %d is left, alive or as a zombie", id.PID)
	}
	require.Empty(h, cgroupDirs(h.ids...))
	mounted, err := mountinfo.GetMounts(mountinfo.PrefixFilter(h.Dir))
	require.NoError(h, err)
	require.Empty(h, mounted)
	require.NoError(h, filepath.WalkDir(h.Dir, func(path string, _ fs.DirEntry, err error) error {
		for _, id := range h.ids {
			require.NotContains(h, path, id)
		}
		return err
	}))
}

// diskUse adds up the named files in the state directory, apart from mounted roots.
func (h *Host) diskUse() (bytes int64) {
	require.NoError(h, filepath.WalkDir(h.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if mounted, _ := mountinfo.Mounted(path); mounted {
			return fs.SkipDir
		}
		info, err := entry.Info()
		if err == nil {
			bytes += info.Size()
		}
		return err
	}))
	return bytes
}
