package clock_test

import (
	"context"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/clock"
)

func TestSleepEndsWithItsTimeOrItsContext(t *testing.T) {
	ctx, cancel := context.WithCancelCause(t.Context())
	require.NoError(t, clock.Sleep(ctx, time.Nanosecond))
	cancel(io.EOF)
	require.ErrorIs(t, clock.Sleep(ctx, time.Hour), io.EOF)
}
