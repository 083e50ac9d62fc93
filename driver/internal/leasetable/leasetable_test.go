package leasetable_test

import (
	"io"
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/leasetable"
	"github.com/paddock-rl/paddock/driver/internal/leasetest"
	"github.com/paddock-rl/paddock/driver/internal/offers"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

type rig struct {
	*leasetable.Table
	host *leasetest.Host
	ends leasetest.Recorder
}

func newRig(t *testing.T) *rig {
	r := &rig{ends: make(leasetest.Recorder)}
	r.host = leasetest.NewHost(t, func(l *lease.Lease) { r.Ended(l) })
	r.Table = leasetable.New(r.ends, new(offers.Feed), leasetest.Workers(t), hclog.NewNullLogger())
	return r
}

func (r *rig) lease(t *testing.T, epoch uint64) (*lease.Lease, nodeapi.Route) {
	l, err := r.host.Lease(lease.Terms{ID: "a", Tenant: "tenant", Epoch: epoch, Grant: "grant"})
	require.NoError(t, err)
	return l, nodeapi.Route{ID: "a", Tenant: "tenant", Epoch: epoch}
}

func TestALeaseIsFoundFromItsConfirmationUntilItsEndIsRecorded(t *testing.T) {
	r := newRig(t)
	l, route := r.lease(t, 1)
	require.True(t, r.Add(l))
	require.Nil(t, r.Find(route))
	r.Confirm(l)
	require.Same(t, l, r.Find(route))
	require.Nil(t, r.Find(nodeapi.Route{ID: "a", Tenant: "other", Epoch: 1}))
	require.Len(t, r.OfGrant("grant"), 1)

	l.End(api.ReasonReleased, "")
	require.Empty(t, r.Live())
	require.Same(t, l, r.Find(route))
	r.Watch().Run(t.Context(), func() nodeapi.Status { return nodeapi.Status{} }, func(event nodeapi.Event) error {
		if len(event.Granted) > 0 {
			require.Same(t, l, <-r.ends)
		} else if slices.Contains(event.Gone, "a") {
			return io.EOF
		}
		return nil
	})
	require.Nil(t, r.Find(route))
}

func TestAnEndBeforeTheConfirmationIsRecordedAfterIt(t *testing.T) {
	r := newRig(t)
	l, _ := r.lease(t, 1)
	r.Add(l)
	l.End(api.ReasonReleased, "")
	r.Confirm(l)
	require.Same(t, l, <-r.ends)
}

func TestOnlyTheLatestPlacementIsListed(t *testing.T) {
	r := newRig(t)
	earlier, earlierRoute := r.lease(t, 1)
	later, laterRoute := r.lease(t, 2)
	require.True(t, r.Add(earlier))
	require.True(t, r.Add(later))
	require.False(t, r.Add(earlier))
	require.True(t, r.Superseded(laterRoute))

	r.Confirm(earlier, later)
	require.Eventually(t, earlier.Over, time.Minute, time.Millisecond)
	require.Nil(t, r.Find(earlierRoute))
	require.Same(t, later, r.Find(laterRoute))
}
