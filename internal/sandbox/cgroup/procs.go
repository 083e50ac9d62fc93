package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
)

// PIDs lists the group's living processes. A group that does not exist has none.
func (g *Group) PIDs() ([]int, error) {
	text, err := read(filepath.Join(filepath.Dir(g.file("pids.max")), "cgroup.procs"))
	if err != nil {
		return nil, optional(err)
	}
	var pids []int
	for field := range strings.FieldsSeq(text) {
		pid, err := strconv.Atoi(field)
		if err != nil {
			return nil, fmt.Errorf("list cgroup %s: %w", g.Path, err)
		}
		if pid != os.Getpid() { // Spawn has a thread of this process there for a moment.
			pids = append(pids, pid)
		}
	}
	return pids, nil
}

// Add moves a process into the group, with all its threads.
func (g *Group) Add(pid int) error {
	for _, dir := range g.dirs() {
		if err := write(filepath.Join(dir, "cgroup.procs"), pid); err != nil {
			return fmt.Errorf("join cgroup %s: %w", g.Path, err)
		}
	}
	return nil
}

// Destroy kills whatever is in the group, reaps those that are our children, and removes the group.
// It never freezes the group first, so the group must hold nothing that forks faster than it is killed.
func (g *Group) Destroy(ctx context.Context) error {
	for delay := time.Millisecond; ; delay = min(2*delay, 100*time.Millisecond) {
		if err := g.kill(ctx); err != nil {
			return fmt.Errorf("empty cgroup %s: %w", g.Path, err)
		}
		err := g.Remove()
		if !errors.Is(err, unix.EBUSY) {
			return err
		}
		// An exiting task leaves the list before it leaves the group, and v1 has no event for that.
		select {
		case <-ctx.Done():
			return errors.Join(err, ctx.Err())
		case <-time.After(delay):
		}
	}
}

func (g *Group) kill(ctx context.Context) error {
	listed, err := g.PIDs()
	if err != nil || len(listed) == 0 {
		return err
	}
	var procs []*pidfd.Process
	for _, pid := range listed {
		p, err := pidfd.Open(pid)
		if errors.Is(err, pidfd.ErrGone) {
			continue
		}
		if err != nil {
			return err
		}
		defer p.Close()
		procs = append(procs, p)
	}
	// A pid that is still listed after it was opened has not passed to a stranger.
	if listed, err = g.PIDs(); err != nil {
		return err
	}
	procs = slices.DeleteFunc(procs, func(p *pidfd.Process) bool { return !slices.Contains(listed, p.Identity().PID) })
	for _, p := range procs {
		if err := p.Kill(); err != nil {
			return err
		}
	}
	for _, p := range procs {
		if err := p.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Spawn starts a program in the group, so that all it ever uses is counted there. On v2 it needs Linux 5.7.
//
// A process that is moved after its start makes the kernel wait for an RCU grace period. One that is born
// in the group does not. If the pid is not zero the process exists, whatever the error.
func (g *Group) Spawn(path string, argv []string, attr *syscall.ProcAttr) (pid int, err error) {
	if g.Unified == "" {
		offMainThread(func() { pid, err = g.spawnV1(path, argv, attr) })
		return pid, err
	}
	dir, err := unix.Open(g.Unified, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("open cgroup %s: %w", g.Path, err)
	}
	defer func() { _ = unix.Close(dir) }()
	attr.Sys.UseCgroupFD, attr.Sys.CgroupFD = true, dir
	return syscall.ForkExec(path, argv, attr)
}

// spawnV1 has the calling thread visit the group and fork there. v1 lets a thread move by itself.
func (g *Group) spawnV1(path string, argv []string, attr *syscall.ProcAttr) (pid int, err error) {
	const thisThread = 0
	for _, dir := range g.dirs() {
		if err := write(filepath.Join(dir, "tasks"), thisThread); err != nil {
			return 0, fmt.Errorf("join cgroup %s: %w", g.Path, err)
		}
		// Locate put the group two levels under this process's own.
		defer func() { err = errors.Join(err, write(filepath.Join(dir, "..", "..", "tasks"), thisThread)) }()
	}
	return syscall.ForkExec(path, argv, attr)
}

// offMainThread runs f on one thread that is not the first. The memory of a whole process is charged
// to the cgroup of that one.
func offMainThread(f func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if unix.Gettid() != unix.Getpid() {
		f()
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		offMainThread(f)
	}()
	<-done
}

// easeEvery is shorter than any RCU grace period.
const easeEvery = 4 * time.Millisecond

// ownProcs is the list of processes of a cgroup that this process is in, or "" if none can be found.
// It is looked up each time: writing to the list of a cgroup that it has left would move it back.
func ownProcs() string {
	own, err := cgroups.ParseCgroupFile("/proc/self/cgroup")
	if err != nil {
		return ""
	}
	if cgroups.IsCgroup2UnifiedMode() {
		return filepath.Join(Mountpoint, own[""], "cgroup.procs")
	}
	g, err := Locate(".", ".")
	if err != nil {
		return ""
	}
	return filepath.Join(g.Controllers["pids"], "cgroup.procs")
}

var easing struct {
	sync.Mutex
	users int
	stop  func()
}

// EaseMoves makes moves between cgroups quick until done is called.
//
// The kernel lets the first move after a quiet spell wait for an RCU grace period, 10 to 20 ms, and a
// runtime makes two while it starts a sandbox. Moving this process to where it already is takes that
// wait off the runtime's path, and repeating the move keeps the spell from returning.
func EaseMoves() (done func()) {
	easing.Lock()
	defer easing.Unlock()
	easing.users++
	if easing.users == 1 {
		quit := make(chan struct{})
		easing.stop = func() { close(quit) }
		go ease(quit)
	}
	return func() {
		easing.Lock()
		defer easing.Unlock()
		easing.users--
		if easing.users == 0 {
			easing.stop()
		}
	}
}

// ease is not waited for, since that would bring back the wait that it is there to save.
func ease(quit <-chan struct{}) {
	procs, err := os.OpenFile(ownProcs(), os.O_WRONLY, 0)
	if err != nil {
		return // Sandboxes only start a little later.
	}
	defer func() { _ = procs.Close() }()
	for {
		if _, err := procs.WriteString(strconv.Itoa(os.Getpid())); err != nil {
			return
		}
		select {
		case <-quit:
			return
		case <-time.After(easeEvery):
		}
	}
}
