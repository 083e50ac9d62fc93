package core

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/allocator/internal/scaling"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// refusalCounts is how long a refused request still counts as demand. Otherwise callers that do not
// wait would never make a pool grow.
const refusalCounts = 2 * time.Second

// size is the elected allocator's care of the elastic pools.
func (a *Allocator) size(ctx context.Context) {
	if a.config.Nomad != nil {
		a.fleet.catchUp(ctx)
		scaling.Run(ctx, scaling.Config{Nomad: a.config.Nomad, Ledger: a.ledger, Fleet: sized{a.fleet}, Logger: a.log})
		return
	}
	// Requests must not wait for slots that nobody will ask Nomad for.
	a.every(ctx, a.config.SweepEvery, "forget the elastic pools", func() error {
		records, _, err := a.ledger.Pools.ListElastic(ctx, 0)
		for _, record := range records {
			a.log.Warn("a pool is no longer sized, since the elected allocator has no --nomad", "pool", record.Name)
			err = errors.Join(err, a.ledger.Pools.RemoveElastic(ctx, record))
		}
		return err
	})
}

func (a *Allocator) followElastic(ctx context.Context) {
	listed := sync.OnceFunc(func() { close(a.fleet.elasticListed) })
	defer listed()
	var index uint64
	a.repeat(ctx, "list the elastic pools", func() (err error) {
		defer listed()
		var records []ledger.Elastic
		if records, index, err = a.ledger.Pools.ListElastic(ctx, index); err == nil {
			a.fleet.setElastic(records)
		}
		return err
	})
}

func (f *fleet) setElastic(records []ledger.Elastic) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, p := range f.pools {
		p.elastic = nil
	}
	for _, record := range records {
		f.pool(record.Name).elastic = &record
	}
}

// describeElastic adds what the pool's job says to what its nodes do.
func (p *pool) describeElastic(sum *api.Pool) {
	e := p.elastic
	if e == nil {
		return
	}
	if len(p.shares) == 0 {
		sum.Tenant, sum.Runtime, sum.Template, sum.Shape = e.Tenant, e.Shape.Runtime, e.Template, e.Shape
		sum.NodeClass, sum.GPUs = e.NodeClass, e.GPUs
	}
	sum.Scaling = new(e.Scaling)
}

// demand is this allocator's, for an elastic pool. It needs fleet.mu.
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

// demands has the elastic pools for which requests wait here.
func (f *fleet) demands() map[string]ledger.Demand {
	f.mu.Lock()
	defer f.mu.Unlock()
	demands := map[string]ledger.Demand{}
	for name, p := range f.pools {
		if p.elastic != nil {
			if d := p.demand(); d.Waiting > 0 {
				demands[name] = d
			}
		}
	}
	return demands
}

// noCapacity refuses an order whose wait is over.
func (f *fleet) noCapacity(o *order) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	p := f.pool(o.request.Pool)
	sum := p.summary()
	if time.Since(p.refusedAt) >= refusalCounts || sum.Leased+o.count >= p.refusedNeed {
		p.refusedAt, p.refusedNeed = time.Now(), sum.Leased+o.count
	}
	advice := "try again, raise wait_seconds or grow the pool"
	switch s := sum.Scaling; {
	case s == nil:
	case s.Blocked != "":
		advice = "it cannot grow: " + s.Blocked
	case sum.Slots >= s.Max:
		advice = fmt.Sprintf("it is at its max of %d; try again, raise wait_seconds or raise the max in its job", s.Max)
	default:
		advice = "it grows on demand, so try again or raise wait_seconds"
	}
	return api.Errorf(api.CodeNoCapacity, "pool %q had no room for %d within %g s (%d of its %d slots are leased); %s",
		sum.Name, o.count, o.deadline.Sub(o.arrived).Seconds(), sum.Leased, sum.Slots, advice)
}

// sized is a fleet as a scaling.Fleet.
type sized struct{ *fleet }

func (f sized) Load(name string) scaling.Load {
	f.mu.Lock()
	defer f.mu.Unlock()
	p := f.pool(name)
	own := p.demand()
	// Another allocator's news is late, and a waiter in it may be one of the leases by now.
	leased, waiting := own.Leased, own.Waiting
	for _, turn := range f.turns {
		if d, waits := turn.Demand[name]; waits && time.Now().Before(turn.Until) {
			leased, waiting = min(leased, d.Leased), waiting+d.Waiting
		}
	}
	load := scaling.Load{Slots: p.summary().Slots, Leased: own.Leased, Waiting: max(own.Waiting, leased+waiting-own.Leased)}
	// Nomad starts a slot's replacement only when it has stopped, so each of these keeps one from the waiters.
	for _, m := range f.members {
		load.Leased += m.status.Leaving[name]
	}
	return load
}

func (f sized) Close(ctx context.Context, closure nodeapi.Closure, allocs map[string][]string) (map[string]bool, error) {
	closures := map[*member]nodeapi.Closure{}
	var unheard error
	f.mu.Lock()
	for m := range f.pool(closure.Pool).shares {
		ids, named := allocs[m.status.Name]
		if closure.Allocs = ids; named && m.up {
			closures[m] = closure
		} else if named {
			unheard = fmt.Errorf("node %s is out of reach", m.status.Name)
		}
	}
	f.mu.Unlock()

	var mu sync.Mutex
	empty := map[string]bool{}
	var calls errgroup.Group
	calls.SetLimit(fanOut)
	for m, closure := range closures {
		calls.Go(func() error {
			call, cancel := context.WithTimeout(ctx, probeTimeout)
			defer cancel()
			ids, err := m.client.CloseSlots(call, closure)
			mu.Lock()
			defer mu.Unlock()
			for _, id := range ids {
				empty[id] = true
			}
			return err
		})
	}
	return empty, errors.Join(calls.Wait(), unheard)
}
