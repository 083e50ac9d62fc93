package loop

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"
)

func TestOnlyTheFirstOfARunOfFailuresIsLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		runner := Runner{Log: hclog.New(&hclog.LoggerOptions{Output: &log}), RetryEvery: time.Second}
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		outcomes := []error{errors.New("first"), errors.New("second"), nil, errors.New("third"), nil}
		began := time.Now()
		runner.Repeat(ctx, "count", func() error {
			if len(outcomes) == 0 {
				stop()
				return ctx.Err()
			}
			err := outcomes[0]
			outcomes = outcomes[1:]
			return err
		})
		lines := strings.Split(strings.TrimSpace(log.String()), "\n")
		require.Len(t, lines, 2, "a step that fails because the loop was stopped is not logged either")
		require.Contains(t, lines[0], "cannot count; trying again: error=first")
		require.Contains(t, lines[1], "error=third")
		require.Equal(t, 3*runner.RetryEvery, time.Since(began), "the fake clock moves only for the pause after each failure")
	})
}

func TestEveryPausesBeforeEachStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithTimeout(t.Context(), 150*time.Second)
		defer stop()
		began := time.Now()
		var steps []time.Duration
		Runner{}.Every(ctx, time.Minute, "count", func() error {
			steps = append(steps, time.Since(began))
			return nil
		})
		require.Equal(t, []time.Duration{time.Minute, 2 * time.Minute}, steps)
	})
}

func TestAllRunsItsLoopsTogetherAndWaitsForThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		wake, woken := make(chan struct{}, 1), false
		All(t.Context(),
			func(ctx context.Context) {
				Wait(ctx, wake)
				woken = true
			},
			func(context.Context) {
				for range 3 { // One more than the waiter and the buffer can take.
					Signal(wake)
				}
			},
		)
		require.True(t, woken)
	})
}
