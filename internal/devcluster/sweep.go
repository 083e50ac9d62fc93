package devcluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/driver"
)

// reapTimeout bounds the wait for the host's init to reap what we killed. Some never do.
const reapTimeout = 3 * time.Second

// sweep removes all that a cluster in the directory has left on the host, be it this one or one that
// was killed. So it goes by what is on disk and in /proc. A sweep that is cut short can be repeated.
func (c *Cluster) sweep(ctx context.Context) error {
	if _, err := os.Lstat(c.dir.join(runDir)); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	killed, err := killMarked(ctx, marker+"="+c.Dir)
	var nodes errgroup.Group
	for _, name := range entryNames(c.dir.join(nodesDir)) {
		dir := c.dir.join(nodesDir, name)
		nodes.Go(func() error { return driver.Purge(ctx, c.driverConfig(filepath.Join(dir, nodeStateDir))) })
		nodes.Go(func() error { return removeTaskCgroups(ctx, entryNames(filepath.Join(dir, nodeDataDir, "alloc"))) })
	}
	err = errors.Join(err, nodes.Wait())
	removeSharedCgroups()
	if err := errors.Join(err, unmountUnder(c.dir.join(runDir))); err != nil {
		return err // with the directory kept, for the next sweep to go by
	}
	if err := c.dir.removeRun(); err != nil {
		return err
	}
	_ = poll(ctx, reapTimeout, func(context.Context) error {
		if slices.ContainsFunc(killed, func(p *os.Process) bool { return p.Signal(syscall.Signal(0)) == nil }) {
			return errors.New("not reaped")
		}
		return nil
	})
	return nil
}

// killMarked kills every process with entry in its environment, until none is left to start another.
func killMarked(ctx context.Context, entry string) (killed []*os.Process, err error) {
	err = poll(ctx, stopTimeout, func(context.Context) error {
		for _, pid := range processesWith(entry) {
			// A handle taken before the second look cannot lead to another process with the same pid.
			if p, err := os.FindProcess(pid); err == nil && hasEnv(pid, entry) && p.Kill() == nil {
				killed = append(killed, p)
			}
		}
		if i := slices.IndexFunc(killed, running); i >= 0 {
			return fmt.Errorf("process %d does not end", killed[i].Pid)
		}
		if len(processesWith(entry)) > 0 {
			return errors.New("new processes keep appearing")
		}
		return nil
	})
	return killed, err
}

// running is false for a zombie once its last thread has gone: only then are its files closed.
func running(p *os.Process) bool {
	status, err := os.ReadFile(procPath(p.Pid, "status"))
	if err != nil || p.Signal(syscall.Signal(0)) != nil {
		return false
	}
	return !strings.Contains(string(status), "\nState:\tZ") || !strings.Contains(string(status), "\nThreads:\t1\n")
}

// unmountUnder goes on until nothing is mounted below dir, since mounts can hide one another.
func unmountUnder(dir string) error {
	for {
		mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
		if err != nil || len(mounts) == 0 {
			return err
		}
		progress := false
		for _, mount := range slices.Backward(mounts) {
			if err = syscall.Unmount(mount.Mountpoint, syscall.MNT_DETACH); err == nil {
				progress = true
			}
		}
		if !progress {
			return fmt.Errorf("unmount %s: %w", mounts[0].Mountpoint, err)
		}
	}
}

// entryNames is empty for a directory that cannot be read.
func entryNames(dir string) []string {
	entries, _ := os.ReadDir(dir)
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names
}

func procPath(pid int, file string) string {
	return filepath.Join("/proc", strconv.Itoa(pid), file)
}

// otherProcesses lists every process but this one.
func otherProcesses() []int {
	var pids []int
	for _, name := range entryNames("/proc") {
		if pid, err := strconv.Atoi(name); err == nil && pid != os.Getpid() {
			pids = append(pids, pid)
		}
	}
	return pids
}

