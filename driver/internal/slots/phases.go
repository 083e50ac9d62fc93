package slots

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// This file has every change of a slot's phase. A slot has two, which change independently: its occupancy, which
// follows its lease, and its service, which follows its Nomad task.
//
//	free ── Reserve ──► held ── Assign ──► assigned ── Confirm ──► leased
//	held ── Assign, with no lease for it ──► free
//	assigned, leased ── Follow, once the lease has left ──► free
//
//	open ── Close ──► closing ── Stop, once its lease has moved or ended ──► stopped
//
// Only an open slot can be reserved.
type (
	occupancy int
	service   int
)

const (
	free     occupancy = iota
	held               // a hold is waiting for the slot's sandbox
	assigned           // the slot has a lease whose grant is not yet confirmed
	leased
)

const (
	open service = iota
	closing
	stopped
)

// phases is the part of a Slot that the table's mutex guards.
type phases struct {
	occupancy occupancy
	service   service
	// abandon gives up the hold of a slot that is held.
	abandon func(error)
	// lease is set while the slot is assigned or leased.
	lease *lease.Lease
	// sandboxAt is when the lease last got a sandbox, and wasReset says that it has had more than one.
	sandboxAt time.Time
	wasReset  bool
}

func (p *phases) available() bool { return p.occupancy == free && p.service == open }

func (p *phases) occupy(next occupancy, l *lease.Lease) {
	*p = phases{occupancy: next, service: p.service, lease: l, sandboxAt: time.Now()}
}

// Reservation is a held slot, with the sandbox that its lease will get.
type Reservation struct {
	Slot *Slot
	// Start is what the lease resets to.
	Start instance.Origin
	// Claim is the sandbox. The holder of the reservation must wait for it or cancel it.
	Claim *spares.Claim
	// Warm says that the sandbox was ready when the slot was reserved.
	Warm bool
}

// Reserve holds a free slot for each lease of req, or says why it cannot. The caller must pass the reservations to
// Assign. If a slot is closed before then, abandon is called with the table's mutex held.
func (t *Table) Reserve(req nodeapi.HoldRequest, mounts []sandbox.Mount, abandon func(error)) ([]Reservation, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	chosen, err := t.chooseLocked(req)
	if err != nil {
		return nil, err
	}
	reserved := make([]Reservation, len(chosen))
	for i, s := range chosen {
		s.occupy(held, nil)
		s.abandon = abandon
		start := s.origin(req.TemplateDigest).With(mounts)
		if req.Start != nil {
			start = start.From(*req.Start)
		}
		first := start
		if req.Resume != nil {
			first = start.From(*req.Resume)
		}
		// The spare must be claimed before the demand falls, or the pool could drop it as unwanted.
		claim := t.cfg.Spares.Claim(first)
		reserved[i] = Reservation{Slot: s, Start: start, Claim: claim, Warm: claim.Ready()}
	}
	t.changedLocked()
	return reserved, nil
}

func (t *Table) chooseLocked(req nodeapi.HoldRequest) ([]*Slot, error) {
	var fit []*Slot
	snapshot := cmp.Or(req.Resume, req.Start)
	for _, s := range t.slots {
		// While a job is updated, its slots can differ in shape.
		if s.Pool.Name == req.Request.Pool && t.offeredLocked(s) && (snapshot == nil || snapshot.Needs.Shape == s.Pool.Shape) {
			fit = append(fit, s)
		}
	}
	if len(fit) < len(req.Leases) {
		return nil, api.Errorf(api.CodeNoCapacity, "this node has %d free slots of pool %s", len(fit), req.Request.Pool)
	}
	// The lowest indexes go first, since a pool shrinks from the highest.
	slices.SortFunc(fit, func(a, b *Slot) int { return cmp.Compare(a.Index, b.Index) })
	fit = fit[:len(req.Leases)]
	if !req.Build && slices.ContainsFunc(fit, func(s *Slot) bool { return s.Pool.Tenant != req.Leases[0].Tenant }) {
		return nil, api.Errorf(api.CodeForbidden, "the name of pool %q has gone to another tenant", req.Request.Pool)
	}
	_, err := fit[0].Allow(req)
	return fit, err
}

// Assign ends reservations. Each slot goes to its lease among leases, and is free again if it has none.
func (t *Table) Assign(reserved []Reservation, leases []*lease.Lease) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, r := range reserved {
		r.Slot.occupy(free, nil)
	}
	for _, l := range leases {
		t.placeLocked(l, assigned)
	}
	t.changedLocked()
}

// Restore gives a lease of an earlier driver its slot back. It must be called before SetActive.
func (t *Table) Restore(l *lease.Lease, confirmed bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if confirmed {
		t.placeLocked(l, leased)
	} else {
		t.placeLocked(l, assigned)
	}
}

// placeLocked skips a lease that is over, because Follow may have been called for it already.
func (t *Table) placeLocked(l *lease.Lease, next occupancy) {
	if s := t.slots[l.Slot]; s != nil && !l.Over() {
		s.occupy(next, l)
	}
}

// Confirm notes that the grant of assigned leases has been confirmed.
func (t *Table) Confirm(leases []*lease.Lease) {
	for _, l := range leases {
		if s := t.get(l.Slot); s != nil {
			s.Log.Note("Lease %s began", l.ID)
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, l := range leases {
		if s := t.slots[l.Slot]; s != nil && s.lease == l {
			s.occupancy = leased
		}
	}
	t.changedLocked()
}

// Follow notes that l was reset, has failed or has left, as view shows. The slot of one that has left is free on return.
func (t *Table) Follow(l *lease.Lease, view api.Lease) {
	t.mu.Lock()
	s := t.slots[l.Slot]
	if s == nil || s.lease != l {
		t.mu.Unlock()
		return
	}
	confirmed := s.occupancy == leased
	if view.State == api.StateRunning {
		s.sandboxAt, s.wasReset = time.Now(), true
	} else if view.State != api.StateFailed {
		s.occupy(free, nil)
	}
	t.changedLocked()
	t.mu.Unlock()

	switch {
	case view.State == api.StateFailed:
		s.Log.Announce("The sandbox of lease %s failed: %s %q", l.ID, view.Reason, view.Detail)
	case view.State == api.StateRunning || !confirmed:
	case view.Moving():
		s.Log.Note("Lease %s left: moved", l.ID)
	default:
		s.Log.Note("Lease %s left: %s", l.ID, cmp.Or(string(view.Reason), string(view.State)))
	}
}

// Close takes a slot off offer, and gives its lease grace to move. A repeat changes nothing, unless it has no grace.
func (t *Table) Close(s *Slot, grace time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if grace <= 0 {
		s.hurry()
	}
	if s.service != open {
		return
	}
	s.service = closing
	if s.occupancy == held {
		s.abandon(api.Errorf(api.CodeNoCapacity, "Nomad stopped a slot of pool %s", s.Pool.Name))
	}
	s.closed <- grace
	t.changedLocked()
}

// Closed delivers the grace of the first Close, once. Its receiver must call Stop when the slot's lease has left.
func (s *Slot) Closed() <-chan time.Duration { return s.closed }

// Hurried is done once the slot can wait for its lease no longer.
func (s *Slot) Hurried() context.Context { return s.hurried }

// Stop notes that the slot's task has ended.
func (t *Table) Stop(s *Slot) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.service = stopped
	t.changedLocked()
}
