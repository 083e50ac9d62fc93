package allocator_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// move does to a lease what a node does when Nomad stops its slot. With MoveFailed, its sandbox has died before.
func (n *simNode) move(id string, event lifecycle.Event) {
	var lease simLease
	n.change(func() {
		lease = *n.leases[id]
		delete(n.leases, id)
		n.slots--
	})
	saved := nodeapi.Saved{TTL: time.Hour, Left: time.Hour}
	if event == lifecycle.MoveFailed {
		lease.Lease, _ = lifecycle.Apply(lease.Lease, lifecycle.Fail, api.ReasonNodeLost, "a test")
		saved.Failed = &nodeapi.Failure{Reason: lease.Reason}
	} else {
		snapshot := nodeapi.Snapshot{Snapshot: api.Snapshot{ID: api.NewID(), TemplateDigest: baseDigest}, Hidden: true}
		snapshot.Needs.Build, saved.Snapshot = simBuild, snapshot.ID
		require.NoError(n.t, n.ledger.Snapshots.Add(n.t.Context(), lease.route.Tenant, snapshot, 0))
	}
	view, err := lifecycle.Apply(lease.Lease, event, "", "a test")
	require.NoError(n.t, err)
	require.NoError(n.t, n.ledger.Leases.Pause(n.t.Context(), lease.route.Epoch, view, saved))
}

// A machine is often shut down as soon as it is drained, long before it is declared lost.
func TestALeaseThatHasLeftNeedsNothingOfItsNode(t *testing.T) {
	c := newCluster(t)
	n := c.addNode("n1", 2)
	a := c.addAllocator(allocator.Config{LostAfter: time.Hour})
	ended, moved := a.lease(``).ID, a.lease(``).ID
	n.end(ended, api.ReasonDrained)
	n.move(moved, lifecycle.Move)
	eventually(t, func() bool { return a.pool().Leased == 0 })
	n.stop()
	eventually(t, func() bool {
		up, _ := a.Fleet.Count()
		return up == 0
	})
	require.Equal(t, api.StateEnded, a.get(ended).State)
	require.Equal(t, api.ReasonDrained, a.get(ended).Reason)
	require.Equal(t, lifecycle.Moving, lifecycle.Of(a.get(moved)))

	c.addNode("n2", 1)
	require.Equal(t, "n2", as[api.ExecResult](a.exec(moved), 200).Stdout)
	require.Equal(t, api.StateRunning, a.get(moved).State)
	require.Equal(t, "n2", a.get(moved).Node)
}

func TestALeaseInTransitNeedsASlotOnlyForItsSandbox(t *testing.T) {
	c := newCluster(t)
	n := c.addNode("n1", 3)
	a := c.addAllocator(allocator.Config{MoveWait: 10 * time.Millisecond})
	paused, released, failed := a.lease(``).ID, a.lease(``).ID, a.lease(``).ID
	n.move(paused, lifecycle.Move)
	n.move(released, lifecycle.Move)
	n.move(failed, lifecycle.MoveFailed)
	post := func(id, verb string) reply { return a.do("POST", "/v1/leases/"+id+"/"+verb, "") }

	a.exec(paused).fails(api.CodeNoCapacity, "waits for another")
	require.Equal(t, lifecycle.Moving, lifecycle.Of(as[api.Lease](post(paused, "renew"), 200)))
	for range 2 {
		require.Equal(t, lifecycle.Paused, lifecycle.Of(as[api.Lease](post(paused, "pause"), 200)))
	}
	a.release(released)
	require.Equal(t, api.ReasonReleased, a.get(released).Reason)

	c.addNode("n2", 2)
	eventually(t, func() bool { return a.pool().Slots == 2 })
	for id, phase := range map[string]lifecycle.Phase{paused: lifecycle.Paused, failed: lifecycle.MovingFailed} {
		a.exec(id).fails(api.CodeOf(a.get(id).Err()), "")
		require.Equal(t, phase, lifecycle.Of(a.get(id)))
	}
	require.Equal(t, "n2", as[api.Lease](post(paused, "resume"), 200).Node)
	as[api.Lease](post(failed, "reset"), 200)
	require.Equal(t, "n2", a.get(failed).Node)
}
