package qemu

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest/machine/control"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

func TestTheBacklogIsWhatQEMUHasYetToRead(t *testing.T) {
	l := newLinks(t.TempDir(), false)
	_, err := l.backlog()
	require.ErrorIs(t, err, os.ErrNotExist)
	for _, name := range l.ports {
		for _, suffix := range []string{toSuffix, fromSuffix} {
			fifo, err := state.MakeFIFO(l.path(name + suffix))
			require.NoError(t, err)
			t.Cleanup(func() { _ = fifo.Close() })
		}
	}
	p, err := l.openPort(control.PortControl)
	require.NoError(t, err)
	defer p.Close()
	_, err = p.Write([]byte("abc"))
	require.NoError(t, err)
	backlog, err := l.backlog()
	require.NoError(t, err)
	require.Equal(t, []int{0, 0, 3, 0}, backlog)
}

func TestAMonitorThatNobodyListensAtIsADeadQEMU(t *testing.T) {
	l := newLinks(t.TempDir(), false)
	listener, err := l.listenMonitor()
	require.NoError(t, err)
	conn, err := l.dialMonitor()
	require.NoError(t, err)
	require.NoError(t, conn.Close())
	require.NoError(t, listener.Close())
	_, err = l.dialMonitor()
	require.ErrorIs(t, err, state.ErrDead)
}

func TestTheCountOfDiskErrorsOutlastsTheProcess(t *testing.T) {
	path := filepath.Join(t.TempDir(), diskErrorsFile)
	for want := range int64(3) {
		counter := diskErrors{path: path, log: hclog.NewNullLogger()}
		counter.load()
		require.Equal(t, want, counter.count.Load())
		counter.add()
	}
}
