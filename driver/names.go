package driver

import (
	"context"
	"errors"
	"fmt"

	"github.com/paddock-rl/paddock/internal/ledger"
)

// evict stops the slots of a pool whose name another job took while this node was lost.
func (n *Node) evict(pool string, why error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, s := range n.slots {
		if s.spec.Config.Pool == pool && s.running() {
			s.announce("Stopping the slot: %v", why)
			n.spawnLocked(func() { _ = s.Stop(n.ctx, 0, 0) }) // a slot's Stop does not fail
		}
	}
}

// pools returns one running slot's spec for each pool.
func (n *Node) pools() map[string]TaskSpec {
	n.mu.Lock()
	defer n.mu.Unlock()
	pools := map[string]TaskSpec{}
	for _, s := range n.slots {
		if s.running() {
			pools[s.spec.Config.Pool] = s.spec
		}
	}
	return pools
}

// claim makes sure that the pool's name belongs to the slot's job. The caller holds n.claiming.
func (n *Node) claim(ctx context.Context, spec TaskSpec) error {
	if held, ok := n.pools()[spec.Config.Pool]; ok && held.Namespace == spec.Namespace && held.JobID == spec.JobID {
		return nil
	}
	err := n.callConsul(ctx, func(ctx context.Context) error {
		return n.ledger.Pools.Claim(ctx, spec.Config.Pool, spec.Namespace, spec.JobID, n.id)
	})
	if err != nil && !errors.Is(err, ledger.ErrPoolTaken) {
		return fmt.Errorf("%w: %w", ErrRetry, err)
	}
	return err
}

// unclaim lets go of a pool's name once the node has no slot of it. The caller holds n.claiming.
func (n *Node) unclaim(ctx context.Context, pool string) error {
	if _, held := n.pools()[pool]; held {
		return nil
	}
	return n.callConsul(ctx, func(ctx context.Context) error { return n.ledger.Pools.Release(ctx, pool, n.id) })
}

// idleTemplates returns the names that slots keep warm, and forgets the digests of all others.
func (n *Node) idleTemplates() map[templateName]bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	names := map[templateName]bool{}
	for _, s := range n.slots {
		names[s.spec.template()] = true
	}
	for name := range n.digests {
		if !names[name] {
			delete(n.digests, name)
		}
	}
	return names
}

// resolve looks a template's name up, so that slots keep warm what it points at now.
func (n *Node) resolve(ctx context.Context, name templateName) {
	var digest string
	err := n.callConsul(ctx, func(ctx context.Context) (err error) {
		digest, err = n.ledger.Templates.Digest(ctx, name.tenant, name.name)
		return err
	})
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case errors.Is(err, ledger.ErrNotFound):
		for _, s := range n.slots {
			if s.spec.template() == name {
				s.complainLocked(fmt.Sprintf("there is no template named %q in tenant %q", name.name, name.tenant))
			}
		}
		delete(n.digests, name)
	case err != nil || digest == n.digests[name]:
		return // the next heartbeat tries again
	default:
		n.digests[name] = digest
	}
	n.changedLocked()
}
