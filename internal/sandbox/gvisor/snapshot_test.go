package gvisor_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
)

// The sentry goes on with a checkpoint that its caller has given up, and takes in the calls that come meanwhile.
func TestCallsAreAnsweredAfterASnapshotIsGivenUp(t *testing.T) {
	onBothEngines(t, func(t *testing.T, h *conformance.Host) {
		g := h.Start(h.Spec())
		g.Sh("for i in $(seq 40); do sleep 900 & done >/dev/null 2>&1")
		for limit := 4 * time.Millisecond; ; limit *= 2 {
			ctx, cancel := context.WithTimeout(h.Context(), limit)
			err := g.Snapshot(ctx, t.TempDir())
			cancel()
			if err == nil {
				return
			}
			require.ErrorIs(t, err, context.DeadlineExceeded)
			// Each call is the only traffic, so one whose bytes went unnoticed would never end.
			for range 5 {
				require.NoError(t, g.Client.Forget(h.Context()))
			}
		}
	})
}