func processesWith(entry string) []int {
	return slices.DeleteFunc(otherProcesses(), func(pid int) bool { return !hasEnv(pid, entry) })
}

func hasEnv(pid int, entry string) bool {
	return slices.Contains(procList(pid, "environ"), entry)
}

func commandLine(pid int) []string {
	return procList(pid, "cmdline")
}

func procList(pid int, file string) []string {
	data, _ := os.ReadFile(procPath(pid, file))
	return strings.FieldsFunc(string(data), func(r rune) bool { return r == 0 })
}

// SweepNode removes the sandboxes, cgroups and mounts of a node that no Cluster started, once its
// agent and driver are dead. dataDir is the Nomad client's, and stateDir the driver's.
func SweepNode(ctx context.Context, dataDir, stateDir string) error {
	err := errors.Join(
		driver.Purge(ctx, driver.Config{StateDir: stateDir}),
		removeTaskCgroups(ctx, entryNames(filepath.Join(dataDir, "alloc"))))
	removeSharedCgroups()
	return errors.Join(err, unmountUnder(dataDir), unmountUnder(stateDir))
}

// nomadCgroups lists the cgroups that Nomad has made, each before its parent. Every Nomad client on
// a host uses the same parents: one in each hierarchy on cgroup v1, and nomad.slice on v2.
func nomadCgroups() []string {
	var dirs []string
	for _, pattern := range []string{"/sys/fs/cgroup/*/nomad", "/sys/fs/cgroup/nomad.slice"} {
		parents, _ := filepath.Glob(pattern)
		for _, parent := range parents {
			_ = filepath.WalkDir(parent, func(path string, entry fs.DirEntry, err error) error {
				if err == nil && entry.IsDir() {
					dirs = append(dirs, path)
				}
				return nil // other clusters remove theirs as we look
			})
		}
	}
	slices.Reverse(dirs)
	return dirs
}

// removeTaskCgroups removes the cgroups of the given allocations, with all that runs in them.
func removeTaskCgroups(ctx context.Context, allocIDs []string) error {
	ofAlloc := func(name string) bool {
		id, _, isTask := strings.Cut(name, ".")
		return isTask && slices.Contains(allocIDs, id)
	}
	return poll(ctx, stopTimeout, func(context.Context) error {
		var errs []error
		for _, dir := range nomadCgroups() {
			if !slices.ContainsFunc(strings.Split(dir, "/"), ofAlloc) {
				continue
			}
			killMembers(dir)
			if err := syscall.Rmdir(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
				errs = append(errs, fmt.Errorf("remove the cgroup %s: %w", dir, err))
			}
		}
		return errors.Join(errs...)
	})
}

func killMembers(dir string) {
	members, _ := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	for member := range strings.FieldsSeq(string(members)) {
		if pid, err := strconv.Atoi(member); err == nil && pid > 0 {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
	// Nomad freezes a cgroup to empty it, and on v1 a frozen process does not die.
	if freezer, err := os.OpenFile(filepath.Join(dir, "freezer.state"), os.O_WRONLY, 0); err == nil {
		_, _ = freezer.WriteString("THAWED")
		_ = freezer.Close()
	}
}

// removeSharedCgroups removes the parents, if no agent is left to need them and no task is in them.
// A cluster that is starting is seen by its server, which runs well before its clients.
func removeSharedCgroups() {
	agentRuns := slices.ContainsFunc(otherProcesses(), func(pid int) bool {
		argv := commandLine(pid)
		return len(argv) > 1 && strings.HasPrefix(filepath.Base(argv[0]), "nomad") && argv[1] == "agent"
	})
	if agentRuns {
		return
	}
	for _, dir := range nomadCgroups() {
		switch strings.TrimSuffix(filepath.Base(dir), ".slice") {
		case "nomad", "share", "reserve":
			_ = syscall.Rmdir(dir)
		}
	}
}
