// Package faults_test is the short form of `make soak`. It is a package so that it runs beside the other end-to-end tests.
package faults_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/soak"
	"github.com/paddock-rl/paddock/toolchain/toolchaintest"
)

func TestEveryFaultOnce(t *testing.T) {
	bin := toolchaintest.Binaries(t, "paddock", "paddock-guest", "paddock-init", "paddock-sentry", "nomad-driver-paddock")
	dir, err := os.MkdirTemp("", "paddock-faults-")
	require.NoError(t, err)
	report, err := soak.Run(t.Context(), soak.Config{Dir: dir, BinDir: bin, Seed: 3, Episodes: 1, Parallel: 4, Log: t.Output()})
	t.Logf("\n%v", report)
	require.NoError(t, err, "the logs are in %s", dir)
	require.Empty(t, report.Problems, "the logs are in %s", dir)
	require.NoError(t, os.RemoveAll(dir))

	require.Equal(t, map[string]int{
		"allocator": 1, "driver": 1, "client": 1, "server": 1, "consul": 1, "vault": 1, "cut": 1, "disk": 1, "drain": 1,
	}, report.Faults)
	require.Greater(t, report.Episodes, report.Nulls)
	require.Greater(t, report.Operations, report.Episodes)
	require.Positive(t, report.SecretCalls)
	require.Positive(t, report.LostLeases)
	require.Equal(t, 1, report.MovedCanaries)
}
