package placement

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// Ticket is one request's place in a Queue.
type Ticket struct {
	Count   int
	Digest  string
	Arrived time.Time
	// Fits, if set, says which nodes can take the ticket. Prefer names a node to fill before any other.
	Fits   func(node string) bool
	Prefer string
	// Plan is set while slots are reserved for the ticket. It keeps its place meanwhile,
	// since the nodes may yet refuse.
	Plan []Part
}

// Fitting returns the offers that can take t.
func (t *Ticket) Fitting(offers []Offer) []Offer {
	if t.Fits == nil {
		return offers
	}
	return slices.DeleteFunc(slices.Clone(offers), func(o Offer) bool { return !t.Fits(o.Node) })
}

// Queue serves one pool's requests in the order of their arrival. Nobody passes a request that
// waits, so free slots gather for a group; but one that only some nodes can take holds up only those.
// The zero Queue is empty.
type Queue struct {
	tickets []*Ticket
}

// Join puts t at the end.
func (q *Queue) Join(t *Ticket) { q.tickets = append(q.tickets, t) }

// Leave takes t out, with its reservation.
func (q *Queue) Leave(t *Ticket) {
	q.tickets = slices.DeleteFunc(q.tickets, func(other *Ticket) bool { return other == t })
}

// Len counts the tickets.
func (q *Queue) Len() int { return len(q.tickets) }

// Reserved counts the tickets that have a plan.
func (q *Queue) Reserved() int {
	n := 0
	for _, t := range q.tickets {
		if t.Plan != nil {
			n++
		}
	}
	return n
}

// Head returns the ticket that is served next, or nil. A ticket for more than the pool's slots
// stands aside, since no wait for leases to end would help it.
func (q *Queue) Head(slots int) *Ticket {
	for _, t := range q.tickets {
		if t.Plan == nil && t.Count <= slots {
			return t
		}
	}
	return nil
}

// Serve gives plans to tickets until one does not fit, and returns those. It overwrites offers.
// Unless yieldTo is zero, tickets that arrived after it wait for a request that is queued elsewhere.
func (q *Queue) Serve(offers []Offer, yieldTo time.Time) []*Ticket {
	for _, t := range q.tickets {
		reserve(offers, t)
	}
	var served []*Ticket
	for _, t := range q.tickets {
		if t.Plan != nil {
			continue
		}
		fitting, slots := t.Fitting(offers), 0
		for _, offer := range fitting {
			slots += offer.Slots
		}
		if t.Count > slots {
			continue
		}
		if !yieldTo.IsZero() && t.Arrived.After(yieldTo) {
			break
		}
		t.Plan = planNear(fitting, t)
		if t.Plan != nil {
			reserve(offers, t)
			served = append(served, t)
			continue
		}
		if len(fitting) == len(offers) {
			break
		}
		for i := range offers {
			if t.Fits(offers[i].Node) {
				offers[i].Free = 0
			}
		}
	}
	return served
}

// planNear is Plan, after all that the ticket's preferred node has free. A saturated node keeps that place,
// since a copy of the snapshot to another node would cost it more.
func planNear(offers []Offer, t *Ticket) []Part {
	i := slices.IndexFunc(offers, func(o Offer) bool { return o.Node == t.Prefer && o.Free > 0 && !o.ShortOfDisk })
	if i < 0 {
		return Plan(offers, t.Count, t.Digest)
	}
	near := Part{Node: t.Prefer, Count: min(offers[i].Free, t.Count)}
	rest := Plan(slices.Delete(slices.Clone(offers), i, i+1), t.Count-near.Count, t.Digest)
	if rest == nil && near.Count < t.Count {
		return nil
	}
	return slices.SortedFunc(slices.Values(append(rest, near)), func(a, b Part) int { return cmp.Compare(a.Node, b.Node) })
}

func reserve(offers []Offer, t *Ticket) {
	for _, part := range t.Plan {
		i := slices.IndexFunc(offers, func(o Offer) bool { return o.Node == part.Node })
		if i < 0 {
			continue
		}
		offer := &offers[i]
		offer.Free = max(offer.Free-part.Count, 0)
		if warm := offer.Warm[t.Digest]; warm > 0 {
			offer.Warm = maps.Clone(offer.Warm)
			offer.Warm[t.Digest] = max(warm-part.Count, 0)
		}
	}
}
