// Package holds is the node's side of a grant. A hold reserves slots for a grant that Consul may or may not come
// to record. Its leases exist from when their sandboxes are up, but no call reaches them until the hold is confirmed.
package holds

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/leasetable"
	"github.com/paddock-rl/paddock/driver/internal/slots"
	"github.com/paddock-rl/paddock/driver/internal/workers"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// settleRetry is the pause between attempts to settle a hold while Consul is down.
const settleRetry = time.Second

var (
	errUnknown    = api.Errorf(api.CodeNotFound, "this node has no such hold")
	errSuperseded = api.Errorf(api.CodeNoCapacity, "another call has placed the lease on this node")
	errConfirmed  = errors.New("the hold was confirmed")
)

// Config connects a Table to the rest of the node.
type Config struct {
	Slots   *slots.Table
	Leases  *leasetable.Table
	Workers *workers.Group
	// NewLease makes the lease of req that route names. It takes over the reservation's claim, even when it fails.
	NewLease func(ctx context.Context, req nodeapi.HoldRequest, route nodeapi.Route, r slots.Reservation) (*lease.Lease, error)
	// Settle reports whether Consul has a grant. If it does not, it never will.
	Settle func(ctx context.Context, grant string, group bool) (committed bool, err error)
	// TTL is how long an allocator may be silent before its hold is settled.
	TTL time.Duration
}

// Table has the holds that are neither confirmed nor dropped. It is safe for concurrent use.
type Table struct {
	cfg Config

	mu    sync.Mutex
	holds map[string]*hold // by grant
}

type hold struct {
	grant string
	group bool
	// life is cancelled when the hold is confirmed or given up. Its first cause decides which.
	life   context.Context
	finish context.CancelCauseFunc
	// prepared is closed once the hold has all its leases, or has been given up.
	prepared   chan struct{}
	confirming sync.Once

	// Guarded by the table's mutex. leases does not change once it is set.
	leases  []*lease.Lease
	heardAt time.Time
}

func (h *hold) confirmed() bool { return errors.Is(context.Cause(h.life), errConfirmed) }

// New returns an empty table.
func New(cfg Config) *Table { return &Table{cfg: cfg, holds: map[string]*hold{}} }

func (t *Table) newHold(grant string, group bool) *hold {
	h := &hold{grant: grant, group: group, prepared: make(chan struct{}), heardAt: time.Now()}
	h.life, h.finish = context.WithCancelCause(t.cfg.Workers.Ctx)
	return h
}

func (t *Table) addLocked(h *hold) {
	t.holds[h.grant] = h
	t.cfg.Workers.Go(func() { t.settle(h) })
}

// Take reserves a slot for each lease of req, and starts to make the leases.
func (t *Table) Take(req nodeapi.HoldRequest, mounts []sandbox.Mount) (nodeapi.Hold, error) {
	h := t.newHold(req.Grant, req.Group)
	reserved, err := t.reserve(h, req, mounts)
	if err != nil {
		h.finish(err)
		return nodeapi.Hold{}, err
	}
	prepare := func() { t.prepare(h, req, reserved) }
	if !t.cfg.Workers.Go(prepare) {
		prepare() // the node is closing, so this only gives the reservations back
	}
	if !slices.ContainsFunc(reserved, func(r slots.Reservation) bool { return !r.Warm }) {
		<-h.prepared // this takes only a moment, and saves the allocator a call
	}
	return t.state(h)
}

func (t *Table) reserve(h *hold, req nodeapi.HoldRequest, mounts []sandbox.Mount) ([]slots.Reservation, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.holds[req.Grant] != nil {
		return nil, api.Errorf(api.CodeConflict, "grant %s already has a hold on this node", req.Grant)
	}
	if t.cfg.Leases.Superseded(req.Leases[0]) {
		return nil, errSuperseded
	}
	reserved, err := t.cfg.Slots.Reserve(req, mounts, h.finish)
	if err == nil {
		t.addLocked(h)
	}
	return reserved, err
}

// prepare makes the hold's leases as their sandboxes come up. If one cannot be made, all are dismissed.
func (t *Table) prepare(h *hold, req nodeapi.HoldRequest, reserved []slots.Reservation) {
	defer close(h.prepared)
	var leases, listed []*lease.Lease
	for i, r := range reserved {
		if l, err := t.cfg.NewLease(h.life, req, req.Leases[i], r); err != nil {
			h.finish(err)
		} else {
			leases = append(leases, l)
		}
	}

	t.mu.Lock()
	h.leases = leases
	for _, l := range leases {
		if t.cfg.Leases.Add(l) {
			listed = append(listed, l)
		} else {
			h.finish(errSuperseded)
		}
	}
	t.cfg.Slots.Assign(reserved, listed)
	// This must follow Assign: a slot that closes before it gives up the hold, and one that closes later moves its lease.
	failed := h.life.Err() != nil
	t.mu.Unlock()
	if failed {
		t.cfg.Leases.Dismiss(leases...)
	}
}

