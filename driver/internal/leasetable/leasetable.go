// Package leasetable lists the leases that a node answers for. A lease is listed from when its sandbox is up
// until Consul has recorded its end, and calls reach it once it is confirmed.
package leasetable

import (
	"context"
	"sync"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/offers"
	"github.com/paddock-rl/paddock/driver/internal/workers"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Recorder writes to Consul what becomes of leases. Its methods keep trying, and fail only when ctx is done.
type Recorder interface {
	RecordArrival(ctx context.Context, l *lease.Lease) error
	RecordEnd(ctx context.Context, l *lease.Lease) error
}

// Table is safe for concurrent use.
type Table struct {
	recorder Recorder
	feed     *offers.Feed
	workers  *workers.Group
	log      hclog.Logger

	mu sync.Mutex
	// entries has the latest placement of each lease, by the lease's id.
	entries map[string]*entry
}

type entry struct {
	lease            *lease.Lease
	confirmed, ended bool
}

// New returns an empty table, which announces its leases on feed.
func New(recorder Recorder, feed *offers.Feed, group *workers.Group, logger hclog.Logger) *Table {
	return &Table{recorder: recorder, feed: feed, workers: group, log: logger, entries: map[string]*entry{}}
}

func routeOf(l *lease.Lease) nodeapi.Route {
	return nodeapi.Route{ID: l.ID, Tenant: l.Tenant, Epoch: l.Epoch}
}

// Superseded reports whether the table already has this placement of a lease, or a later one.
func (t *Table) Superseded(route nodeapi.Route) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.supersededLocked(route)
}

func (t *Table) supersededLocked(route nodeapi.Route) bool {
	e := t.entries[route.ID]
	return e != nil && e.lease.Epoch >= route.Epoch
}

// Add lists l in place of any earlier placement of the same lease. It returns false if l is superseded.
func (t *Table) Add(l *lease.Lease) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.supersededLocked(routeOf(l)) {
		return false
	}
	t.entries[l.ID] = &entry{lease: l, ended: l.Over()}
	return true
}

// Has reports whether l is listed, which it is not once a later placement has replaced it.
func (t *Table) Has(l *lease.Lease) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.entryLocked(l) != nil
}

func (t *Table) entryLocked(l *lease.Lease) *entry {
	if e := t.entries[l.ID]; e != nil && e.lease == l {
		return e
	}
	return nil
}

// Confirm lets calls reach leases whose own Confirm has returned. It dismisses those that are no longer listed.
func (t *Table) Confirm(leases ...*lease.Lease) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, l := range leases {
		e := t.entryLocked(l)
		if e == nil {
			t.workers.Go(func() { t.Dismiss(l) })
			continue
		}
		if l.Epoch > 1 && !l.Checkpoint {
			t.workers.Go(func() { _ = t.recorder.RecordArrival(t.workers.Ctx, l) }) // the next driver tries again
		}
		e.confirmed = true
		t.feed.Granted(routeOf(l))
		t.reportLocked(e)
	}
}

// Ended notes that l has ended or has left the node. It is safe to repeat.
func (t *Table) Ended(l *lease.Lease) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.entryLocked(l); e != nil && !e.ended {
		e.ended = true
		t.reportLocked(e)
	}
}

// reportLocked tells Consul how a confirmed lease ended, and then forgets it. Until then the node answers for it.
func (t *Table) reportLocked(e *entry) {
	if !e.confirmed || !e.ended {
		return
	}
	t.workers.Go(func() {
		if t.recorder.RecordEnd(t.workers.Ctx, e.lease) == nil {
			t.forget(e.lease)
		}
	})
}

// Dismiss ends and forgets leases that were never granted.
func (t *Table) Dismiss(leases ...*lease.Lease) {
	for _, l := range leases {
		l.End(api.ReasonReleased, "")
		t.forget(l)
	}
}

func (t *Table) forget(l *lease.Lease) {
	t.mu.Lock()
	if t.entryLocked(l) != nil {
		delete(t.entries, l.ID)
		t.feed.Gone(l.ID)
	}
	t.mu.Unlock()
	if err := l.Remove(); err != nil {
		t.log.Error("a lease's files could not be removed", "lease", l.ID, "error", err)
	}
}

// Find returns the confirmed lease that route names, or nil. It returns nil for a paused lease, whose state is in Consul.
func (t *Table) Find(route nodeapi.Route) *lease.Lease {
	t.mu.Lock()
	e := t.entries[route.ID]
	found := e != nil && e.confirmed && routeOf(e.lease) == route
	t.mu.Unlock()
	if !found || e.lease.Over() && e.lease.View().State == api.StatePaused {
		return nil
	}
	return e.lease
}

// All returns every lease.
func (t *Table) All() []*lease.Lease { return t.filter(func(*entry) bool { return true }) }

// Live returns the confirmed leases that have not ended.
func (t *Table) Live() []*lease.Lease {
	return t.filter(func(e *entry) bool { return e.confirmed && !e.ended })
}

// OfGrant returns the confirmed leases of one grant.
func (t *Table) OfGrant(grant string) []*lease.Lease {
	return t.filter(func(e *entry) bool { return e.confirmed && e.lease.Grant == grant })
}

func (t *Table) filter(keep func(*entry) bool) (leases []*lease.Lease) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.entries {
		if keep(e) {
			leases = append(leases, e.lease)
		}
	}
	return leases
}

// Watch returns a watcher that is told of the confirmed leases, and then of every change to them.
func (t *Table) Watch() *offers.Watcher {
	t.mu.Lock()
	defer t.mu.Unlock()
	var granted []nodeapi.Route
	for _, e := range t.entries {
		if e.confirmed {
			granted = append(granted, routeOf(e.lease))
		}
	}
	return t.feed.Subscribe(granted)
}
