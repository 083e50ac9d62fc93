package core

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// probeTimeout is how long a node has to answer a probe.
const probeTimeout = 2 * time.Second

// campaign does the work of the elected allocator whenever this one is it.
func (a *Allocator) campaign(ctx context.Context) {
	a.repeat(ctx, "take part in the allocators' election", func() error {
		return a.ledger.Leader.Run(ctx, func(ctx context.Context) {
			a.log.Info("elected to sweep records, collect the store, size pools and declare nodes lost")
			var duties sync.WaitGroup
			duties.Go(func() { a.sweep(ctx) })
			duties.Go(func() { a.patrol(ctx, true) })
			duties.Go(func() { a.tendQuotas(ctx) })
			duties.Go(func() { a.templates.Tend(ctx) })
			duties.Go(func() { a.size(ctx) })
			duties.Go(func() { a.expireTrajectories(ctx) })
			duties.Go(func() { a.expireUsage(ctx) })
			duties.Wait()
		})
	})
}

func (a *Allocator) sweep(ctx context.Context) {
	a.every(ctx, a.config.SweepEvery, "sweep ended leases and unused snapshots", func() error {
		return errors.Join(a.ledger.Sweeper(a.fleet.host).Sweep(ctx, time.Now().Add(-a.config.Retain)), a.ledger.Snapshots.Sweep(ctx, time.Now()))
	})
}

// patrol declares a node lost once its Consul check and probes have both failed for LostAfter.
// One sign of life, or one round without an answer from Consul, starts the count again.
//
// An allocator that is not elected waits a little longer. It is there because the elected one may
// have gone with the node, and its lock takes as long again to expire.
func (a *Allocator) patrol(ctx context.Context, elected bool) {
	limit := a.config.LostAfter
	if !elected {
		limit += limit / 10
	}
	since := map[*member]time.Time{}
	a.every(ctx, a.config.ProbeEvery, "check for lost nodes", func() error {
		began := time.Now()
		quiet, lost := a.fleet.suspects()
		if !elected {
			lost = nil
		}
		failing, err := a.probe(ctx, quiet)
		before := since
		since = make(map[*member]time.Time, len(failing))
		if err != nil {
			return err
		}
		for _, m := range failing {
			first, failedBefore := before[m]
			if !failedBefore {
				// A check fails only after its node has missed heartbeats for this long.
				first = a.fleet.silentSince(m, began, a.config.LostAfter/5)
			}
			if since[m] = first; time.Since(first) >= limit {
				a.log.Warn("declaring a node lost", "node", m.id, "addr", m.addr)
				lost = append(lost, m.id)
			}
		}
		for _, id := range lost {
			if err := a.ledger.Sweeper(a.fleet.host).LoseNode(ctx, id); err != nil {
				return err
			}
		}
		return nil
	})
}

// silentSince is when m was last heard, but at most lag before now.
func (f *fleet) silentSince(m *member, now time.Time, lag time.Duration) time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	if m.heard.IsZero() {
		return now
	}
	return now.Add(-min(now.Sub(m.heard), lag))
}

// suspects returns the nodes whose watch is down or late, and those whose loss is half carried out.
func (f *fleet) suspects() (quiet []*member, losing []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, m := range f.members {
		if !m.up || time.Since(m.heard) > 2*nodeapi.Heartbeat {
			quiet = append(quiet, m)
		}
	}
	return quiet, slices.Clone(f.losing)
}

// probe returns those of members that fail both their Consul check and a direct call.
func (a *Allocator) probe(ctx context.Context, members []*member) ([]*member, error) {
	if len(members) == 0 {
		return nil, nil
	}
	passing, err := a.ledger.Nodes.Passing(ctx)
	if err != nil {
		return nil, err
	}
	call, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	var probes sync.WaitGroup
	for i, m := range members {
		probes.Go(func() {
			if passing[m.id] || m.client.Health(call) == nil {
				members[i] = nil
			}
		})
	}
	probes.Wait()
	return slices.DeleteFunc(members, func(m *member) bool { return m == nil }), ctx.Err()
}
