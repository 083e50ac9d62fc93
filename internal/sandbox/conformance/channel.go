package conformance

import (
	"io"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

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
