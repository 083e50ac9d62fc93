package gvisor_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
)

func file(h *conformance.Host, id, name string) string {
	return filepath.Join(h.Dir, "sandboxes", id, name)
}

// process finds the process of a sandbox that has one of the names.
func process(h *conformance.Host, id string, names ...string) int {
	for _, pid := range h.PIDs(id) {
		cmdline, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		if name, _, _ := strings.Cut(string(cmdline), "\x00"); slices.Contains(names, name) {
			return pid
		}
	}
	h.Fatalf("sandbox %s has no %s", id, names)
	return 0
}

func sentryOf(h *conformance.Host, id string) int {
	return process(h, id, "paddock-sentry", "runsc-sandbox")
}

// provoke runs a script that is meant to end the sandbox.
func provoke(h *conformance.Host, g *conformance.Guest, script string) {
	_, _ = g.Client.Run(h.Context(), conformance.Command(script))
}

func TestLossOfEitherProcessOfRunscIsACrash(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, openRunsc)
	for _, name := range []string{"runsc-sandbox", "runsc-gofer"} {
		g := h.Boot(h.Spec())
		require.NoError(t, unix.Kill(process(h, g.Spec.ID, name), unix.SIGKILL))
		h.RequireDeath(g, sandbox.CauseCrash)
	}
}

func TestSentryPanicIsACrash(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, openRunsc)
	g := h.Boot(h.Spec())
	h.Reopen()
	// This is what a driver leaves if it dies just before a pause. The resume makes the sentry panic.
	require.NoError(t, os.WriteFile(file(h, g.Spec.ID, "paused"), nil, 0o600))
	s, err := h.Runtime.Adopt(h.Context(), g.Spec.ID)
	require.NoError(t, err)
	h.RequireDeath(s, sandbox.CauseCrash)
	require.Contains(t, s.Death().Detail, "panic")
}

func TestAgentCrashIsTheGuests(t *testing.T) {
	onBothEngines(t, func(t *testing.T, h *conformance.Host) {
		g := h.Boot(h.Spec())
		provoke(h, g, `printf 'last \033[2Jwords\n' >/proc/1/fd/2; kill -9 1`)
		h.RequireDeath(g, sandbox.CauseGuest)
		require.NotContains(t, g.Death().Detail, "\x1b")
	})
}

func TestHostTaskLimitIsTheGuests(t *testing.T) {
	onBothEngines(t, func(t *testing.T, h *conformance.Host) {
		spec := h.Spec()
		spec.Shape.Processes = 1000
		g := h.Boot(spec)
		require.NoError(t, os.WriteFile(h.ControlFile(spec.ID, "pids.max"), []byte("120"), 0))
		provoke(h, g, "while :; do sleep 900 & done")
		h.RequireDeath(g, sandbox.CauseGuest)
		require.Contains(t, g.Death().Detail, "processes")
	})
}

func TestSurvivedOOMKillDoesNotExcuseACrash(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	g := h.Boot(h.Spec())
	// The agent knows nothing of this limit, so it is the host that kills.
	require.NoError(t, os.WriteFile(h.ControlFile(g.Spec.ID, "memory.limit_in_bytes", "memory.max"), []byte("160M"), 0))
	require.Equal(t, 137, g.Run(conformance.Command(`python3 -c 'b = b"x" * (200 << 20)'`)).Exit.Code)
	usage, err := g.Usage()
	require.NoError(t, err)
	require.Positive(t, usage.OOMKills)
	require.Zero(t, usage.NodeOOMKills)
	require.Zero(t, usage.HostKills)

	h.Eventually("the kill counts as survived", func() bool {
		record, _ := os.ReadFile(file(h, g.Spec.ID, "record.json"))
		return bytes.Contains(record, []byte("survived_ooms"))
	})
	g.Sh("true")
	require.NoError(t, unix.Kill(sentryOf(h, g.Spec.ID), unix.SIGKILL))
	h.RequireDeath(g, sandbox.CauseCrash)
}

// A guest that has written many files has been at its limit, though only with page cache.
func TestNodeOOMAfterFullPageCache(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	spec := h.Spec()
	spec.Shape.DiskMB = 512
	g := h.Boot(spec)
	g.Sh("head -c 500M /dev/zero >/large && rm /large")
	dir, name := filepath.Split(h.ControlFile(spec.ID, "memory.limit_in_bytes", "memory.max"))
	h.Eventually("the node's limit is set", func() bool { return os.WriteFile(filepath.Join(dir, "..", name), []byte("160M"), 0) == nil })
	provoke(h, g, `python3 -c 'b = b"x" * (200 << 20)'`)
	usage, err := g.Usage()
	require.NoError(t, err)
	require.Positive(t, usage.NodeOOMKills)
}

func TestFullGoferLogHidesNoBlame(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, openRunsc)
	g := h.Boot(h.Spec())
	var limit unix.Rlimit
	require.NoError(t, unix.Prlimit(process(h, g.Spec.ID, "runsc-gofer"), unix.RLIMIT_FSIZE, nil, &limit))
	require.Less(t, limit.Max, uint64(1<<20))
	log := file(h, g.Spec.ID, "gofer.log")
	require.NoError(t, os.Truncate(log, int64(limit.Max)))

	provoke(h, g, "kill -9 1")
	h.RequireDeath(g, sandbox.CauseGuest)
	info, err := os.Stat(log)
	require.NoError(t, err)
	require.EqualValues(t, limit.Max, info.Size())
}
