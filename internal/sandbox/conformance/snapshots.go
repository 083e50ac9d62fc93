package conformance

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

const counter = `(i=0; while :; do echo $BASHPID $((++i)) >/count.new; mv /count.new /count; sleep 0.02; done) >/dev/null 2>&1 &`

// count reads the counter's pid and value.
func (g *Guest) count() (pid, n int) {
	g.await("test -e /count")
	_, err := fmt.Sscan(g.read("/count"), &pid, &n)
	require.NoError(g.host, err)
	return pid, n
}

// requireCounting checks that the counter with the pid is moving.
func (g *Guest) requireCounting(pid int) {
	_, first := g.count()
	g.host.Eventually("the counter moves", func() bool {
		got, n := g.count()
		require.Equal(g.host, pid, got)
		return n > first
	})
}

func (g *Guest) requireRightClock() {
	before := time.Now()
	now := int64(g.number("date +%s%3N"))
	require.Between(g.host, now, before.UnixMilli()-1000, time.Now().UnixMilli()+1000)
}

func processesSurviveRestore(h *Host) {
	parent := h.Start(h.Spec())
	parent.Sh(counter)
	pid, before := parent.count()
	snapshot := parent.Save()
	parent.requireCounting(pid)

	// The copy needs nothing of its parent, of the runtime that made it, or, later, of the snapshot.
	require.NoError(h, parent.Kill(h.ctx))
	h.Reopen()
	h.elapse(2 * time.Second)
	g := h.Restore(parent.Spec, snapshot)
	require.NoError(h, os.RemoveAll(snapshot))
	g.requireRightClock()
	_, after := g.count()
	require.LessOrEqual(h, before, after)
	g.requireCounting(pid)
}

func chainOfSnapshots(h *Host) {
	g := h.Start(h.Spec())
	var want strings.Builder
	for i := range scaled(h, 5, 3) {
		fmt.Fprintln(&want, i)
		g.Sh(fmt.Sprintf("echo %d >>/lines", i))
		snapshot := g.Save()
		require.NoError(h, g.Kill(h.ctx))
		g = h.Restore(g.Spec, snapshot)
	}
	require.Equal(h, want.String(), g.read("/lines"))
	g.requireMemoryShown()
}

func snapshotMidCommand(h *Host) {
	parent := h.Start(h.Spec())
	id, wait := parent.begin(gatedScript)
	parent.await("test -e /runs")
	snapshot := parent.Save()
	parent.Sh("touch /go")
	result, err := wait()
	require.NoError(h, err)
	require.Equal(h, "before\nafter\n", string(result.Stdout))

	g := h.Restore(parent.Spec, snapshot)
	g.Sh("touch /go")
	result, err = g.Client.Wait(h.ctx, id, maxOutput)
	require.NoError(h, err)
	require.Equal(h, "before\nafter\n", string(result.Stdout))
}

// snapshotOfFullMemory needs the runtime's own use of memory, in saving and in loading, not to count as the guest's.
func snapshotOfFullMemory(h *Host) {
	parent := h.Start(h.Spec())
	parent.Sh(fmt.Sprintf(`head -c %dM /dev/urandom >/file
		python3 -c 'import time; b = b"x" * (%d << 20); open("/full", "w"); time.sleep(900)' &
		until test -e /full; do kill -0 $! || exit; sleep 0.3; done`, scaled(h, 60, 8), parent.Spec.Shape.MemoryMB*85/100))
	for _, g := range []*Guest{parent, h.Restore(parent.Spec, parent.Save())} {
		g.Sh("pgrep -x python3")
		require.Zero(h, g.usage().OOMKills)
	}
}

