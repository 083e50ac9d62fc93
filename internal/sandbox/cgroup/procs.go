package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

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
		if pid != os.Getpid() { // Spawn has a thread of ours there for a moment.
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
