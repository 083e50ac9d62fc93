package simulation_test

import (
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/simulation"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestTheAllocatorAndConsulAgreeWithTheSimulation(t *testing.T) {
	ctx, consul := t.Context(), toolchaintest.Consul(t)
	records, err := ledger.Open(ledger.Config{Address: consul.Addr})
	require.NoError(t, err)
	require.NoError(t, records.Templates.SetDigest(ctx, api.DefaultTenant, "base", "sha256:"+strings.Repeat("1", 64)))
	nodeCerts, allocatorCerts, err := nodeapi.WriteCerts(t.TempDir())
	require.NoError(t, err)
	nodeTLS, err := allocatorCerts.Client()
	require.NoError(t, err)
	token := "pdk_" + strings.Repeat("a", 40)
	config := allocator.DefaultConfig()
	config.Ledger, config.NodeTLS, config.Token, config.SweepEvery = records, nodeTLS, token, 100*time.Millisecond
	a, err := allocator.New(ctx, config)
	require.NoError(t, err)
	defer a.Close()
	server := httptest.NewServer(a)
	defer server.Close()
	client, err := api.NewClient(api.Config{Addr: server.URL, Token: token, RetryFor: -1})
	require.NoError(t, err)

	sim, err := simulation.New(ctx, simulation.Config{
		API: client, ConsulAddr: consul.Addr, NodeCerts: nodeCerts, SlotsPerNode: 80, RenewEvery: 5 * time.Second,
	})
	require.NoError(t, err)
	defer sim.Close()
	require.NoError(t, sim.Grow(160))
	require.NoError(t, sim.Grow(320))
	require.Equal(t, 288, sim.Standing())

	samples, err := sim.Latencies(5, time.Millisecond)
	require.NoError(t, err)
	require.Len(t, samples, 5)
	require.NotContains(t, samples, 0.0)
	ids, err := sim.Take(20)
	require.NoError(t, err)
	require.NoError(t, sim.Release(ids))
	require.NoError(t, sim.Churn(75), "more callers than free slots, so some wait")
	require.Eventually(t, func() bool { return sim.Renewals() > 0 }, time.Minute, 10*time.Millisecond)

	ended := map[bool]int{}
	for record, err := range records.Leases.List(ctx, ledger.Range{Live: true, Ended: true}) {
		require.NoError(t, err)
		ended[record.Ended()]++
	}
	require.Equal(t, map[bool]int{false: 288, true: 100}, ended)
	require.Eventually(t, func() bool {
		pools, err := client.Pools(ctx)
		return err == nil && len(pools) == 1 && pools[0].Slots == 320 && pools[0].Leased == 288
	}, time.Minute, 10*time.Millisecond)

	consul.Stop()
	require.Error(t, sim.Churn(1), "a failure must not pass for a sample")
}
