package conformance

import (
	"fmt"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
)

func childRelaysOutput(h *Host) {
	g := h.Start(h.Spec())
	for _, session := range []string{"", "s"} {
		command := Command("exec > >(sort | tee /tmp/log) 2>&1; echo PASSED")
		command.Session = session
		require.Equal(h, guest.Result{Stdout: []byte("PASSED\n")}, g.Run(command))
	}
}

// grow is a script in which a process of that name takes so much memory, and then makes /tmp/NAME and sleeps.
// It is slow enough for a guard in the guest to come before the host's limit.
func grow(name string, mb int) string {
	return fmt.Sprintf(`perl -e '$0 = "%s"; for (1..%d) { push @held, "x" x (1 << 20); select(undef, undef, undef, 0.002) }
		open(F, ">/tmp/$0"); sleep'`, name, mb)
}

func memoryVictims(h *Host) {
	g := h.Start(h.Spec())
	limit := g.Spec.Shape.MemoryMB
	const detached = " >/dev/null 2>&1 &"

	// The daemon is the largest when the memory runs out, and the command is next.
	g.Sh(grow("server", limit*2/3) + detached + " until [ -e /tmp/server ]; do sleep 0.1; done")
	result := g.Run(Command(grow("hog", 2*limit)))
	require.True(h, result.Exit.OOMKilled)
	require.Equal(h, []string{"server"}, result.OOMVictims)

	// This one dies between commands, and its parent collects it.
	g.Sh("(until [ -e /tmp/go ]; do sleep 0.1; done; " + grow("leak", 2*limit) + ")" + detached)
	g.write("/tmp/go", "")
	h.Eventually("the daemon is killed", func() bool {
		busy, err := g.Client.Busy(h.ctx)
		require.NoError(h, err)
		return !busy
	})
	require.Equal(h, guest.Result{OOMVictims: []string{"leak"}}, g.Run(Command("true")))
	require.Zero(h, g.Run(Command("true")))
}
