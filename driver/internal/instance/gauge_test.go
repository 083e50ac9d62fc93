package instance_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

func TestKillsOfTheHostAreReportedOnce(t *testing.T) {
	inst := new(instance.Instance)
	require.Empty(t, inst.Victims(nil, false, sandbox.Usage{}))
	require.Empty(t, inst.Victims(nil, true, sandbox.Usage{OOMKills: 1}), "it was the command")
	require.Equal(t, []string{"server"}, inst.Victims([]string{"server"}, false, sandbox.Usage{OOMKills: 2}))
	require.Equal(t, []string{guest.UnknownVictim}, inst.Victims(nil, false, sandbox.Usage{OOMKills: 3}))
	require.Empty(t, inst.Victims(nil, false, sandbox.Usage{}), "the counters could not be read")
	require.Empty(t, inst.Victims(nil, false, sandbox.Usage{OOMKills: 3}))
}
