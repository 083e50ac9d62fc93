package cluster_test

import (
	"context"
	"io"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/cluster"
	"github.com/paddock-rl/paddock/driver/internal/leasetest"
	"github.com/paddock-rl/paddock/driver/internal/slots"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestTheLastAnswerAboutTheStoreStandsWhileThereIsNoNewOne(t *testing.T) {
	var answer error
	notified := 0
	check := cluster.NewStoreCheck(func(context.Context) error { return answer }, func() { notified++ }, hclog.NewNullLogger())
	changed, _ := check.Err()
	for _, step := range []struct {
		answer, want error
		notified     int
	}{{io.EOF, nil, 0}, {ledger.ErrOtherStore, cluster.ErrRetry, 1}, {io.EOF, ledger.ErrOtherStore, 1}, {nil, nil, 2}} {
		answer = step.answer
		require.ErrorIs(t, check.Require(t.Context()), step.want)
		require.Equal(t, step.notified, notified)
	}
	<-changed
}

func TestAPoolsNameIsKeptForAsLongAsItHasASlot(t *testing.T) {
	ctx, host := t.Context(), leasetest.NewHost(t, nil)
	records, err := ledger.Open(ledger.Config{Address: toolchaintest.Consul(t).Addr})
	require.NoError(t, err)
	require.NoError(t, records.Nodes.Register(ctx, "node", "127.0.0.1:1"))
	table := leasetest.Slots(&leasetest.Spares{})
	presence := &cluster.Presence{NodeID: "node", Ledger: records, Slots: table, Log: hclog.NewNullLogger()}
	spec, other := host.Slot(0), slots.Job{Namespace: "default", ID: "other"}

	require.ErrorIs(t, presence.ClaimPool(ctx, api.DefaultPool, other, func() error { return io.EOF }), io.EOF)
	var slot *slots.Slot
	require.NoError(t, presence.ClaimPool(ctx, api.DefaultPool, spec.Job, func() error {
		slot = table.Add(spec)
		return nil
	}))
	require.NoError(t, presence.ReleasePool(ctx, api.DefaultPool))
	err = presence.ClaimPool(ctx, api.DefaultPool, other, func() error { return nil })
	require.ErrorIs(t, err, ledger.ErrPoolTaken)
	require.NotErrorIs(t, err, cluster.ErrRetry)

	table.Stop(slot)
	require.NoError(t, presence.ReleasePool(ctx, api.DefaultPool))
	require.NoError(t, presence.ClaimPool(ctx, api.DefaultPool, other, func() error { return nil }))
}
