package archive

import (
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
	"github.com/paddock-rl/paddock/internal/trajectory"
)

func openStore(t *testing.T) *store.Store {
	blobs, err := store.Open(t.Context(), t.TempDir())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, blobs.Close()) })
	return blobs
}

func TestOnlyItsTenantAnnotatesALeaseAndARepeatReplaces(t *testing.T) {
	ctx, id := t.Context(), api.NewID()
	records, err := ledger.Open(ledger.Config{Address: toolchaintest.Consul(t).Addr})
	require.NoError(t, err)
	record := ledger.Lease{Tenant: "acme", Epoch: 1, Lease: api.Lease{ID: id, State: api.StatePaused}}
	require.NoError(t, records.Grants.Commit(ctx, ledger.Grant{ID: id, Tenant: "acme", Leases: []ledger.Lease{record}}))
	nodes := fleet.New(records, nil, nil, loop.Runner{})
	trajectories := NewTrajectories(openStore(t), nodes, &leases.Locator{Ledger: records}, hclog.NewNullLogger())
	annotate := func(tenant, key, note string) error {
		return trajectories.Annotate(ctx, tenant, key, id, api.Annotation{Labels: map[string]string{"note": note}})
	}

	require.NoError(t, annotate("acme", "key", "draft"))
	require.NoError(t, annotate("acme", "key", "final"))
	for range 2 {
		require.NoError(t, annotate("acme", "", "keyless"))
	}
	require.Equal(t, api.CodeNotFound, api.CodeOf(annotate("other", "key", "foreign")))
	require.Equal(t, api.CodeNotFound, api.CodeOf(trajectories.Copy(ctx, io.Discard, "other", id)))

	var lines strings.Builder
	require.NoError(t, trajectories.Copy(ctx, &lines, "acme", id))
	for note, want := range map[string]int{"draft": 0, "final": 1, "keyless": 2, "foreign": 0} {
		require.Equal(t, want, strings.Count(lines.String(), `"note":"`+note+`"`), note)
	}
}

func TestAForksChildrenAreKeptUntilTheirRetentionEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const day = 24 * time.Hour
		ctx, blobs, logger, parent := t.Context(), openStore(t), hclog.NewNullLogger(), api.NewID()
		trajectories, stored := NewTrajectories(blobs, nil, nil, logger), trajectory.Archive{Store: blobs}
		trajectories.NoteChildren("acme", parent, "snapshot", api.Group{Leases: []api.Lease{{ID: "a"}, {ID: "b"}}})
		// The bubble waits for these once ctx has ended.
		go trajectories.Run(ctx)
		synctest.Wait()
		go Expire(ctx, blobs, 2*day, 30*day, logger)

		time.Sleep(2 * day) // on the fake clock
		synctest.Wait()
		var lines strings.Builder
		require.NoError(t, stored.Copy(ctx, &lines, "acme", parent, nil))
		require.Contains(t, lines.String(), `"children":["a","b"]`)

		time.Sleep(day + expireEvery)
		synctest.Wait()
		require.ErrorIs(t, stored.Copy(ctx, io.Discard, "acme", parent, nil), trajectory.ErrNotFound)
	})
}

func TestAForkDoesNotWaitForTheStore(t *testing.T) {
	trajectories := NewTrajectories(openStore(t), nil, nil, hclog.NewNullLogger())
	for range noteBacklog + 1 {
		trajectories.NoteChildren("acme", "parent", "snapshot", api.Group{})
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(trajectories.Dropped)
	families, err := registry.Gather()
	require.NoError(t, err)
	require.EqualValues(t, 1, families[0].GetMetric()[0].GetCounter().GetValue())
}

func TestWithoutAStoreEveryCallIsRefused(t *testing.T) {
	ctx, trajectories := t.Context(), NewTrajectories(nil, nil, nil, hclog.NewNullLogger())
	_, summed := NewUsage(nil).Sum(ctx, api.UsageQuery{Tenant: "acme"})
	copied, annotated := trajectories.Copy(ctx, io.Discard, "acme", "id"), trajectories.Annotate(ctx, "acme", "", "id", api.Annotation{})
	for _, err := range []error{summed, copied, annotated} {
		require.Equal(t, api.CodeUnsatisfiable, api.CodeOf(err))
	}
}
