package cgroup_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
)

var limits = cgroup.Limits{CPUs: 2, Weight: 500, MemoryBytes: 64 << 20, Tasks: 4}

func dirs(g *cgroup.Group) []string {
	if g.Unified != "" {
		return []string{g.Unified}
	}
	var all []string
	for _, dir := range g.Controllers {
		all = append(all, dir)
	}
	return all
}

// run starts a script that moves itself into the group, and returns once it has exited or printed a line.
func run(t *testing.T, g *cgroup.Group, script string) int {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	argv := append([]string{"sh", "-c", `for dir; do echo $$ >"$dir/cgroup.procs" || exit; done; ` + script, "sh"}, dirs(g)...)
	pid, err := syscall.ForkExec("/bin/sh", argv, &syscall.ProcAttr{Env: os.Environ(), Files: []uintptr{0, w.Fd()}})
	require.NoError(t, err)
	require.NoError(t, w.Close())
	_, _ = r.Read(make([]byte, 1))
	return pid
}

func TestOnThisHost(t *testing.T) {
	g, err := cgroup.Locate("paddock-test-"+rand.Text(), "one")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, g.Destroy(context.Background())) })
	require.NoError(t, g.Create(limits))
	require.NoError(t, g.SetWeight(0))
	require.NoError(t, g.SetWeight(1<<30))

	pid := run(t, g, "head -c 100M /dev/zero | tail >/dev/null; echo; exec sleep 900")
	usage, err := g.Usage()
	require.NoError(t, err)
	require.Positive(t, usage.CPUUser+usage.CPUSystem)
	require.Positive(t, usage.MemoryBytes)
	require.Positive(t, usage.OOMKills)
	require.Zero(t, usage.NodeOOMKills)
	hit, err := g.HitTaskLimit()
	require.NoError(t, err)
	require.False(t, hit)

	forker := run(t, g, "(: ; (: ; (: ; (: ; sleep 0; :); :); :); :)")
	_, err = syscall.Wait4(forker, nil, 0, nil)
	require.NoError(t, err)
	hit, err = g.HitTaskLimit()
	require.NoError(t, err)
	require.True(t, hit)

	stored, err := json.Marshal(g)
	require.NoError(t, err)
	var later cgroup.Group
	require.NoError(t, json.Unmarshal(stored, &later))
	pids, err := later.PIDs()
	require.NoError(t, err)
	require.Equal(t, []int{pid}, pids)
	require.NoError(t, later.Destroy(t.Context()))
	require.NoDirExists(t, "/proc/"+strconv.Itoa(pid))
	for _, dir := range dirs(g) {
		require.NoDirExists(t, filepath.Dir(dir))
	}
}

func TestWaitsAreCounted(t *testing.T) { rivalsWait(t) }

func TestSiblingsComeAndGoTogether(t *testing.T) {
	parent := "paddock-test-" + rand.Text()
	var workers errgroup.Group
	for i := range 4 {
		workers.Go(func() error {
			for range 10 {
				g, err := cgroup.Locate(parent, strconv.Itoa(i))
				if err != nil {
					return err
				}
				if err := errors.Join(g.Create(limits), g.Destroy(t.Context())); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(t, workers.Wait())
}

// unified stands in for a v2 hierarchy, which a host on v1 cannot mount with these controllers.
type unified struct {
	*testing.T
	root string
}

func (u unified) set(files map[string]string) {
	for name, text := range files {
		path := filepath.Join(u.root, name)
		require.NoError(u, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(u, os.WriteFile(path, []byte(text), 0o644))
	}
}

func TestUnifiedLimits(t *testing.T) {
	u := unified{t, t.TempDir()}
	g := cgroup.LocateUnified(u.root, "p", "g")
	require.Equal(t, "/p/g", g.Path)
	require.ErrorContains(t, g.Create(limits), "controllers must be available")

	want := map[string]string{
		"cgroup.subtree_control": "+cpu +memory +pids", "p/cgroup.subtree_control": "+cpu +memory +pids",
		"p/g/cpu.max": "200000 100000", "p/g/cpu.weight": "50", "p/g/memory.max": "67108864", "p/g/pids.max": "4",
	}
	for name := range want {
		u.set(map[string]string{name: ""})
	}
	require.NoError(t, g.Create(limits), "a kernel without swap accounting must do")
	u.set(map[string]string{"p/g/memory.swap.max": "max"})
	want["p/g/memory.swap.max"] = "0"
	require.NoError(t, g.Create(limits))
	for name, text := range want {
		got, err := os.ReadFile(filepath.Join(u.root, name))
		require.NoError(t, err)
		require.Equal(t, text, strings.TrimSpace(string(got)), name)
	}
}

func TestUnifiedUsage(t *testing.T) {
	u := unified{t, t.TempDir()}
	g := cgroup.LocateUnified(u.root, "p", "g")
	u.set(map[string]string{
		"p/g/cpu.stat":       "usage_usec 3000\nuser_usec 2000\nsystem_usec 1000\nnr_periods 9\nthrottled_usec 4000\n",
		"p/g/memory.current": "8192\n",
		"p/g/memory.events":  "low 0\nhigh 0\nmax 31\noom 1\noom_kill 1\noom_group_kill 0\n",
	})
	want := sandbox.Usage{CPUUser: 2 * time.Millisecond, CPUSystem: time.Millisecond, MemoryBytes: 8192, OOMKills: 1}
	usage, err := g.Usage()
	require.NoError(t, err)
	require.Equal(t, want, usage)

	u.set(map[string]string{
		"p/g/memory.events": "low 0\nhigh 0\nmax 31\noom 1\noom_kill 3\noom_group_kill 0\n",
	})
	want.NodeOOMKills = 2
	usage, err = g.Usage()
	require.NoError(t, err)
	require.Equal(t, want, usage)

	u.set(map[string]string{"p/g/pids.events": "max 3\n", "p/g/pids.max": "40\n", "p/g/pids.peak": "12\n"})
	hit, err := g.HitTaskLimit()
	require.NoError(t, err)
	require.False(t, hit, "the forks failed at an outer limit")
}
