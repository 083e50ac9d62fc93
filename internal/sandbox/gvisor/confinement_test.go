package gvisor_test

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
)

// confined is a running sentry, as the host sees it.
type confined struct {
	t    *testing.T
	pid  int
	pids []int // with its stubs
}

func (c confined) path(names ...string) string {
	return filepath.Join(append([]string{"/proc", strconv.Itoa(c.pid)}, names...)...)
}

// status lists the values that a field has among the threads of the processes.
func status(field string, pids ...int) []string {
	values := map[string]bool{}
	for _, pid := range pids {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
		for _, thread := range threads {
			text, _ := os.ReadFile(thread) // A thread may end meanwhile.
			if match := regexp.MustCompile(`\n` + field + `:[ \t]*(.*)`).FindSubmatch(text); match != nil {
				values[string(match[1])] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(values))
}

// ownNamespaces lists the kinds of namespace that the sentry does not share with us.
func (c confined) ownNamespaces() (kinds []string) {
	entries, err := os.ReadDir(c.path("ns"))
	require.NoError(c.t, err)
	for _, entry := range entries {
		theirs, _ := os.Readlink(c.path("ns", entry.Name()))
		if ours, _ := os.Readlink("/proc/self/ns/" + entry.Name()); theirs != ours {
			kinds = append(kinds, entry.Name())
		}
	}
	return kinds
}

func (c confined) mounts() (mounts []string) {
	table, err := os.Open(fmt.Sprintf("/proc/%d/mountinfo", c.pid))
	require.NoError(c.t, err)
	defer table.Close()
	infos, err := mountinfo.GetMountsFromReader(table, nil)
	require.NoError(c.t, err)
	for _, m := range infos {
		mounts = append(mounts, fmt.Sprint(m.Mountpoint, " ", m.FSType, " ", m.Options))
	}
	return mounts
}

func (c confined) filesInRoot() (files []string) {
	require.NoError(c.t, fs.WalkDir(os.DirFS(c.path("root")), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files = append(files, name)
		}
		return err
	}))
	return files
}

func (c confined) variables() (names []string) {
	text, err := os.ReadFile(c.path("environ"))
	require.NoError(c.t, err)
	for entry := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return r == 0 }) {
		name, _, _ := strings.Cut(entry, "=")
		names = append(names, name)
	}
	return names
}

// descriptors says what kinds of thing the sentry has open, and whether it could write to each.
func (c confined) descriptors() []string {
	entries, err := os.ReadDir(c.path("fd"))
	require.NoError(c.t, err)
	kinds := map[string]bool{}
	for _, entry := range entries {
		path := c.path("fd", entry.Name())
		target, _ := os.Readlink(path)
		var file unix.Stat_t
		var mount unix.Statfs_t
		if unix.Stat(path, &file) != nil || unix.Statfs(path, &mount) != nil {
			continue // It was closed meanwhile.
		}
		readOnly := mount.Flags&unix.ST_RDONLY != 0
		switch {
		case strings.HasPrefix(target, "anon_inode:"):
			kinds[target] = true
		case strings.HasPrefix(target, "socket:"), strings.HasPrefix(target, "pipe:"), strings.HasPrefix(target, "/memfd:"):
			kinds[strings.Split(target, ":")[0]] = true
		case mount.Type == unix.OVERLAYFS_SUPER_MAGIC && readOnly:
			kinds["the image, read-only"] = true
		case mount.Type == unix.PROC_SUPER_MAGIC && file.Mode&unix.S_IFMT == unix.S_IFDIR:
			kinds["its own descriptors"] = true
		case file.Nlink == 0:
			kinds["a file with no name"] = true
		case file.Mode&unix.S_IFMT == unix.S_IFDIR:
			kinds[fmt.Sprint("a directory, read-only: ", readOnly)] = true
		default:
			kinds[filepath.Base(target)] = true
		}
	}
	return slices.Sorted(maps.Keys(kinds))
}

// requireNoWayUp climbs from each directory that the sentry holds, as one that was taken over would.
func (c confined) requireNoWayUp() {
	paths, _ := filepath.Glob(c.path("fd", "*"))
	for _, path := range paths {
		top := path + strings.Repeat("/..", 20)
		for _, landmark := range []string{os.Args[0], "/proc/1", "/1/status"} {
			_, err := os.Lstat(top + landmark)
			require.Error(c.t, err, "%s leads to the host", path)
		}
	}
}

