// Package faults_test is the short form of `make soak`. It is a package so that it runs beside the other end-to-end tests.
package faults_test

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/e2e/internal/soak"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestEveryKindOfEpisodeUnderEveryFault(t *testing.T) {
	bin := toolchaintest.Binaries(t, "paddock", "paddock-guest", "paddock-init", "paddock-sentry", "nomad-driver-paddock")
	toolchaintest.QEMU(t)
	toolchaintest.Kernel(t)
	dir, err := os.MkdirTemp("", "paddock-faults-")
	require.NoError(t, err)
	report, err := soak.Run(t.Context(), soak.Config{
		Dir: dir, BinDir: bin, Seed: 3, Episodes: 1, Parallel: 12, Log: t.Output(),
		LongestPause: 6 * time.Second, WatchdogSeconds: 3,
		// The spinners slow every test beside this one.
		Oversubscription: 6, SpinFor: 40 * time.Second,
	})
	t.Logf("\n%v", report)
	require.NoError(t, err, "the logs are in %s", dir)
	require.Empty(t, report.Problems, "the logs are in %s", dir)
	require.NoError(t, os.RemoveAll(dir))

	for _, fault := range []string{
		"allocator", "driver", "client", "server", "consul", "vault", "cut", "drain", "full-disk", "tight-disk", "stub",
	} {
		require.Positive(t, report.Faults[fault], fault)
	}
	for _, kind := range []string{
		"microvm", "daemon", "own-timer", "large-file", "shadow-tool", "forge-reward", "reset", "fork", "spin", "stop-agent",
	} {
		require.Positive(t, report.Kinds[kind].All, kind)
	}
	require.Positive(t, report.Zeros.All)
	require.Positive(t, report.Steps.All)
	require.Positive(t, report.Copied.All)
	require.Less(t, report.Copied.All, report.Episodes().All)
	require.Greater(t, report.PausesPastWatchdog, 5)
	require.Greater(t, report.Load.PerCore(), 1.0)
	require.Greater(t, report.Operations, report.Episodes().All)
	require.Positive(t, report.SecretCalls)
	require.Positive(t, report.LostLeases)
	require.Equal(t, 1, report.MovedCanaries)
}
