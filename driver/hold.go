package driver

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/metrics"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// settleRetry is the pause between attempts to settle a hold while Consul is down.
const settleRetry = time.Second

// hold is a set of slots kept for a grant that Consul may or may not come to record. Its leases
// exist from when their sandboxes are up, but no call reaches them until the hold is confirmed.
type hold struct {
	grant string
	group bool
	// life is cancelled, with the reason, when the hold is confirmed or given up.
	life    context.Context
	abandon context.CancelCauseFunc
	// prepared is closed once the hold has all its leases, or has been given up.
	prepared chan struct{}

	// Guarded by the node's mutex.
	leases  []*lease.Lease
	heardAt time.Time
}

var (
	errUnknownHold = api.Errorf(api.CodeNotFound, "this node has no such hold")
	errSuperseded  = api.Errorf(api.CodeNoCapacity, "another call has placed the lease on this node")
)

// takeHold holds a slot for each lease of req, and starts on their sandboxes.
func (n *Node) takeHold(req nodeapi.HoldRequest) (nodeapi.Hold, error) {
	mounts, err := n.mountsOf(req.Volumes)
	if err != nil {
		return nodeapi.Hold{}, err
	}
	if n.diskLow() { // else its free slots would draw every retry of the episodes that it spoils
		return nodeapi.Hold{}, api.Errorf(api.CodeUnavailable, "the node has under %d MiB of disk left", lowDiskBytes>>20)
	}
	n.mu.Lock()
	slots, err := n.slotsForLocked(req)
	if err != nil {
		n.mu.Unlock()
		return nodeapi.Hold{}, err
	}
	h := n.addHoldLocked(req.Grant, req.Group)
	orders, warm := make([]*spares.Claim, len(slots)), true
	for i, s := range slots {
		s.takeLocked(h)
		origin := startOf(req, s, mounts)
		if req.Resume != nil {
			origin = origin.From(*req.Resume)
		}
		orders[i] = n.stock.Claim(origin)
		n.host.Metrics.Took(metrics.ForLease, orders[i].Ready())
		warm = warm && orders[i].Ready()
	}
	n.workers.Go(func() { n.prepare(h, req, mounts, slots, orders) })
	n.changedLocked()
	n.mu.Unlock()

	if warm { // worth the wait of a moment, to save the allocator a call
		<-h.prepared
	}
	return n.holdState(h)
}

// slotsForLocked chooses a free slot for each lease of req, or says why the node refuses it.
func (n *Node) slotsForLocked(req nodeapi.HoldRequest) ([]*slot, error) {
	switch {
	case !n.open:
		return nil, errStopping
	case n.store.foreign != nil:
		return nil, api.Errorf(api.CodeUnavailable, "the node's store: %v", n.store.foreign)
	case n.holds[req.Grant] != nil:
		return nil, api.Errorf(api.CodeConflict, "grant %s already has a hold on this node", req.Grant)
	case n.supersededLocked(req.Leases[0]):
		return nil, errSuperseded
	}
	// While a job is updated, its slots can differ in shape.
	slots := slices.DeleteFunc(n.freeSlotsLocked(req.Request.Pool), func(s *slot) bool {
		from := cmp.Or(req.Resume, req.Start)
		return from != nil && from.Needs.Shape != s.base.PublicShape()
	})
	if len(slots) < len(req.Leases) {
		return nil, api.Errorf(api.CodeNoCapacity, "this node has %d free slots of pool %s", len(slots), req.Request.Pool)
	}
	slots = slots[:len(req.Leases)]
	if !req.Build && slices.ContainsFunc(slots, func(s *slot) bool { return s.spec.tenant() != req.Leases[0].Tenant }) {
		return nil, api.Errorf(api.CodeForbidden, "the name of pool %q has gone to another tenant", req.Request.Pool)
	}
	if _, err := allowed(req, slots[0]); err != nil {
		return nil, err
	}
	return slots, nil
}

// freeSlotsLocked puts the lowest indexes first, since a pool shrinks from the highest.
func (n *Node) freeSlotsLocked(pool string) (free []*slot) {
	for _, s := range n.slots {
		if s.spec.Config.Pool == pool && s.freeLocked() && !s.withheldLocked() {
			free = append(free, s)
		}
	}
	slices.SortFunc(free, func(a, b *slot) int { return cmp.Compare(a.index, b.index) })
	return free
}

func (n *Node) addHoldLocked(grant string, group bool) *hold {
	h := &hold{grant: grant, group: group, prepared: make(chan struct{}), heardAt: time.Now()}
	h.life, h.abandon = context.WithCancelCause(n.ctx)
	n.holds[grant] = h
	n.spawnLocked(func() { n.settle(h) })
	return h
}

