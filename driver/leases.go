package driver

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// tenancy is the node's entry for a lease, from when its sandbox is up until Consul has its end.
// Its fields are guarded by the node's mutex.
type tenancy struct {
	lease     *lease.Lease
	confirmed bool
	ended     bool
	// resetAt is when the lease last got a sandbox. Spares go to the leases that got one most recently.
	resetAt time.Time
	resets  bool // it has been reset, and so is likely to be again
}

func routeOf(l *lease.Lease) nodeapi.Route {
	return nodeapi.Route{ID: l.ID, Tenant: l.Tenant, Epoch: l.Epoch}
}

// supersededLocked says whether the node has this stay of a lease already, or a later one.
func (n *Node) supersededLocked(route nodeapi.Route) bool {
	t := n.leases[route.ID]
	return t != nil && t.lease.Epoch >= route.Epoch
}

// admitLocked enters a lease, and gives it its slot unless it has ended.
func (n *Node) admitLocked(l *lease.Lease) {
	t := &tenancy{lease: l, ended: l.Over(), resetAt: time.Now()}
	n.leases[l.ID] = t
	if s := n.slots[l.Slot]; s != nil && !t.ended {
		s.letLocked(l)
	}
}

// readmitLocked enters a lease of an earlier driver. One that was not confirmed gets its hold back.
func (n *Node) readmitLocked(l *lease.Lease) {
	n.admitLocked(l)
	if l.Confirmed() { // nothing else has the lease yet, so this cannot wait
		n.confirmLocked(l)
		return
	}
	h := n.holds[l.Grant]
	if h == nil {
		h = n.addHoldLocked(l.Grant, l.Group)
		close(h.prepared)
	}
	h.leases = append(h.leases, l)
}

// confirmLocked lets calls reach a lease whose Confirm has returned.
func (n *Node) confirmLocked(l *lease.Lease) {
	t := n.leases[l.ID]
	if t == nil || t.lease != l { // a later stay has taken its place
		n.spawnLocked(func() { n.dismiss([]*lease.Lease{l}) })
		return
	}
	if l.Epoch > 1 && !l.Checkpoint {
		n.spawnLocked(func() {
			n.persist(func(ctx context.Context) error {
				if err := n.ledger.Leases.Arrived(ctx, l.ID, l.Epoch); !errors.Is(err, ledger.ErrMoved) {
					return err
				}
				return nil
			})
		})
	}
	t.confirmed = true
	for w := range n.watchers {
		w.granted = append(w.granted, routeOf(l))
		w.gone = slices.DeleteFunc(w.gone, func(id string) bool { return id == l.ID }) // of an earlier stay
	}
	if t.ended {
		n.spawnLocked(func() { n.report(l) })
	}
}

// find returns the confirmed lease that route names, or nil. For one that was paused, Consul speaks.
func (n *Node) find(route nodeapi.Route) *lease.Lease {
	n.mu.Lock()
	t := n.leases[route.ID]
	found := t != nil && t.confirmed && routeOf(t.lease) == route
	n.mu.Unlock()
	if !found || t.lease.Over() && t.lease.View().State == api.StatePaused {
		return nil
	}
	return t.lease
}

func (n *Node) liveLeases() (live []*lease.Lease) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, t := range n.leases {
		if t.confirmed && !t.ended {
			live = append(live, t.lease)
		}
	}
	return live
}

// leaseChanged follows a lease's transitions. The slot of one that has ended is free on return.
func (n *Node) leaseChanged(l *lease.Lease) {
	view := l.View() // if it is out of date by the time that it is used, another call follows
	n.mu.Lock()
	defer n.mu.Unlock()
	t, s := n.leases[l.ID], n.slots[l.Slot]
	if s != nil && s.lease == l && view.State != api.StateRunning && view.State != api.StateFailed {
		s.vacateLocked()
	}
	defer n.changedLocked()
	if t == nil || t.lease != l || t.ended {
		return
	}
	switch view.State {
	case api.StateRunning:
		t.resetAt, t.resets = time.Now(), true
	case api.StateFailed:
		if s != nil {
			s.announce("The sandbox of lease %s failed: %s %q", l.ID, view.Reason, view.Detail)
		}
	default:
		t.ended = true
		if s != nil && t.confirmed {
			s.note("Lease %s left: %s", l.ID, howItLeft(view))
		}
		if t.confirmed {
			n.spawnLocked(func() { n.report(l) })
		}
	}
}

func howItLeft(view api.Lease) string {
	if view.Moving() {
		return "moved"
	}
	return cmp.Or(string(view.Reason), string(view.State))
}

// report tells Consul how a lease ended. Until that succeeds, the node answers for the lease.
func (n *Node) report(l *lease.Lease) {
	if n.persist(func(ctx context.Context) error { return n.ledger.Leases.End(ctx, l.Epoch, l.View()) }) {
		n.forget(l)
	}
}

// dismiss ends and forgets leases that were never granted.
func (n *Node) dismiss(leases []*lease.Lease) {
	for _, l := range leases {
		l.End(api.ReasonReleased, "")
		n.forget(l)
	}
}

func (n *Node) forget(l *lease.Lease) {
	n.mu.Lock()
	if t := n.leases[l.ID]; t != nil && t.lease == l {
		delete(n.leases, l.ID)
		for w := range n.watchers {
			w.gone = append(w.gone, l.ID)
			w.wake()
		}
	}
	n.mu.Unlock()
	if err := l.Remove(); err != nil {
		n.log.Error("a lease's files could not be removed", "lease", l.ID, "error", err)
	}
}
