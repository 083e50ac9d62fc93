package conformance

import (
	"context"
	"io"
	"path/filepath"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

func (h *Host) requireListed(want ...string) {
	h.Helper()
	ids, err := h.Runtime.List()
	require.NoError(h, err)
	require.Equal(h, slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(ids)))
}

// requireStill allows a moment for the guest to come to rest.
func (g *Guest) requireStill() { g.host.Eventually("the guest uses no CPU", g.isStill) }

func (g *Guest) isStill() bool {
	before := g.usage()
	g.host.elapse(300 * time.Millisecond)
	return g.usage().CPU()-before.CPU() < time.Millisecond
}

func sleepAndWake(h *Host) {
	g := h.Start(h.Spec())
	require.NoError(h, g.Wake())
	require.NoError(h, g.Sleep(false))
	require.NoError(h, g.Sleep(false))
	g.requireStill()
	require.NoError(h, g.Wake())

	g.Sh(counter + "\n(while :; do :; done) &")
	pid, _ := g.count()
	require.NoError(h, g.Sleep(true))
	require.NoError(h, g.Sleep(true))
	g.requireStill()
	h.elapse(time.Second)
	require.NoError(h, g.Wake())
	require.NoError(h, g.Wake())
	g.requireRightClock()

	for i := range scaled(h, 30, 6) {
		require.NoError(h, g.Sleep(i%3 > 0))
		require.NoError(h, g.Sleep(i%2 > 0))
		require.NoError(h, g.Wake())
		g.Sh("true")
	}
	g.requireCounting(pid)
}

func detachAndAdopt(h *Host) {
	g := h.Start(h.Spec())
	id, _ := g.begin(gatedScript)
	g.await("test -e /runs")
	for _, prepare := range []func() error{
		func() error { return nil },
		func() error { return g.Sleep(true) },
		func() error { return g.Sleep(false) },
	} {
		used := g.usage().CPU()
		require.NoError(h, g.Client.Close())
		require.NoError(h, prepare())
		g.Detach()
		h.Reopen()
		h.requireListed(g.Spec.ID)
		g = h.Adopt(g.Spec)
		require.Equal(h, "ran\n", g.read("/runs"))
		require.LessOrEqual(h, used, g.usage().CPU())
	}
	g.Sh("touch /go")
	result, err := g.Client.Wait(h.ctx, id, maxOutput)
	require.NoError(h, err)
	require.Equal(h, "before\nafter\n", string(result.Stdout))
	h.Restore(g.Spec, g.Save()).Sh("test -e /go")

	for _, id := range []string{h.newID(), "", "..", "../" + filepath.Base(h.Dir)} {
		_, err = h.Runtime.Adopt(h.ctx, id)
		require.ErrorIs(h, err, sandbox.ErrNotFound)
	}
}

func killInEveryState(h *Host) {
	for _, prepare := range []func(*Guest) error{
		func(*Guest) error { return nil },
		func(g *Guest) error { return g.Sleep(false) },
		func(g *Guest) error { return g.Sleep(true) },
	} {
		g := h.Start(h.Spec())
		_, wait := g.begin(gatedScript)
		g.await("test -e /runs")
		h.PIDs(g.Spec.ID)
		require.NoError(h, prepare(g))
		require.NoError(h, g.Kill(h.ctx))
		h.requireNoTrace()
		h.requireListed()
		h.RequireDeath(g, sandbox.CauseKilled)
		_, err := wait()
		require.Error(h, err)

		require.NoError(h, g.Kill(h.ctx))
		g.Detach()
		_, err = g.Channel()
		require.Error(h, err)
		require.Error(h, g.Snapshot(h.ctx, h.TempDir()))
		require.Error(h, g.Diff(h.ctx, io.Discard))
		_, err = h.Runtime.Adopt(h.ctx, g.Spec.ID)
		require.ErrorIs(h, err, sandbox.ErrNotFound)
	}
}

func badSpecsAreRefused(h *Host) {
	dir := h.TempDir()
	missing := filepath.Join(dir, "missing")
	for cause, damage := range map[string]func(*sandbox.Spec){
		"the id":    func(s *sandbox.Spec) { s.ID = "../up" },
		"vcpus":     func(s *sandbox.Spec) { s.Shape.VCPUs = 0 },
		"memory":    func(s *sandbox.Spec) { s.Shape.MemoryMB = 1 },
		"disk_mb":   func(s *sandbox.Spec) { s.Shape.DiskMB = -1 },
		"processes": func(s *sandbox.Spec) { s.Shape.Processes = 0 },
		"layer":     func(s *sandbox.Spec) { s.Layers = append(s.Layers, missing) },
		missing:     func(s *sandbox.Spec) { s.Mounts = []sandbox.Mount{{Source: missing, Target: "/mnt"}} },
		"absolute":  func(s *sandbox.Spec) { s.Mounts = []sandbox.Mount{{Source: dir, Target: "mnt"}} },
		"/bin/bash": func(s *sandbox.Spec) { s.Mounts = []sandbox.Mount{{Source: dir, Target: "/bin/bash"}} },
	} {
		spec := h.Spec()
		damage(&spec)
		_, err := h.Runtime.Boot(h.ctx, spec)
		require.ErrorContains(h, err, cause)
		h.requireNoTrace()
	}

	g := h.Start(h.Spec())
	_, err := h.Runtime.Boot(h.ctx, g.Spec)
	require.Error(h, err, "the id is in use")
	g.Sh("true")
}

func cancelledStart(h *Host) {
	g := h.Start(h.Spec())
	snapshot := g.Save()
	require.NoError(h, g.Kill(h.ctx))
	// An emulated kernel that takes longer than this is past all that the host does for it.
	h.cancelLaterAndLater(scaled(h, checkTimeout, time.Second), h.Runtime.Boot)
	h.cancelLaterAndLater(checkTimeout, func(ctx context.Context, spec sandbox.Spec) (sandbox.Sandbox, error) {
		return h.Runtime.Restore(ctx, spec, snapshot)
	})
}

// cancelLaterAndLater goes on until a start succeeds, or has been given the longest time.
func (h *Host) cancelLaterAndLater(longest time.Duration, start func(context.Context, sandbox.Spec) (sandbox.Sandbox, error)) {
	for limit := time.Millisecond; limit < longest; limit += limit / scaled[time.Duration](h, 2, 1) {
		ctx, cancel := context.WithTimeout(h.ctx, limit)
		s, err := start(ctx, h.Spec())
		cancel()
		if err == nil {
			require.NoError(h, s.Kill(h.ctx))
			return
		}
		require.NoError(h, h.ctx.Err())
		require.ErrorIs(h, err, context.DeadlineExceeded)
		h.requireListed()
		h.requireNoTrace()
	}
}
