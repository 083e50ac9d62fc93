package ledger

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	consul "github.com/hashicorp/consul/api"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
)

// Sweeper cleans up after lost nodes, and deletes the records of leases that are long over.
type Sweeper struct {
	kv     *client
	leases *Leases
	grants *Grants
	nodes  *Nodes
	pools  *Pools
	// host is as Ledger.Sweeper describes.
	host func(lease string) (nodeID string)
}

// Sweep deletes what has been over since before cutoff: ended leases, their idempotency keys and
// groups, and the remains of grants that failed. A group's records go together, when the last
// is due. It also ends live leases whose node is no longer known, and paused ones past their limit.
func (s *Sweeper) Sweep(ctx context.Context, cutoff time.Time) error {
	if err := s.sweepLive(ctx, cutoff); err != nil {
		return err
	}
	// An id has its time of creation. A lease made after cutoff cannot have ended before it, so its record need not be read.
	young := func(id string) bool { return api.IDTime(id).After(cutoff) }
	due := map[string][]*consul.KVTxnOp{} // deletions of leases, by grant
	keyPaths := map[string]string{}       // the idempotency keys of those grants that have one
	err := scanExcept(ctx, s.kv, endedDir, young, func(record stored[Lease]) error {
		if lease := record.value; lease.EndedAt.Before(cutoff) {
			due[lease.Grant()] = append(due[lease.Grant()], remove(record))
			if !lease.isTombstone() && lease.KeyHash != noKey {
				keyPaths[lease.Grant()] = keyOf(keysDir, lease.Tenant, lease.KeyHash)
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	var groups []*consul.KVTxnOp
	err = scanExcept(ctx, s.kv, groupsDir, func(id string) bool { return young(id) && due[id] == nil }, func(record stored[group]) error {
		if g := record.value; g.DecidedAt.Before(cutoff) && len(due[g.ID]) == len(g.Leases) {
			groups = append(groups, remove(record))
		} else {
			delete(due, g.ID)
			delete(keyPaths, g.ID)
		}
		return nil
	})
	if err != nil {
		return err
	}
	keys, err := s.dueKeys(ctx, keyPaths)
	if err != nil {
		return err
	}
	// In this order nothing that remains points at something that is gone, wherever the sweep stops.
	ops := slices.Concat(keys, groups)
	for _, leases := range due {
		ops = append(ops, leases...)
	}
	err = scan(ctx, s.kv, turnsDir, func(record stored[Turn]) error {
		if record.value.Until.Before(cutoff) {
			ops = append(ops, remove(record))
		}
		return nil
	})
	if err != nil {
		return err
	}
	return s.kv.removeAll(ctx, ops)
}

// dueKeys returns the deletions of those keys in paths, which is by grant, that still lead to one of its grants.
func (s *Sweeper) dueKeys(ctx context.Context, paths map[string]string) (ops []*consul.KVTxnOp, err error) {
	keys := slices.Compact(slices.Sorted(maps.Values(paths))) // A key that was freed has served two grants.
	err = visit(ctx, s.kv, keys, func(record stored[keyUse]) error {
		if _, due := paths[record.value.Grant]; due {
			ops = append(ops, remove(record))
		}
		return nil
	})
	return ops, err
}

// sweepLive ends the live leases that nobody else will, and deletes those that were staged for a group that failed.
func (s *Sweeper) sweepLive(ctx context.Context, cutoff time.Time) error {
	nodes := map[string]bool{}  // those found to exist
	groups := map[string]bool{} // those found to be committed
	var staged []*consul.KVTxnOp
	running := func(id string) bool { return s.host(id) != "" }
	err := scanExcept(ctx, s.kv, liveDir, running, func(record stored[Lease]) (err error) {
		lease := record.value
		if lease.Group != "" && !groups[lease.Group] {
			if !lease.Lease.CreatedAt.Before(cutoff) {
				return nil
			}
			if groups[lease.Group], err = s.grants.Settle(ctx, lease.Group, true); err != nil {
				return err
			}
			if !groups[lease.Group] {
				staged = append(staged, remove(record))
				return nil
			}
		}
		if lease.Overdue() {
			return s.leases.EndPaused(ctx, lease, api.ReasonExpired)
		}
		if lease.Phase().Unplaced() || nodes[lease.NodeID] {
			return nil
		}
		// A slow allocator can commit a lease after its node's others were ended.
		lost, err := s.nodes.Lost(ctx, lease.NodeID)
		nodes[lease.NodeID] = !lost
		if !lost {
			return err
		}
		return s.leases.Lose(ctx, lease, "its node stopped answering")
	})
	if err != nil {
		return err
	}
	return s.kv.removeAll(ctx, staged)
}

// LoseNode ends a node's leases as node_lost, releases its pool claims and forgets it.
// If it fails part of the way, Nodes.List shows the node as Lost, and another call finishes the work.
func (s *Sweeper) LoseNode(ctx context.Context, nodeID string) error {
	key, known := keyOf(nodesDir, nodeID), false
	err := update(ctx, s.kv, key, func(old stored[Node]) (*consul.KVTxnOp, error) {
		known = old.exists()
		if !known || old.value.Lost {
			return nil, nil
		}
		old.value.Lost = true
		return put(key, old.index, old.value), nil
	})
	if err != nil || !known {
		return err
	}
	if err := s.loseLeases(ctx, nodeID); err != nil {
		return err
	}
	pools, err := s.pools.List(ctx)
	if err != nil {
		return err
	}
	for _, pool := range pools {
		if err := s.pools.Release(ctx, pool.Name, nodeID); err != nil {
			return err
		}
	}
	return update(ctx, s.kv, key, func(old stored[Node]) (*consul.KVTxnOp, error) {
		if !old.value.Lost {
			return nil, nil
		}
		return remove(old), nil
	})
}

func (s *Sweeper) loseLeases(ctx context.Context, nodeID string) error {
	elsewhere := func(id string) bool {
		host := s.host(id)
		return host != "" && host != nodeID
	}
	var ends errgroup.Group
	ends.SetLimit(maxOps) // they share transactions
	for lease, err := range s.leases.List(ctx, Range{Live: true, skip: elsewhere}) {
		if err != nil {
			return errors.Join(err, ends.Wait())
		}
		if lease.NodeID == nodeID {
			ends.Go(func() error { return s.leases.Lose(ctx, lease, "its node stopped answering") })
		}
	}
	return ends.Wait()
}
