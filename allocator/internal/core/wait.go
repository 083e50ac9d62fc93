package core

import (
	"context"
	"errors"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/placement"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// errRepeat says that another request with the same idempotency key has been granted.
var errRepeat = errors.New("the idempotency key has been used")

// waiter is a request in a pool's queue.
type waiter struct {
	pool   *pool
	ticket placement.Ticket
	key    ledger.Key
	// turn gets the slots that are reserved for the request.
	turn chan []share
	// repeated is signalled when the key turns out to be used.
	repeated chan struct{}
	// stirred is signalled when another request's reservation ends.
	stirred chan struct{}
}

// share is one node's part in an attempt at a grant.
type share struct {
	member *member
	count  int
	// seq is that of the status on which the plan was made.
	seq         int64
	volumeStore string
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (f *fleet) join(o *order) *waiter {
	f.mu.Lock()
	defer f.mu.Unlock()
	w := &waiter{
		pool: f.pool(o.request.Pool), key: o.key,
		ticket: placement.Ticket{Count: o.count, Digest: o.digest, Arrived: o.arrived},
		turn:   make(chan []share, 1), repeated: make(chan struct{}, 1), stirred: make(chan struct{}, 1),
	}
	if o.constrained() {
		w.ticket.Fits = func(id string) bool { return o.misfit(f.members[id], w.pool.shares[f.members[id]]) == nil }
	}
	if from := o.restores(); from != nil {
		w.ticket.Prefer = from.NodeID
	}
	w.pool.waiters[&w.ticket] = w
	w.pool.queue.Join(&w.ticket)
	f.serve(w.pool)
	return w
}

// leave ends w's wait and its reservation. It is safe to repeat.
func (f *fleet) leave(w *waiter) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(w.pool.waiters, &w.ticket)
	w.pool.queue.Leave(&w.ticket)
	f.unreserve(w)
}

// requeue ends w's reservation and lets it wait again, in the place that it had.
func (f *fleet) requeue(w *waiter) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.unreserve(w)
}

// unreserve needs f.mu.
func (f *fleet) unreserve(w *waiter) {
	w.ticket.Plan = nil
	f.serve(w.pool)
	if w.pool.queue.Reserved() == 0 {
		for _, other := range w.pool.waiters {
			signal(other.stirred)
		}
	}
}

// serve hands free slots to those who wait. It needs f.mu, and runs after every change to a pool.
func (f *fleet) serve(p *pool) {
	if p.queue.Len() == p.queue.Reserved() {
		return
	}
	offers, _ := p.offers()
	for _, ticket := range p.queue.Serve(offers, f.yieldTo(p.name)) {
		shares := make([]share, len(ticket.Plan))
		for i, part := range ticket.Plan {
			m := f.members[part.Node]
			shares[i] = share{member: m, count: part.Count, seq: m.status.Seq, volumeStore: m.status.VolumeStore}
		}
		p.waiters[ticket].turn <- shares
	}
}

// await returns the slots that are reserved for w once its turn comes.
func (a *Allocator) await(ctx context.Context, o *order, w *waiter) ([]share, error) {
	select {
	case shares := <-w.turn:
		return shares, nil
	case <-w.repeated:
		return nil, errRepeat
	case <-o.elsewhere:
		return nil, errElsewhere
	case <-a.draining:
		return nil, api.Errorf(api.CodeUnavailable, "this allocator is shutting down; try again")
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(time.Until(o.deadline)):
	}
	if shares := a.lastLook(ctx, w); shares != nil {
		return shares, nil
	}
	if err := a.checkRepeat(ctx, o); err != nil {
		return nil, err
	}
	return nil, a.fleet.noCapacity(o)
}

// lastLook makes sure that a refusal comes from the pool, and not from a view that lags. A slot
// that is reserved here and already held on its node counts twice until the node has replied.
func (a *Allocator) lastLook(ctx context.Context, w *waiter) []share {
	f := a.fleet
	f.catchUp(ctx)
	for limit := time.After(watchLag); ; {
		f.mu.Lock()
		settled := w.pool.queue.Reserved() == 0
		f.mu.Unlock()
		if settled {
			return nil
		}
		select {
		case shares := <-w.turn:
			return shares
		case <-w.stirred:
		case <-limit:
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}
