package conformance

import (
	"fmt"
	"net"

	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

func dial(port any) string { return fmt.Sprint("echo >/dev/tcp/127.0.0.1/", port) }

// requireIsolated has one guest leave files, a process and a listener, and the other look for them.
func requireIsolated(a, b *Guest) {
	a.Sh(`touch /mark /tmp/mark /dev/shm/mark; rm /usr/bin/git
		perl -e 'socket(S, 2, 1, 0); bind(S, pack("SnC4x8", 2, 8123, 127, 0, 0, 1)); listen(S, 9); sleep 900' &`)
	a.await(dial(8123))
	b.Sh("test ! -e /mark -a ! -e /tmp/mark -a ! -e /dev/shm/mark -a -e /usr/bin/git")
	b.fails("pgrep -x perl")
	require.Contains(b.host, b.fails(dial(8123)), "refused")
}

func sandboxesAreIsolated(h *Host) {
	a, b := h.Start(h.Spec()), h.Start(h.Spec())
	requireIsolated(a, b)
	// They share a root, which must outlast the first to go.
	require.NoError(h, a.Kill(h.ctx))
	require.Contains(h, b.Sh("git --version"), "git version")
}

func copiesAreIsolated(h *Host) {
	parent := h.Start(h.Spec())
	snapshot := parent.Save()
	a, b := h.Restore(parent.Spec, snapshot), h.Restore(parent.Spec, snapshot)
	requireIsolated(a, b)
	requireIsolated(b, parent)

	random := map[string]bool{}
	copies := scaled(h, 8, 2)
	for range copies {
		g := h.Restore(parent.Spec, snapshot)
		random[g.Sh("test ! -e /mark && head -c 16 /dev/urandom | base64")] = true
		require.NoError(h, g.Kill(h.ctx))
	}
	require.Equal(h, copies, len(random))
}

func noNetwork(h *Host) {
	listener, err := new(net.ListenConfig).Listen(h.ctx, "tcp", "127.0.0.1:0")
	require.NoError(h, err)
	defer func() { _ = listener.Close() }()
	_, port, err := net.SplitHostPort(listener.Addr().String())
	require.NoError(h, err)

	g := h.Start(h.Spec())
	for _, g := range []*Guest{g, h.Restore(g.Spec, g.Save())} {
		require.Equal(h, "lo", g.Sh(`sed -n 's/:.*//p' /proc/net/dev`))
		require.Contains(h, g.fails(dial(port)), "refused")
	}
}