// Restore enters the leases of an earlier driver. Those that were not confirmed get their holds back.
func (t *Table) Restore(leases []*lease.Lease) {
	// Of two placements of one lease, the later must be entered last.
	slices.SortFunc(leases, func(a, b *lease.Lease) int { return cmp.Compare(a.Epoch, b.Epoch) })
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, l := range leases {
		confirmed := l.Confirmed() // it takes the lease's lock, which is safe here because the node serves nobody yet
		t.cfg.Leases.Add(l)
		t.cfg.Slots.Restore(l, confirmed)
		if confirmed {
			t.cfg.Leases.Confirm(l)
			continue
		}
		h := t.holds[l.Grant]
		if h == nil {
			h = t.newHold(l.Grant, l.Group)
			close(h.prepared)
			t.addLocked(h)
		}
		h.leases = append(h.leases, l)
	}
}

// state also starts the hold's TTL again.
func (t *Table) state(h *hold) (nodeapi.Hold, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	h.heardAt = time.Now()
	if err := context.Cause(h.life); err != nil && !h.confirmed() {
		return nodeapi.Hold{}, err
	}
	return nodeapi.Hold{Ready: h.leases != nil, Status: t.cfg.Slots.Status()}, nil
}

// Await waits up to nodeapi.ReadyPoll for a hold's leases, and keeps the hold alive.
func (t *Table) Await(ctx context.Context, grant string) (nodeapi.Hold, error) {
	t.mu.Lock()
	h := t.holds[grant]
	if h == nil {
		t.mu.Unlock()
		return nodeapi.Hold{}, errUnknown
	}
	h.heardAt = time.Now()
	t.mu.Unlock()
	select {
	case <-h.prepared:
	case <-time.After(nodeapi.ReadyPoll):
	case <-ctx.Done():
	}
	return t.state(h)
}

// Confirm opens the leases of a committed grant to calls. It is safe to repeat.
func (t *Table) Confirm(grant string) (reply nodeapi.Leases, err error) {
	t.mu.Lock()
	h := t.holds[grant]
	if h != nil && h.leases != nil {
		h.finish(errConfirmed)
	}
	t.mu.Unlock()

	var leases []*lease.Lease
	if h != nil && h.confirmed() {
		h.confirming.Do(func() { t.open(h) })
		leases = h.leases
	} else {
		leases = t.cfg.Leases.OfGrant(grant)
	}
	if leases == nil {
		return reply, errUnknown
	}
	for _, l := range leases {
		reply.Leases = append(reply.Leases, l.View())
	}
	return reply, nil
}

// open removes the hold last, so that a repeat of Confirm finds either the hold or its confirmed leases.
func (t *Table) open(h *hold) {
	listed := slices.DeleteFunc(slices.Clone(h.leases), func(l *lease.Lease) bool { return !t.cfg.Leases.Has(l) })
	for _, l := range listed {
		l.Confirm() // it writes files and wakes the guest
	}
	t.cfg.Slots.Confirm(listed)
	t.cfg.Leases.Confirm(h.leases...)
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.holds, h.grant)
}

// Drop gives up a hold whose grant will never be committed, and frees its slots.
func (t *Table) Drop(grant string) {
	t.mu.Lock()
	h := t.holds[grant]
	if h == nil || h.confirmed() {
		t.mu.Unlock()
		return
	}
	delete(t.holds, grant)
	h.finish(errUnknown)
	t.mu.Unlock()
	<-h.prepared
	t.cfg.Leases.Dismiss(h.leases...)
}

// settle asks Consul about a hold whose allocator has gone silent. While Consul is down the hold stays, since its
// grant may have been committed. A hold that failed is kept just as long, so that its allocator can learn why.
func (t *Table) settle(h *hold) {
	ctx := t.cfg.Workers.Ctx
	timer := time.NewTimer(t.cfg.TTL)
	defer timer.Stop()
	for finished := h.life.Done(); ; {
		select {
		case <-ctx.Done():
			return
		case <-finished:
			finished = nil
		case <-timer.C:
		}
		t.mu.Lock()
		listed, left := t.holds[h.grant] == h, t.cfg.TTL-time.Since(h.heardAt)
		t.mu.Unlock()
		if !listed {
			return
		}
		if left > 0 {
			timer.Reset(left)
			continue
		}
		committed, err := t.cfg.Settle(ctx, h.grant, h.group)
		if err != nil {
			timer.Reset(settleRetry)
			continue
		}
		if committed {
			_, err = t.Confirm(h.grant)
		}
		if !committed || err != nil {
			t.Drop(h.grant)
		}
		return
	}
}
