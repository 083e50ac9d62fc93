package driver

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// consulTimeout bounds one call to Consul.
const consulTimeout = 5 * time.Second

// attend keeps the node's entry in Consul alive, and its templates' names up to date. After any
// lapse the node may have been declared lost, so it enters itself again and checks its leases.
func (n *Node) attend(addr string) {
	tick := time.NewTicker(ledger.HeartbeatEvery)
	defer tick.Stop()
	var present, warned bool
	for {
		var err error
		if present {
			err = n.callConsul(n.ctx, func(ctx context.Context) error { return n.ledger.Nodes.Heartbeat(ctx, n.id) })
		} else {
			err = n.register(addr)
		}
		if err != nil && !warned && n.ctx.Err() == nil {
			n.log.Warn("the node is out of touch with Consul; its leases go on", "error", err)
		}
		if present, warned = err == nil, err != nil; present {
			for name := range n.idleTemplates() {
				n.resolve(n.ctx, name)
			}
		}
		select {
		case <-n.ctx.Done():
			return
		case <-tick.C:
		}
	}
}

// beatMeanwhile keeps the node from being declared lost while its driver takes over its sandboxes, which on a busy
// node can take longer than the cluster waits. It gives up on a driver that seems stuck.
func (n *Node) beatMeanwhile() (stop func()) {
	const longest = 5 * time.Minute
	if n.cfg.Listen == "" {
		return func() {}
	}
	ctx, cancel := context.WithTimeout(n.ctx, longest)
	var beats sync.WaitGroup
	beats.Go(func() {
		for clock.Sleep(ctx, ledger.HeartbeatEvery) == nil {
			_ = n.ledger.Nodes.Heartbeat(ctx, n.id) // if the node is unknown or lost, attend enters it again
		}
	})
	return func() {
		cancel()
		beats.Wait()
	}
}

// register enters the node in Consul.
func (n *Node) register(addr string) error {
	// First, so that no allocator is ever shown a lease that the cluster has given up.
	if err := n.endStale(); err != nil {
		return err
	}
	err := n.callConsul(n.ctx, func(ctx context.Context) error { return n.ledger.Nodes.Register(ctx, n.id, addr) })
	if err != nil {
		return err
	}
	return n.reconcile()
}

func (n *Node) callConsul(ctx context.Context, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, consulTimeout)
	defer cancel()
	return call(ctx)
}

// persist repeats a call to Consul until it succeeds, and returns false if the node closes first.
func (n *Node) persist(call func(context.Context) error) bool {
	for n.callConsul(n.ctx, call) != nil {
		select {
		case <-n.ctx.Done():
			return false
		case <-time.After(settleRetry):
		}
	}
	return true
}

// endStale kills the leases that Consul no longer places here. It takes longer with more leases, so
// it has no deadline of its own: the ledger gives one to each batch of reads.
func (n *Node) endStale() error {
	leases := n.liveLeases()
	ids := make([]string, len(leases))
	for i, l := range leases {
		ids[i] = l.ID
	}
	records, err := n.ledger.Leases.GetMany(n.ctx, ids)
	if err != nil {
		return err
	}
	for _, l := range leases {
		record, found := records[l.ID]
		if !found || !record.Phase().Placed() || record.Epoch != l.Epoch {
			l.End(api.ReasonNodeLost, "the cluster gave the lease up while its node was out of reach")
		}
	}
	return nil
}

// reconcile follows a registration, which may have waited for the node's leases to be given up.
func (n *Node) reconcile() error {
	if err := n.endStale(); err != nil {
		return err
	}
	n.claiming.Lock()
	defer n.claiming.Unlock()
	for _, spec := range n.pools() {
		err := n.callConsul(n.ctx, func(ctx context.Context) error {
			return n.ledger.Pools.Claim(ctx, spec.Config.Pool, spec.Namespace, spec.JobID, n.id)
		})
		if errors.Is(err, ledger.ErrPoolTaken) {
			n.evict(spec.Config.Pool, err)
		} else if err != nil {
			return err
		}
	}
	return nil
}
