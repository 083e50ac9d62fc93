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
)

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
