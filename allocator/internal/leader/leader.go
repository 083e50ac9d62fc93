// Package leader takes part in the allocators' election, and does the work that one allocator does for all.
package leader

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// Candidate is one allocator in the election. The periods are as allocator.Config describes them.
type Candidate struct {
	Ledger *ledger.Ledger
	Fleet  *fleet.Fleet
	Loop   loop.Runner

	LostAfter, ProbeEvery, Retain, SweepEvery time.Duration
}

// Run returns when ctx is done. Whenever this allocator is elected, it sweeps old records, declares nodes lost, and
// runs duties with a context that ends with its term.
func (c *Candidate) Run(ctx context.Context, duties ...func(context.Context)) {
	var standby sync.WaitGroup
	defer standby.Wait()
	standby.Go(func() { c.detectLoss(ctx, false) })
	duties = append(duties, c.sweep, func(ctx context.Context) { c.detectLoss(ctx, true) })
	c.Loop.Repeat(ctx, "take part in the allocators' election", func() error {
		return c.Ledger.Leader.Run(ctx, func(ctx context.Context) {
			c.Loop.Log.Info("elected to sweep records, collect the store, size pools and declare nodes lost")
			loop.All(ctx, duties...)
		})
	})
}

func (c *Candidate) sweep(ctx context.Context) {
	c.Loop.Every(ctx, c.SweepEvery, "sweep ended leases and unused snapshots", func() error {
		return errors.Join(c.Ledger.Sweeper(c.Fleet.Host).Sweep(ctx, time.Now().Add(-c.Retain)), c.Ledger.Snapshots.Sweep(ctx, time.Now()))
	})
}

// detectLoss declares a node lost once its Consul check and probes have both failed for LostAfter.
// One sign of life, or one round without an answer from Consul, starts the count again.
//
// An allocator that is not elected does this too, and waits a little longer. The elected one may
// have gone with the node, and its lock takes as long again to expire.
func (c *Candidate) detectLoss(ctx context.Context, elected bool) {
	limit := c.LostAfter
	if !elected {
		limit += limit / 10
	}
	since := map[*fleet.Node]time.Time{}
	c.Loop.Every(ctx, c.ProbeEvery, "check for lost nodes", func() error {
		began := time.Now()
		quiet, lost := c.Fleet.Suspects()
		if !elected {
			lost = nil
		}
		failing, err := c.probe(ctx, quiet)
		before := since
		since = make(map[*fleet.Node]time.Time, len(failing))
		if err != nil {
			return err
		}
		for _, n := range failing {
			first, failedBefore := before[n]
			if !failedBefore {
				// A check fails only after its node has missed heartbeats for this long.
				first = c.Fleet.SilentSince(n, began, c.LostAfter/5)
			}
			since[n] = first
			if time.Since(first) >= limit {
				c.Loop.Log.Warn("declaring a node lost", "node", n.ID, "addr", n.Addr)
				lost = append(lost, n.ID)
			}
		}
		for _, id := range lost {
			if err := c.Ledger.Sweeper(c.Fleet.Host).LoseNode(ctx, id); err != nil {
				return err
			}
		}
		return nil
	})
}

// probe returns those of nodes that fail both their Consul check and a direct call.
func (c *Candidate) probe(ctx context.Context, nodes []*fleet.Node) ([]*fleet.Node, error) {
	if len(nodes) == 0 {
		return nil, nil
	}
	passing, err := c.Ledger.Nodes.Passing(ctx)
	if err != nil {
		return nil, err
	}
	call, cancel := context.WithTimeout(ctx, fleet.ProbeTimeout)
	defer cancel()
	var probes sync.WaitGroup
	for i, n := range nodes {
		probes.Go(func() {
			if passing[n.ID] || n.Client.Health(call) == nil {
				nodes[i] = nil
			}
		})
	}
	probes.Wait()
	return slices.DeleteFunc(nodes, func(n *fleet.Node) bool { return n == nil }), ctx.Err()
}
