package ledger

import (
	"context"
	"slices"
	"time"

	consul "github.com/hashicorp/consul/api"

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
	// Nothing ends before it begins, so most of what is retained is known by its id not to be due.
	young := func(id string) bool { return api.IDTime(id).After(cutoff) }
	due := map[string][]*consul.KVTxnOp{} // deletions of leases, by grant
	hashes := map[string]keyRef{}         // by grant
	err := scanExcept(ctx, s.kv, endedDir, young, func(record stored[Lease]) error {
		if lease := record.value; lease.EndedAt.Before(cutoff) {
			due[lease.Grant()] = append(due[lease.Grant()], remove(record))
			if !lease.isTombstone() && lease.KeyHash != noKey {
				hashes[lease.Grant()] = keyRef{lease.Tenant, lease.KeyHash}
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
			delete(hashes, g.ID)
		}
		return nil
	})
	if err != nil {
		return err
	}
	keys, err := s.dueKeys(ctx, hashes)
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

// keyRef is what a lease's record says of its idempotency key. The hash is empty if it says nothing.
type keyRef struct{ tenant, hash string }

// dueKeys returns the deletions of the idempotency keys that still lead to some grants.
func (s *Sweeper) dueKeys(ctx context.Context, grants map[string]keyRef) (ops []*consul.KVTxnOp, err error) {
	each := func(record stored[keyUse]) error {
		if _, due := grants[record.value.Grant]; due {
			ops = append(ops, remove(record))
		}
		return nil
	}
	var paths []string
	for _, key := range grants {
		if key.hash == "" {
			err = scan(ctx, s.kv, keysDir, each)
			return ops, err
		}
		paths = append(paths, keyOf(keysDir, key.tenant, key.hash))
	}
	slices.Sort(paths) // a key that was freed has served two grants
	err = visit(ctx, s.kv, slices.Compact(paths), each)
	return ops, err
}

func (s *Sweeper) sweepLive(ctx context.Context, cutoff time.Time) error {
	nodes, groups := map[string]bool{}, map[string]bool{} // that exist; that are committed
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
		if nodes[lease.NodeID] = !lost; !lost {
			return err
		}
		return s.leases.Lose(ctx, lease, "its node stopped answering")
	})
	if err != nil {
		return err
	}
	return s.kv.removeAll(ctx, staged)
}

// removeIf deletes the records under dir that are due.
func removeIf[T any](ctx context.Context, c *client, dir string, due func(T) bool) error {
	var ops []*consul.KVTxnOp
	err := scan(ctx, c, dir, func(record stored[T]) error {
		if due(record.value) {
			ops = append(ops, remove(record))
		}
		return nil
	})
	if err != nil {
		return err
	}
	return c.removeAll(ctx, ops)
}

// removeAll stops at a batch in which a record has changed, and leaves the rest to the next sweep.
func (c *client) removeAll(ctx context.Context, ops []*consul.KVTxnOp) error {
	for batch := range slices.Chunk(ops, maxOps) {
		if ok, err := c.write(ctx, batch...); !ok {
			return err
		}
	}
	return nil
}