func badSnapshotsAreRefused(h *Host) {
	g := h.Start(h.Spec())
	snapshot := g.Save()
	require.Error(h, g.Snapshot(h.ctx, snapshot), "the directory is not empty")
	cancelled, cancel := context.WithCancel(h.ctx)
	cancel()
	require.ErrorIs(h, g.Snapshot(cancelled, h.TempDir()), context.Canceled)
	g.Sh("true")

	_, err := h.Runtime.Restore(h.ctx, h.Spec(), h.TempDir())
	require.Error(h, err, "the directory is empty")
	larger := h.Spec()
	larger.Shape.DiskMB *= 2
	_, err = h.Runtime.Restore(h.ctx, larger, snapshot)
	require.ErrorContains(h, err, "shape")

	files, err := os.ReadDir(snapshot)
	require.NoError(h, err)
	for _, file := range files {
		path := filepath.Join(snapshot, file.Name())
		// The file itself must stay as it is, since a sandbox may share it.
		whole := filepath.Join(h.TempDir(), "whole")
		require.NoError(h, os.Rename(path, whole))
		h.copyHalf(path, whole)
		_, err = h.Runtime.Restore(h.ctx, h.Spec(), snapshot)
		require.Error(h, err, "%s is cut short", file.Name())
		require.NoError(h, os.Rename(whole, path))
	}
	h.requireListed(g.Spec.ID)
	h.Restore(g.Spec, snapshot).Sh("true")
}

func (h *Host) copyHalf(to, from string) {
	in, err := os.Open(from)
	require.NoError(h, err)
	defer func() { _ = in.Close() }()
	info, err := in.Stat()
	require.NoError(h, err)
	out, err := os.Create(to)
	require.NoError(h, err)
	_, err = io.CopyN(out, in, info.Size()/2)
	require.NoError(h, errors.Join(err, out.Close()))
}

// whileSaving takes a few slow snapshots, and repeats step for as long as each lasts. A step is
// the only traffic on the channel, so one whose bytes went unnoticed would never end.
func (g *Guest) whileSaving(step func()) {
	h := g.host
	g.Sh("for i in $(seq " + scaled(h, "40", "2") + "); do sleep 900 & done >/dev/null 2>&1")
	for range scaled(h, 3, 1) {
		dir, saved := h.TempDir(), make(chan error, 1)
		go func() { saved <- g.Snapshot(h.ctx, dir) }()
		for len(saved) == 0 {
			step()
		}
		require.NoError(h, <-saved)
	}
}

func callsDuringSnapshot(h *Host) {
	g := h.Start(h.Spec())
	g.whileSaving(func() {
		// The guest is then at rest when the snapshot stops it, and the call comes a little later.
		h.elapse(2 * time.Millisecond)
		require.NoError(h, g.Client.Forget(h.ctx))
	})
}

// connectDuringSnapshot is what a driver does whose predecessor was killed during a snapshot.
func connectDuringSnapshot(h *Host) {
	g := h.Start(h.Spec())
	g.whileSaving(func() {
		h.elapse(15 * time.Millisecond)
		g.reconnect()
	})
	require.Equal(h, "alive", g.Sh("echo alive"))
}

// slowReader stands for a host that gets no CPU while held is locked.
type slowReader struct {
	io.ReadWriteCloser
	held sync.RWMutex
}

func (s *slowReader) Read(p []byte) (int, error) {
	n, err := s.ReadWriteCloser.Read(p[:min(len(p), 4096)])
	s.held.RLock()
	defer s.held.RUnlock()
	return n, err
}

func unreadOutputSurvivesSnapshot(h *Host) {
	g := h.Start(h.Spec())
	require.NoError(h, g.Client.Close())
	stream, err := g.Channel()
	require.NoError(h, err)
	slow := &slowReader{ReadWriteCloser: stream}
	g.Client, err = guest.Connect(h.ctx, slow)
	require.NoError(h, err)

	const size = 32 << 10
	slow.held.Lock()
	resume := sync.OnceFunc(slow.held.Unlock)
	defer resume()
	_, wait := g.begin("head -c 32K /dev/zero | tr '\\0' x")
	h.elapse(time.Second)
	g.Save()
	resume()
	result, err := wait()
	require.NoError(h, err)
	require.Equal(h, strings.Repeat("x", size), string(result.Stdout))
}
