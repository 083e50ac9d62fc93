package ledger_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

func TestAnEndIsCountedOnceHoweverManyTry(t *testing.T) {
	plain, _ := open(t)
	ends, ctx := make(chan api.Reason, 100), t.Context()
	l := plain.Counting(func(reason api.Reason) { ends <- reason })
	for _, id := range []string{"released", "lost", "expired"} {
		commitLease(t, l, id, api.LeaseRequest{})
	}
	commitLease(t, l, "rolledback", api.LeaseRequest{Checkpoint: true})
	released, lost, rolledBack := readLease(t, l, "released"), readLease(t, l, "lost"), readLease(t, l, "rolledback")
	paused := pause(t, l, "expired", time.Now().Add(-time.Second))
	for _, end := range []func() error{
		func() error { return l.Leases.End(ctx, released.Epoch, released.Lease.Ending(api.ReasonReleased, "")) },
		func() error { return l.Leases.Lose(ctx, lost, "") },
		func() error { return l.Leases.Lose(ctx, rolledBack, "") },
		func() error { return l.Leases.EndPaused(ctx, paused, api.ReasonExpired) },
	} {
		require.Equal(t, make([]error, 3), race(end, end, end))
	}
	close(ends)
	var reasons []api.Reason
	for reason := range ends {
		reasons = append(reasons, reason)
	}
	require.Equal(t, []api.Reason{api.ReasonReleased, api.ReasonNodeLost, api.ReasonExpired}, reasons)
}
