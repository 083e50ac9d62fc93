package cgroup_test

import (
	"context"
	"crypto/rand"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
)

var unifiedChecks = map[string]func(*testing.T){
	"limits":       limitsReachTheKernel,
	"cpu-wait":     rivalsWait,
	"outer-memory": outerMemoryLimitIsTheNodes,
	"outer-tasks":  outerTaskLimitIsNotTheGroups,
	"busy-top":     busyTopIsExplained,
	"ease":         easingMovesNothing,
}

func TestOnRealUnified(t *testing.T) {
	if cgroups.IsCgroup2UnifiedMode() {
		for name, check := range unifiedChecks {
			t.Run(name, check)
		}
		return
	}
	console := runInGuest(t)
	require.Contains(t, console, "exit status 0")
	require.Contains(t, console, "--- PASS: TestOnThisHost")
	for name := range unifiedChecks {
		require.Contains(t, console, "--- PASS: "+t.Name()+"/"+name)
	}
}

func locate(t *testing.T) *cgroup.Group {
	g, err := cgroup.Locate("paddock-test-"+rand.Text(), "one")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, g.Destroy(context.Background())) })
	return g
}

func create(t *testing.T, l cgroup.Limits) *cgroup.Group {
	g := locate(t)
	require.NoError(t, g.Create(l))
	return g
}

func get(t *testing.T, path ...string) string {
	text, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return strings.TrimSpace(string(text))
}

func set(t *testing.T, value string, path ...string) {
	require.NoError(t, os.WriteFile(filepath.Join(path...), []byte(value), 0))
}

func runToEnd(t *testing.T, g *cgroup.Group, script string) {
	_, err := syscall.Wait4(run(t, g, script), nil, 0, nil)
	require.NoError(t, err)
}

func limitsReachTheKernel(t *testing.T) {
	g := create(t, limits)
	for name, want := range map[string]string{
		"cpu.max": "200000 100000", "cpu.weight": "50", "memory.max": "67108864", "memory.swap.max": "0", "pids.max": "4",
	} {
		require.Equal(t, want, get(t, g.Unified, name), name)
	}
	require.Equal(t, "400", get(t, g.Unified, "..", "cpu.weight"))
	require.NoError(t, g.SetMemory(32<<20))
	require.Equal(t, "33554432", get(t, g.MemoryLimitFile()))
	pid := run(t, g, "echo; exec sleep 900")
	require.Equal(t, "0::"+g.Path, get(t, "/proc", strconv.Itoa(pid), "cgroup"))
}

func rivalsWait(t *testing.T) {
	g := create(t, cgroup.Limits{CPUs: 1, MemoryBytes: 64 << 20, Tasks: 4})
	for range 2 {
		run(t, g, "echo; while :; do :; done")
	}
	require.Eventually(t, func() bool {
		demand, err := g.Demand()
		return err == nil && demand.Waited > 100*time.Millisecond && demand.Ran > 0
	}, 2*time.Minute, 50*time.Millisecond)
}

func outerMemoryLimitIsTheNodes(t *testing.T) {
	const hog = "head -c 40M /dev/zero | tail >/dev/null"
	g := create(t, cgroup.Limits{CPUs: 1, MemoryBytes: 8 << 20, Tasks: 4})
	runToEnd(t, g, hog)
	own, err := g.OOMKills()
	require.NoError(t, err)
	require.Positive(t, own.Own)
	require.Zero(t, own.Node)

	require.NoError(t, g.SetMemory(64<<20))
	set(t, "8M", g.Unified, "..", "memory.max")
	runToEnd(t, g, hog)
	// A new Group has seen neither kill happen, as after a restart of the driver.
	for _, g := range []*cgroup.Group{g, {Path: g.Path, Unified: g.Unified}} {
		both, err := g.OOMKills()
		require.NoError(t, err)
		require.Equal(t, own.Own, both.Own)
		require.Positive(t, both.Node)
	}
}

func outerTaskLimitIsNotTheGroups(t *testing.T) {
	g := create(t, limits)
	set(t, "2", g.Unified, "..", "pids.max")
	runToEnd(t, g, "(: ; (: ; (: ; sleep 0; :); :); :)")
	failures := get(t, g.Unified, "pids.events") + get(t, g.Unified, "..", "pids.events")
	require.Contains(t, failures, "max 1", "a fork must have failed")
	hit, err := g.HitTaskLimit()
	require.NoError(t, err)
	require.False(t, hit)
}

// In a container the top of the hierarchy is a cgroup like any other, and may hold processes.
func busyTopIsExplained(t *testing.T) {
	top := create(t, limits)
	run(t, top, "echo; exec sleep 900")
	g := cgroup.LocateUnified(top.Unified, "p", "g")
	require.ErrorContains(t, g.Create(limits), "must hold no process")
	require.NoError(t, g.Remove())
	require.NoDirExists(t, filepath.Dir(g.Unified))
}

func easingMovesNothing(t *testing.T) {
	before := get(t, "/proc/self/cgroup")
	done := cgroup.EaseMoves()
	defer done()
	procs := filepath.Join(cgroup.Mountpoint, strings.TrimPrefix(before, "0::"), "cgroup.procs")
	require.Eventually(t, func() bool {
		fds, _ := filepath.Glob("/proc/self/fd/*")
		return slices.ContainsFunc(fds, func(fd string) bool {
			target, _ := os.Readlink(fd)
			return target == procs
		})
	}, time.Minute, 10*time.Millisecond)
	require.Equal(t, before, get(t, "/proc/self/cgroup"))
}
