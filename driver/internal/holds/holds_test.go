package holds_test

import (
	"context"
	"io"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/holds"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/leasetable"
	"github.com/paddock-rl/paddock/driver/internal/leasetest"
	"github.com/paddock-rl/paddock/driver/internal/offers"
	"github.com/paddock-rl/paddock/driver/internal/slots"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// rig is a table of holds over two slots. No lease named "broken" can be made.
type rig struct {
	*holds.Table
	slots  *slots.Table
	leases *leasetable.Table
	host   *leasetest.Host
	// sandboxes lets NewLease go on once it is closed.
	sandboxes chan struct{}
}

func newRig(t *testing.T, ttl time.Duration, settle func(context.Context, string, bool) (bool, error)) *rig {
	r := &rig{slots: leasetest.Slots(&leasetest.Spares{}), sandboxes: make(chan struct{})}
	r.host = leasetest.NewHost(t, func(l *lease.Lease) {
		r.slots.Follow(l, l.View())
		r.leases.Ended(l)
	})
	group := leasetest.Workers(t)
	r.leases = leasetable.New(make(leasetest.Recorder), new(offers.Feed), group, hclog.NewNullLogger())
	r.slots.Add(r.host.Slot(0))
	r.slots.Add(r.host.Slot(1))
	r.Table = holds.New(holds.Config{
		Slots: r.slots, Leases: r.leases, Workers: group, Settle: settle, TTL: ttl,
		NewLease: func(_ context.Context, req nodeapi.HoldRequest, route nodeapi.Route, reserved slots.Reservation) (*lease.Lease, error) {
			<-r.sandboxes
			if route.ID == "broken" {
				return nil, io.ErrUnexpectedEOF
			}
			return r.host.Lease(lease.Terms{ID: route.ID, Tenant: route.Tenant, Epoch: route.Epoch, Grant: req.Grant, Slot: reserved.Slot.TaskID})
		},
	})
	return r
}

func (r *rig) take(t *testing.T, ids ...string) {
	_, err := r.Take(leasetest.Request(ids...), nil)
	require.NoError(t, err)
}

func (r *rig) await(t *testing.T, grant string) error {
	for {
		if hold, err := r.Await(t.Context(), grant); err != nil || hold.Ready {
			return err
		}
	}
}

func (r *rig) free() int { return r.slots.Status().Pools[0].Free }

func TestAHoldIsConfirmedOnceItIsReadyAndThenCannotBeDropped(t *testing.T) {
	r := newRig(t, time.Hour, nil)
	r.take(t, "a", "b")
	_, err := r.Take(leasetest.Request("a"), nil)
	require.Equal(t, api.CodeConflict, api.CodeOf(err))
	_, err = r.Confirm("a")
	require.Equal(t, api.CodeNotFound, api.CodeOf(err))
	close(r.sandboxes)
	require.NoError(t, r.await(t, "a"))
	require.Empty(t, r.leases.Live())

	var repeats sync.WaitGroup
	for range 4 {
		repeats.Go(func() {
			reply, err := r.Confirm("a")
			assert.NoError(t, err)
			assert.Len(t, reply.Leases, 2)
			assert.Len(t, r.leases.Live(), 2)
		})
	}
	repeats.Wait()
	r.Drop("a")
	require.Len(t, r.leases.Live(), 2)
	require.Zero(t, r.free())
}

func TestAHoldThatFailsKeepsNoSlotAndSaysWhy(t *testing.T) {
	r := newRig(t, time.Hour, nil)
	r.take(t, "a", "broken")
	close(r.sandboxes)
	require.ErrorIs(t, r.await(t, "a"), io.ErrUnexpectedEOF)
	require.Eventually(t, func() bool { return r.free() == 2 && len(r.leases.All()) == 0 }, time.Minute, time.Millisecond)
	_, err := r.Confirm("a")
	require.Equal(t, api.CodeNotFound, api.CodeOf(err))
}

func TestASlotThatClosesGivesUpItsHold(t *testing.T) {
	r := newRig(t, time.Hour, nil)
	r.take(t, "a", "b")
	r.slots.Close(r.slots.Running()[0], time.Hour)
	close(r.sandboxes)
	require.ErrorContains(t, r.await(t, "a"), "Nomad stopped a slot")
	r.Drop("a")
	require.Equal(t, 1, r.free())
	require.Empty(t, r.leases.All())
}

func TestConsulDecidesTheHoldsOfAnEarlierDriver(t *testing.T) {
	var calls atomic.Int32
	r := newRig(t, time.Millisecond, func(_ context.Context, grant string, _ bool) (bool, error) {
		if calls.Add(1) <= 2 {
			return false, io.EOF
		}
		return grant == "committed", nil
	})
	var leases []*lease.Lease
	for i, id := range []string{"committed", "abandoned"} {
		l, err := r.host.Lease(lease.Terms{ID: id, Epoch: 1, Grant: id, Slot: strconv.Itoa(i)})
		require.NoError(t, err)
		leases = append(leases, l)
	}
	r.Restore(leases)
	require.Eventually(t, func() bool { return len(r.leases.OfGrant("committed")) == 1 && r.free() == 1 }, time.Minute, time.Millisecond)
}
