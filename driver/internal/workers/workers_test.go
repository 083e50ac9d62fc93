package workers_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/driver/internal/workers"
)

func TestAStoppedGroupWaitsForItsGoroutinesAndStartsNoMore(t *testing.T) {
	group, ended := workers.New(), false
	require.True(t, group.Go(func() {
		<-group.Ctx.Done()
		ended = !group.Go(func() { t.Error("it ran") })
	}))
	group.Stop()
	group.Wait()
	require.True(t, ended)
}
