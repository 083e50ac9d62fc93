package agent_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
)

func TestTimeThatIsGivenBackPutsOffATimeout(t *testing.T) {
	b := inGVisor(t)
	spared := b.start(guest.Command{Script: "until [ -e /tmp/end ]; do sleep 0.05; done", Timeout: 2 * time.Second})
	require.NoError(t, b.GiveBack(b.ctx, math.MaxInt64))
	requireKind(t, guest.KindInvalid, b.GiveBack(b.ctx, -time.Second))

	// This one began later with the same limit, and has no part in what was given before.
	_, exit := b.follow(b.start(guest.Command{Script: "sleep 900", Timeout: 2 * time.Second}), 0)
	require.True(t, exit.TimedOut)

	b.sh("touch /tmp/end")
	_, exit = b.follow(spared, 0)
	require.Zero(t, exit)
}
