package leader

import (
	"context"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/allocator/internal/pools"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestCandidates(t *testing.T) {
	const often, never = 10 * time.Millisecond, time.Hour
	addr := toolchaintest.Consul(t).Addr
	records, err := ledger.Open(ledger.Config{Address: addr})
	require.NoError(t, err)
	ends := make(chan api.Reason, 2)
	records = records.Counting(func(reason api.Reason) { ends <- reason })
	agent, err := consul.NewClient(&consul.Config{Address: addr})
	require.NoError(t, err)

	// This node fails its watch and its probes.
	node := httptest.NewTLSServer(http.NotFoundHandler())
	t.Cleanup(node.Close)
	nodeTLS := node.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
	nodeTLS.ServerName = "127.0.0.1"

	start := func(t *testing.T, probeEvery, sweepEvery time.Duration, duties ...func(context.Context)) context.CancelFunc {
		runner := loop.Runner{Log: hclog.NewNullLogger(), RetryEvery: often}
		c := &Candidate{
			Ledger: records, Fleet: fleet.New(records, nodeTLS, pools.NewScheduler(), runner), Loop: runner,
			LostAfter: often, ProbeEvery: probeEvery, Retain: never, SweepEvery: sweepEvery,
		}
		ctx, stop := context.WithCancel(t.Context())
		var running sync.WaitGroup
		running.Go(func() { c.Fleet.Run(ctx) })
		running.Go(func() { c.Run(ctx, duties...) })
		t.Cleanup(running.Wait)
		return stop
	}
	commit := func(t *testing.T, nodeID string, lease api.Lease) {
		record := ledger.Lease{Tenant: "acme", Epoch: 1, NodeID: nodeID, Lease: lease}
		require.NoError(t, records.Grants.Commit(t.Context(), ledger.Grant{ID: lease.ID, Tenant: "acme", Leases: []ledger.Lease{record}}))
	}

	t.Run("one at a time does the duties", func(t *testing.T) {
		events := make(chan string, 4)
		duty := func(name string) func(context.Context) {
			return func(ctx context.Context) {
				events <- name + " leads"
				<-ctx.Done()
				events <- name + " stops"
			}
		}
		stopFirst := start(t, never, never, duty("first"))
		require.Equal(t, "first leads", <-events)
		start(t, never, never, duty("second"))
		// The second has entered the election once it has a session too.
		for query := new(consul.QueryOptions).WithContext(t.Context()); ; {
			sessions, meta, err := agent.Session().List(query)
			require.NoError(t, err)
			if len(sessions) >= 2 {
				break
			}
			query.WaitIndex = meta.LastIndex
		}
		stopFirst()
		require.Equal(t, "first stops", <-events)
		require.Equal(t, "second leads", <-events)
	})

	t.Run("the leader ends a lease that is paused past its limit", func(t *testing.T) {
		commit(t, "", api.Lease{ID: "overdue", State: api.StatePaused, ExpiresAt: time.Now().Add(-time.Hour)})
		start(t, never, often)
		require.Equal(t, api.ReasonExpired, <-ends)
	})

	t.Run("a node that fails its check and its probes loses its leases", func(t *testing.T) {
		require.NoError(t, records.Nodes.Register(t.Context(), "a", node.Listener.Addr().String()))
		require.NoError(t, agent.Agent().UpdateTTL("paddock-node-a", "", consul.HealthCritical))
		commit(t, "a", api.Lease{ID: "stranded", State: api.StateRunning})
		start(t, often, never)
		require.Equal(t, api.ReasonNodeLost, <-ends)
		lost, err := records.Nodes.Lost(t.Context(), "a")
		require.NoError(t, err)
		require.True(t, lost)
	})
}
