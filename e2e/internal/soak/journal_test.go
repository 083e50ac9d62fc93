package soak

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestJournalListsTheFaultsNearATime(t *testing.T) {
	var out strings.Builder
	j := newJournal(&out, 1)
	j.recordFault(fault{kind: "consul"})()
	j.recordFault(fault{kind: "drain"})
	j.fail("lease %s was lost", "l1")

	require.Len(t, j.faultsSince(j.began), 2)
	lasting := j.faultsSince(time.Now().Add(time.Hour))
	require.Len(t, lasting, 1)
	require.Regexp(t, "^drain .* to now$", lasting[0].String())
	require.Equal(t, map[string]int{"consul": 1}, j.report.Faults)
	require.Equal(t, []string{"lease l1 was lost"}, j.report.Problems)
	require.Contains(t, out.String(), "WRONG: lease l1 was lost")
}
