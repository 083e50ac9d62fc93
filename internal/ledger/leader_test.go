package ledger_test

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheLeadPassesOnOnlyAfterTheLeadersWorkHasReturned(t *testing.T) {
	l, _ := open(t)
	events := make(chan string, 4)
	var running sync.WaitGroup
	contend := func(name string) context.CancelFunc {
		ctx, stop := context.WithCancel(t.Context())
		running.Go(func() {
			_ = l.Leader.Run(ctx, func(ctx context.Context) {
				events <- name + " leads"
				<-ctx.Done()
				events <- name + " stops"
			})
		})
		return stop
	}
	stopFirst := contend("first")
	require.Equal(t, "first leads", <-events)
	stopSecond := contend("second")
	stopFirst()
	require.Equal(t, "first stops", <-events)
	require.Equal(t, "second leads", <-events)
	stopSecond()
	running.Wait()
}
