package core

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/internal/ledger"
)

// A queue gathers free slots for a group by serving nobody behind it, but another allocator would
// take them one by one. So a group that waits is announced in Consul, and later arrivals yield to
// it everywhere. The oldest group never yields and nobody holds slots while waiting, so there is
// no deadlock. Clocks that disagree only change the order.

// turnTTL is how long a dead allocator's announcement holds up the others.
const turnTTL = 3 * time.Second

func (a *Allocator) announceTurns(ctx context.Context) {
	var last ledger.Turn
	a.every(ctx, a.config.RetryEvery, "announce waiting groups", func() error {
		turn := ledger.Turn{Allocator: a.id, Since: a.fleet.waitingGroups(), Demand: a.fleet.demands(), Until: time.Now().Add(turnTTL)}
		same := maps.Equal(turn.Since, last.Since) && maps.Equal(turn.Demand, last.Demand)
		if same && (turn.Empty() || time.Until(last.Until) > turnTTL*2/3) {
			return nil
		}
		err := a.ledger.Turns.Set(ctx, turn)
		if err == nil {
			last = turn
		}
		return err
	})
}

func (f *fleet) waitingGroups() map[string]time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	since := map[string]time.Time{}
	for name, p := range f.pools {
		if p.queue.Len() == 0 {
			continue
		}
		// Another allocator's announcement may have lapsed, which no event tells.
		f.serve(p)
		offers, slots := p.offers()
		// An announcement holds up the whole pool, so a group that only some nodes can take makes none.
		if head := p.queue.Head(slots); head != nil && head.Count > 1 && len(head.Fitting(offers)) == len(offers) {
			since[name] = head.Arrived
		}
	}
	return since
}

func (a *Allocator) followTurns(ctx context.Context) {
	var index uint64
	a.repeat(ctx, "read other allocators' waiting groups", func() (err error) {
		var turns []ledger.Turn
		turns, index, err = a.ledger.Turns.List(ctx, index)
		f := a.fleet
		f.mu.Lock()
		defer f.mu.Unlock()
		f.turns = slices.DeleteFunc(turns, func(t ledger.Turn) bool { return t.Allocator == a.id })
		for _, p := range f.pools {
			f.serve(p)
		}
		return err
	})
}
