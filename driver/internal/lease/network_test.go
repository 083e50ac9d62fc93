package lease

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

func TestTheConnectionLogSaysWhenItHasDroppedRecords(t *testing.T) {
	log := &connectionLog{dir: t.TempDir()}
	for port, wantKept := range []int{1, 2, 2} { // each record fills a file
		require.NoError(t, log.add(api.Connection{Port: uint16(port), Reason: strings.Repeat("x", connectionsBytes)}))
		list, err := log.list()
		require.NoError(t, err)
		require.Len(t, list.Connections, wantKept)
		require.EqualValues(t, port, list.Connections[wantKept-1].Port)
		require.Equal(t, wantKept <= port, list.Truncated)
	}
}
