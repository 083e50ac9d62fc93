package offers_test

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/driver/internal/offers"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

func TestAWatcherGetsEachChangeOnce(t *testing.T) {
	var feed offers.Feed
	first, second := nodeapi.Route{ID: "a", Epoch: 1}, nodeapi.Route{ID: "a", Epoch: 2}
	steps := []struct {
		want nodeapi.Event
		next func()
	}{
		{nodeapi.Event{Granted: []nodeapi.Route{first}, Cached: []string{}}, func() { feed.SetCached([]string{"y", "x"}) }},
		{nodeapi.Event{Cached: []string{"x", "y"}}, func() {
			feed.SetCached([]string{"x", "y"})
			feed.Gone("a")
			feed.Gone("b")
			feed.Granted(second)
		}},
		{nodeapi.Event{Granted: []nodeapi.Route{second}, Gone: []string{"b"}}, feed.Wake},
		{nodeapi.Event{}, nil},
	}
	status := nodeapi.Status{Name: "node"}
	feed.Subscribe([]nodeapi.Route{first}).Run(t.Context(), func() nodeapi.Status { return status }, func(event nodeapi.Event) error {
		step := steps[0]
		steps, step.want.Status = steps[1:], status
		require.Equal(t, step.want, event)
		if step.next == nil {
			return io.EOF
		}
		step.next()
		return nil
	})
	require.Empty(t, steps)
}
