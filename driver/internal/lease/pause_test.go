package lease

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAMoveWaitsForACallOnlyWhileTheNodeHasTime(t *testing.T) {
	const grace = 10 * time.Minute
	for name, test := range map[string]struct {
		afterAMinute func(*MoveQueue, *ticket)
		want         time.Duration
	}{
		"the call ends":     {func(_ *MoveQueue, call *ticket) { call.leave() }, time.Minute},
		"the call goes on":  {func(*MoveQueue, *ticket) {}, grace - saveTime},
		"more has to leave": {func(q *MoveQueue, _ *ticket) { q.add(100 * saveRate) }, grace - saveTime - 100*time.Second},
		"far more":          {func(q *MoveQueue, _ *ticket) { q.add(10_000 * saveRate) }, grace / 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := &mover{scope: &scope{host: &Host{Moves: NewMoveQueue()}, life: t.Context()}}
				m.gate.open()
				call, err := m.gate.admit(t.Context(), plainCall)
				require.NoError(t, err)
				began := time.Now()
				time.AfterFunc(time.Minute, func() { test.afterAMinute(m.host.Moves, call) })
				require.NoError(t, m.closeGate(began.Add(grace), grace))
				require.Equal(t, test.want, time.Since(began))
			})
		})
	}
}