// filter returns the sentry's seccomp program.
func (c confined) filter() []unix.SockFilter {
	runtime.LockOSThread() // A tracer is a thread.
	defer runtime.UnlockOSThread()
	require.NoError(c.t, unix.PtraceSeize(c.pid))
	defer func() { require.NoError(c.t, unix.PtraceDetach(c.pid)) }()
	require.NoError(c.t, unix.PtraceInterrupt(c.pid))
	_, err := unix.Wait4(c.pid, nil, unix.WALL, nil)
	require.NoError(c.t, err)
	program := make([]unix.SockFilter, unix.BPF_MAXINSNS)
	n, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SECCOMP_GET_FILTER, uintptr(c.pid), 0, uintptr(unsafe.Pointer(&program[0])), 0, 0)
	require.Zero(c.t, errno)
	return program[:n]
}

// mayCall lists the system calls that a filter allows with any arguments at all. It follows both ways
// of each test that is not of the call's number.
func mayCall(program []unix.SockFilter) (allowed []uint32) {
	const numberAt, lastCall = 0, 512
	for number := range uint32(lastCall) {
		type place struct {
			at       int
			isNumber bool
		}
		seen := map[place]bool{}
		var allows func(place) bool
		allows = func(p place) bool {
			if seen[p] {
				return false
			}
			seen[p] = true
			step := program[p.at]
			skip := func(n int) bool { return allows(place{p.at + 1 + n, p.isNumber}) }
			switch class, op := step.Code&0x07, step.Code&0xf0; {
			case class == unix.BPF_RET:
				return step.K == unix.SECCOMP_RET_ALLOW
			case class != unix.BPF_JMP:
				return allows(place{p.at + 1, class == unix.BPF_LD && step.K == numberAt})
			case op == unix.BPF_JA:
				return skip(int(step.K))
			case !p.isNumber:
				return skip(int(step.Jt)) || skip(int(step.Jf))
			case op == unix.BPF_JEQ && number == step.K, op == unix.BPF_JGT && number > step.K, op == unix.BPF_JGE && number >= step.K:
				return skip(int(step.Jt))
			default:
				return skip(int(step.Jf))
			}
		}
		if allows(place{}) {
			allowed = append(allowed, number)
		}
	}
	return allowed
}

// This test is not parallel: the drivers of others must not inherit its descriptor or its variable.
func TestSentryIsConfinedAsTightlyAsRunscs(t *testing.T) {
	t.Setenv("DRIVERS_SECRET", "x")
	leaked, err := unix.Open("/", unix.O_RDONLY|unix.O_DIRECTORY, 0)
	require.NoError(t, err)
	high, err := unix.FcntlInt(uintptr(leaked), unix.F_DUPFD, 100)
	require.NoError(t, err)
	defer unix.Close(leaked)
	defer unix.Close(high)

	volumes := []sandbox.Mount{{Source: t.TempDir(), Target: "/rw"}, {Source: t.TempDir(), Target: "/ro", ReadOnly: true}}
	for name, mounts := range map[string][]sandbox.Mount{"plain": nil, "with volumes": volumes} {
		for _, restored := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", restored ", restored), func(t *testing.T) {
				start := func(open conformance.Open[*testing.T]) confined {
					h := conformance.NewHost(t, open)
					spec := h.Spec()
					spec.Mounts = mounts
					g := h.Boot(spec)
					if restored {
						g = h.Restore(spec, g.Save())
					}
					g.Sh("ls /ro /rw; true")
					pid := sentryOf(h, g.Spec.ID)
					pids := slices.DeleteFunc(h.PIDs(g.Spec.ID), func(other int) bool {
						theirs, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", other))
						ours, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", pid))
						return theirs != ours
					})
					return confined{t, pid, pids}
				}
				compare(t, start(open), start(openRunsc))
			})
		}
	}
}

func compare(t *testing.T, ours, theirs confined) {
	for _, field := range []string{"CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb", "NoNewPrivs", "Seccomp", "Uid", "Gid", "Groups"} {
		assert.Equal(t, status(field, theirs.pids...), status(field, ours.pids...), field)
	}
	assert.Equal(t, []string{"2"}, status("Seccomp", ours.pids...), "every thread has a filter")
	assert.Equal(t, []string{"1"}, status("NoNewPrivs", ours.pids...))

	calls := mayCall(ours.filter())
	assert.Equal(t, mayCall(theirs.filter()), calls)
	assert.Contains(t, calls, uint32(unix.SYS_FUTEX))
	assert.NotContains(t, calls, uint32(unix.SYS_EXECVE))

	assert.Subset(t, ours.ownNamespaces(), theirs.ownNamespaces())
	assert.Equal(t, theirs.mounts(), ours.mounts())
	assert.Equal(t, []string{"proc/self/maps"}, ours.filesInRoot(), "a copy, which tells it nothing new")
	assert.Subset(t, append(theirs.variables(), "GOGC"), ours.variables(), "only settings of the Go runtime")
	assert.Subset(t, theirs.descriptors(), ours.descriptors())
	ours.requireNoWayUp()
}