// prepare makes the hold's leases as their sandboxes come up. If one cannot be made, none stays.
func (n *Node) prepare(h *hold, req nodeapi.HoldRequest, mounts []sandbox.Mount, slots []*slot, orders []*spares.Claim) {
	defer close(h.prepared)
	var leases []*lease.Lease
	for i, s := range slots {
		if h.life.Err() != nil {
			orders[i].Cancel()
		} else if l, err := n.newLease(h.life, req, req.Leases[i], s, startOf(req, s, mounts), orders[i]); err != nil {
			h.abandon(err)
		} else {
			leases = append(leases, l)
		}
	}

	n.mu.Lock()
	h.leases = leases
	for _, s := range slots {
		s.vacateLocked()
	}
	for _, l := range leases {
		if n.supersededLocked(routeOf(l)) {
			h.abandon(errSuperseded)
		} else {
			n.admitLocked(l)
		}
	}
	n.changedLocked()
	failed := h.life.Err() != nil
	n.mu.Unlock()
	if failed {
		n.dismiss(leases)
	}
}

func (n *Node) holdState(h *hold) (nodeapi.Hold, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	h.heardAt = time.Now()
	if err := context.Cause(h.life); err != nil && !errors.Is(err, errConfirmed) {
		return nodeapi.Hold{}, err
	}
	return nodeapi.Hold{Ready: h.leases != nil, Status: n.statusLocked()}, nil
}

func (n *Node) findHold(grant string) *hold {
	n.mu.Lock()
	defer n.mu.Unlock()
	h := n.holds[grant]
	if h != nil {
		h.heardAt = time.Now()
	}
	return h
}

// awaitHold waits a while for the hold's sandboxes.
func (n *Node) awaitHold(ctx context.Context, grant string) (nodeapi.Hold, error) {
	h := n.findHold(grant)
	if h == nil {
		return nodeapi.Hold{}, errUnknownHold
	}
	select {
	case <-h.prepared:
	case <-time.After(nodeapi.ReadyPoll):
	case <-ctx.Done():
	}
	return n.holdState(h)
}

var errConfirmed = errors.New("the hold was confirmed")

// confirm opens a committed grant's leases to calls. It is safe to repeat.
func (n *Node) confirm(grant string) (nodeapi.Leases, error) {
	if h, leases := n.beginConfirm(grant); h != nil {
		for _, l := range leases {
			l.Confirm() // it writes files and wakes the guest
		}
		n.endConfirm(h)
		return viewsOf(h.leases), nil
	}
	var leases []*lease.Lease
	n.mu.Lock()
	for _, t := range n.leases {
		if t.lease.Grant == grant && t.confirmed {
			leases = append(leases, t.lease)
		}
	}
	n.mu.Unlock()
	if leases == nil {
		return nodeapi.Leases{}, errUnknownHold
	}
	return viewsOf(leases), nil
}

// beginConfirm keeps a hold from being given up, and returns those of its leases that no later placement has replaced.
// It returns no hold if there is none to confirm.
func (n *Node) beginConfirm(grant string) (*hold, []*lease.Lease) {
	n.mu.Lock()
	defer n.mu.Unlock()
	h := n.holds[grant]
	if h == nil || h.leases == nil {
		return nil, nil
	}
	h.abandon(errConfirmed)
	if !h.confirmed() {
		return nil, nil
	}
	return h, slices.DeleteFunc(slices.Clone(h.leases), func(l *lease.Lease) bool {
		t := n.leases[l.ID]
		return t == nil || t.lease != l
	})
}

func (n *Node) endConfirm(h *hold) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.holds[h.grant] != h { // a repeat got here first
		return
	}
	delete(n.holds, h.grant)
	for _, l := range h.leases {
		if s := n.slots[l.Slot]; s != nil {
			s.note("Lease %s began", l.ID)
		}
		n.confirmLocked(l)
	}
	n.changedLocked()
}

func (h *hold) confirmed() bool { return errors.Is(context.Cause(h.life), errConfirmed) }

func viewsOf(leases []*lease.Lease) (reply nodeapi.Leases) {
	for _, l := range leases {
		reply.Leases = append(reply.Leases, l.View())
	}
	return reply
}

// dropHold gives up a hold whose grant will never be committed, and frees its slots.
func (n *Node) dropHold(grant string) {
	n.mu.Lock()
	h := n.holds[grant]
	if h == nil || h.confirmed() {
		n.mu.Unlock()
		return
	}
	delete(n.holds, grant)
	h.abandon(errUnknownHold)
	n.mu.Unlock()
	<-h.prepared
	n.dismiss(h.leases)
}

// settle asks Consul about a hold whose allocator has gone quiet. While Consul is down the hold
// stays, since its grant may have been committed. A hold that failed is kept as long, to say why.
func (n *Node) settle(h *hold) {
	timer := time.NewTimer(nodeapi.HoldTTL)
	defer timer.Stop()
	for over := h.life.Done(); ; {
		select {
		case <-n.ctx.Done():
			return
		case <-over:
			over = nil
		case <-timer.C:
		}
		n.mu.Lock()
		standing, left := n.holds[h.grant] == h, nodeapi.HoldTTL-time.Since(h.heardAt)
		n.mu.Unlock()
		if !standing {
			return
		}
		if left > 0 {
			timer.Reset(left)
			continue
		}
		ctx, cancel := context.WithTimeout(n.ctx, consulTimeout)
		committed, err := n.ledger.Grants.Settle(ctx, h.grant, h.group)
		cancel()
		if err != nil {
			timer.Reset(settleRetry)
			continue
		}
		if committed {
			_, err = n.confirm(h.grant)
		}
		if !committed || err != nil {
			n.dropHold(h.grant)
		}
		return
	}
}
