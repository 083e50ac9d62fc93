package keylock

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

func TestOneCallAtATimeHasAKey(t *testing.T) {
	var locks Locks[string]
	unlock, err := locks.Lock(t.Context(), "key", "a")
	require.NoError(t, err)
	require.True(t, locks.Locked("key"))
	require.False(t, locks.Locked("other"))

	_, err = locks.Lock(t.Context(), "key", "b")
	require.ErrorIs(t, err, ErrOtherPurpose)
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = locks.Lock(gone, "key", "a")
	require.ErrorIs(t, err, context.Canceled)

	var inside atomic.Int64
	var calls errgroup.Group
	for range 20 {
		calls.Go(func() error {
			unlock, err := locks.Lock(t.Context(), "key", "a")
			if err != nil {
				return err
			}
			defer unlock()
			defer inside.Add(-1)
			if inside.Add(1) > 1 {
				return errors.New("two calls have the key")
			}
			return nil
		})
	}
	unlock()
	require.NoError(t, calls.Wait())
	require.False(t, locks.Locked("key"))
}
