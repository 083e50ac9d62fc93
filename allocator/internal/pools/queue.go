package pools

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/allocator/internal/placement"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Request is what one grant needs of a pool.
type Request struct {
	Pool   string
	Count  int
	Digest string
	// Arrived gives the request its place in the queue, which it leaves at Deadline.
	Arrived, Deadline time.Time
	// Restore is the snapshot that the sandboxes come from, or nil for a template.
	Restore *nodeapi.Snapshot
	Volumes []api.VolumeMount
	// VolumeStore has the files of Volumes. It is empty while none of them has been written to.
	VolumeStore string
}

// constrained says whether some nodes of the pool may be of no use to the request.
func (r Request) constrained() bool { return r.Restore != nil || len(r.Volumes) > 0 }

// checkNode says why n cannot take the request, or returns nil. It needs Scheduler.mu.
func (r Request) checkNode(n *node, share nodeapi.Pool) error {
	if from := r.Restore; from != nil {
		if err := from.Fits(share.Shape, r.Volumes); err != nil {
			return err
		}
		if !slices.Contains(n.status.Builds, from.Needs.Build) {
			return api.Errorf(api.CodeUnsatisfiable,
				"no node of pool %q has build %s, which the snapshot needs: the same programs of its runtime, and the same CPU features", share.Name, from.Needs.Build)
		}
	}
	switch store := n.status.VolumeStore; {
	case len(r.Volumes) == 0:
	case store == "" && r.VolumeStore == "":
		return api.Errorf(api.CodeUnsatisfiable, "volumes: no node of pool %q has a volume_dir in its plugin's config", share.Name)
	case r.VolumeStore != "" && store != r.VolumeStore:
		return api.Errorf(api.CodeUnsatisfiable, "volumes: no node of pool %q has the volume_dir that holds them", share.Name)
	}
	return nil
}

// checkFit refuses a request for which too few of the slots that nodes have reported would do.
func (s *Scheduler) checkFit(r Request) (why error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	slots := 0
	for n, share := range s.pool(r.Pool).shares {
		if err := r.checkNode(n, share); err != nil {
			why = err
		} else {
			slots += share.Slots
		}
	}
	switch {
	case slots >= r.Count || why == nil:
		return nil
	case slots > 0:
		return api.Errorf(api.CodeUnsatisfiable, "count is %d, but only %d slots of pool %q can take these leases", r.Count, slots, r.Pool)
	}
	return why
}

// Share is one node's part in an attempt at a grant.
type Share struct {
	Node        *fleet.Node
	Count       int
	VolumeStore string
	// seq is that of the status on which the plan was made.
	seq int64
}

// Waiter is a request in a pool's queue.
type Waiter struct {
	// Turn gets the slots that are reserved for the request.
	Turn   chan []Share
	pool   *pool
	ticket placement.Ticket
	// settled is signalled when the pool's last reservation ends.
	settled chan struct{}
}

// Join puts a request in its pool's queue. The caller must call Leave.
func (s *Scheduler) Join(r Request) *Waiter {
	s.mu.Lock()
	defer s.mu.Unlock()
	w := &Waiter{
		pool: s.pool(r.Pool), ticket: placement.Ticket{Count: r.Count, Digest: r.Digest, Arrived: r.Arrived},
		Turn: make(chan []Share, 1), settled: make(chan struct{}, 1),
	}
	if r.constrained() {
		w.ticket.Fits = func(id string) bool {
			n := s.nodes[id]
			return r.checkNode(n, w.pool.shares[n]) == nil
		}
	}
	if r.Restore != nil {
		w.ticket.Prefer = r.Restore.NodeID
	}
	w.pool.waiters[&w.ticket] = w
	w.pool.queue.Join(&w.ticket)
	s.serve(w.pool)
	return w
}

// Leave ends w's wait and its reservation.
func (s *Scheduler) Leave(w *Waiter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(w.pool.waiters, &w.ticket)
	w.pool.queue.Leave(&w.ticket)
	s.unreserve(w)
}

// Requeue ends w's reservation and lets it wait again, in the place that it had.
func (s *Scheduler) Requeue(w *Waiter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unreserve(w)
}

// unreserve needs s.mu.
func (s *Scheduler) unreserve(w *Waiter) {
	w.ticket.Plan = nil
	s.serve(w.pool)
	if w.pool.queue.Reserved() == 0 {
		for _, other := range w.pool.waiters {
			loop.Signal(other.settled)
		}
	}
}

// serve hands free slots to those who wait. It needs s.mu, and runs after every change to a pool.
func (s *Scheduler) serve(p *pool) {
	if p.queue.Len() == p.queue.Reserved() {
		return
	}
	// Later arrivals yield to the oldest group that waits at another allocator.
	var oldest time.Time
	for _, turn := range s.turns {
		since, waits := turn.Since[p.name]
		if waits && time.Now().Before(turn.Until) && (oldest.IsZero() || since.Before(oldest)) {
			oldest = since
		}
	}
	offers, _ := p.offers()
	for _, ticket := range p.queue.Serve(offers, oldest) {
		shares := make([]Share, len(ticket.Plan))
		for i, part := range ticket.Plan {
			n := s.nodes[part.Node]
			shares[i] = Share{Node: n.Node, Count: part.Count, VolumeStore: n.status.VolumeStore, seq: n.status.Seq}
		}
		p.waiters[ticket].Turn <- shares
	}
}

// LastChance returns w's slots if its turn comes while others still have reservations, and else nil. A slot
// that is reserved here and already held on its node counts twice until the node has replied, which must not cause a refusal.
func (s *Scheduler) LastChance(ctx context.Context, w *Waiter) []Share {
	for limit := time.After(fleet.WatchLag); ; {
		s.mu.Lock()
		settled := w.pool.queue.Reserved() == 0
		s.mu.Unlock()
		if settled {
			return nil
		}
		select {
		case shares := <-w.Turn:
			return shares
		case <-w.settled:
		case <-limit:
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}

// Refuse returns the error for a request whose wait is over, and counts it as demand for a while.
func (s *Scheduler) Refuse(r Request) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.pool(r.Pool)
	sum := p.summary()
	if time.Since(p.refusedAt) >= refusalCounts || sum.Leased+r.Count >= p.refusedNeed {
		p.refusedAt, p.refusedNeed = time.Now(), sum.Leased+r.Count
	}
	advice := "try again, raise wait_seconds or grow the pool"
	switch elastic := sum.Scaling; {
	case elastic == nil:
	case elastic.Blocked != "":
		advice = "it cannot grow: " + elastic.Blocked
	case sum.Slots >= elastic.Max:
		advice = fmt.Sprintf("it is at its max of %d; try again, raise wait_seconds or raise the max in its job", elastic.Max)
	default:
		advice = "it grows on demand, so try again or raise wait_seconds"
	}
	return api.Errorf(api.CodeNoCapacity, "pool %q had no room for %d within %g s (%d of its %d slots are leased); %s",
		sum.Name, r.Count, r.Deadline.Sub(r.Arrived).Seconds(), sum.Leased, sum.Slots, advice)
}
