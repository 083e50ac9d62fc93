package templates

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

func TestTheBacklogIsBoundedAndHasNoRepeats(t *testing.T) {
	p := NewPrefetcher(nil, nil, nil)
	items := make([]prefetchItem, maxBacklog)
	for i := range items {
		items[i].canonical = strconv.Itoa(i)
	}
	require.NoError(t, p.enqueue(items))
	require.NoError(t, p.enqueue([]prefetchItem{{canonical: "0"}}))
	require.Equal(t, api.CodeNoCapacity, api.CodeOf(p.enqueue([]prefetchItem{{canonical: "new"}})))
	require.Len(t, p.backlog, maxBacklog)
}
