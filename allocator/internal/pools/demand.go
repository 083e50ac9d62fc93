package pools

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/allocator/internal/scaling"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Each allocator announces in Consul what waits in its queues, for two reasons.
//
// A queue gathers free slots for a group by serving nobody behind it, but another allocator would take them one by
// one. So later arrivals yield to an announced group everywhere. The oldest group never yields and nobody holds
// slots while waiting, so there is no deadlock. Clocks that disagree only change the order.
//
// And the elected allocator sizes an elastic pool by the demand at all of them.

const (
	// turnTTL is how long a dead allocator's announcement holds up the others.
	turnTTL = 3 * time.Second
	// refusalCounts is how long a refused request still counts as demand. Otherwise callers that do not
	// wait would never make a pool grow.
	refusalCounts = 2 * time.Second
)

// Run follows the elastic pools and exchanges announcements with the other allocators, until ctx is done.
func (d *Directory) Run(ctx context.Context) {
	loop.All(ctx, d.followElastic, d.followTurns, d.announceTurns)
}

func (d *Directory) announceTurns(ctx context.Context) {
	var last ledger.Turn
	d.loop.Every(ctx, d.loop.RetryEvery, "announce waiting groups", func() error {
		turn := d.scheduler.announcement(d.id)
		same := maps.Equal(turn.Since, last.Since) && maps.Equal(turn.Demand, last.Demand)
		if same && (turn.Empty() || time.Until(last.Until) > turnTTL*2/3) {
			return nil
		}
		err := d.ledger.Turns.Set(ctx, turn)
		if err == nil {
			last = turn
		}
		return err
	})
}

func (s *Scheduler) announcement(allocator string) ledger.Turn {
	s.mu.Lock()
	defer s.mu.Unlock()
	turn := ledger.Turn{Allocator: allocator, Since: map[string]time.Time{}, Demand: map[string]ledger.Demand{}, Until: time.Now().Add(turnTTL)}
	for name, p := range s.pools {
		if p.queue.Len() > 0 {
			s.serve(p) // Another allocator's announcement may have lapsed, which no event tells.
			offers, slots := p.offers()
			// An announcement holds up the whole pool, so a group that only some nodes can take makes none.
			if head := p.queue.Head(slots); head != nil && head.Count > 1 && len(head.Fitting(offers)) == len(offers) {
				turn.Since[name] = head.Arrived
			}
		}
		if p.elastic == nil {
			continue
		}
		if demand := p.demand(); demand.Waiting > 0 {
			turn.Demand[name] = demand
		}
	}
	return turn
}

// demand is this allocator's, for an elastic pool.
func (p *pool) demand() (d ledger.Demand) {
	for ticket := range p.waiters {
		if ticket.Plan == nil {
			d.Waiting += ticket.Count
		}
	}
	d.Leased = p.summary().Leased
	if time.Since(p.refusedAt) < refusalCounts {
		d.Waiting = max(d.Waiting, p.refusedNeed-d.Leased)
	}
	return d
}

func (d *Directory) followTurns(ctx context.Context) {
	var index uint64
	d.loop.Repeat(ctx, "read other allocators' waiting groups", func() (err error) {
		var turns []ledger.Turn
		turns, index, err = d.ledger.Turns.List(ctx, index)
		d.scheduler.setTurns(slices.DeleteFunc(turns, func(t ledger.Turn) bool { return t.Allocator == d.id }))
		return err
	})
}

func (s *Scheduler) setTurns(turns []ledger.Turn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.turns = turns
	for _, p := range s.pools {
		s.serve(p)
	}
}

func (d *Directory) followElastic(ctx context.Context) {
	listed := sync.OnceFunc(func() { close(d.listed) })
	defer listed()
	var index uint64
	d.loop.Repeat(ctx, "list the elastic pools", func() (err error) {
		defer listed()
		var records []ledger.Elastic
		if records, index, err = d.ledger.Pools.ListElastic(ctx, index); err == nil {
			d.scheduler.setElastic(records)
		}
		return err
	})
}

func (s *Scheduler) setElastic(records []ledger.Elastic) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.pools {
		p.elastic = nil
	}
	for _, record := range records {
		s.pool(record.Name).elastic = &record
	}
}

// Size sizes the elastic pools until ctx is done. It is a duty of the elected allocator. Without a client for Nomad
// it removes their records once in each period, so that no request waits for slots that nobody will ask for.
func (d *Directory) Size(ctx context.Context, client *nomad.Client, period time.Duration) {
	if client != nil {
		d.CatchUp(ctx)
		scaling.Run(ctx, scaling.Config{Nomad: client, Ledger: d.ledger, Fleet: d.scheduler, Logger: d.loop.Log})
		return
	}
	d.loop.Every(ctx, period, "forget the elastic pools", func() error {
		records, _, err := d.ledger.Pools.ListElastic(ctx, 0)
		for _, record := range records {
			d.loop.Log.Warn("a pool is no longer sized, since the elected allocator has no --nomad", "pool", record.Name)
			err = errors.Join(err, d.ledger.Pools.RemoveElastic(ctx, record))
		}
		return err
	})
}

// Load is the demand for a pool at all allocators.
func (s *Scheduler) Load(name string) scaling.Load {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.pool(name)
	own := p.demand()
	// Another allocator's news is late, and a waiter in it may be one of the leases by now.
	leased, waiting := own.Leased, own.Waiting
	for _, turn := range s.turns {
		if d, waits := turn.Demand[name]; waits && time.Now().Before(turn.Until) {
			leased, waiting = min(leased, d.Leased), waiting+d.Waiting
		}
	}
	load := scaling.Load{Slots: p.summary().Slots, Leased: own.Leased, Waiting: max(own.Waiting, leased+waiting-own.Leased)}
	// Nomad starts a slot's replacement only when it has stopped, so each of these keeps one from the waiters.
	for _, n := range s.nodes {
		load.Leased += n.status.Leaving[name]
	}
	return load
}

// CloseSlots is as scaling.Fleet describes.
func (s *Scheduler) CloseSlots(ctx context.Context, closure nodeapi.Closure, allocs map[string][]string) (map[string]bool, error) {
	closures := map[*fleet.Node]nodeapi.Closure{}
	var unheard error
	s.mu.Lock()
	for n := range s.pool(closure.Pool).shares {
		ids, named := allocs[n.status.Name]
		closure.Allocs = ids
		if named && n.up {
			closures[n.Node] = closure
		} else if named {
			unheard = fmt.Errorf("node %s is out of reach", n.status.Name)
		}
	}
	s.mu.Unlock()

	var adding sync.Mutex
	empty := map[string]bool{}
	var calls errgroup.Group
	calls.SetLimit(fleet.FanOut)
	for n, closure := range closures {
		calls.Go(func() error {
			call, cancel := context.WithTimeout(ctx, fleet.ProbeTimeout)
			defer cancel()
			ids, err := n.Client.CloseSlots(call, closure)
			adding.Lock()
			defer adding.Unlock()
			for _, id := range ids {
				empty[id] = true
			}
			return err
		})
	}
	err := errors.Join(calls.Wait(), unheard)
	return empty, err
}
