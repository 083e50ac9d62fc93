package driver

import (
	"context"
	"errors"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/ledger"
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
		err := n.callConsul(n.ctx, func(ctx context.Context) error {
			if present {
				return n.ledger.Heartbeat(ctx, n.id)
			}
			// First, so that no allocator is ever shown a lease that the cluster has given up.
			if err := n.endStale(); err != nil {
				return err
			}
			return n.ledger.Register(ctx, n.id, addr)
		})
		if err == nil && !present {
			err = n.reconcile()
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

// endStale kills the leases that Consul no longer places here.
func (n *Node) endStale() error {
	for _, l := range n.liveLeases() {
		var record ledger.Lease
		err := n.callConsul(n.ctx, func(ctx context.Context) (err error) {
			record, err = n.ledger.Lease(ctx, l.ID)
			return err
		})
		if err != nil && !errors.Is(err, ledger.ErrNotFound) {
			return err
		}
		if err != nil || record.Ended() || record.Paused() || record.Epoch != l.Epoch {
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
			return n.ledger.ClaimPool(ctx, spec.Config.Pool, spec.Namespace, spec.JobID, n.id)
		})
		if errors.Is(err, ledger.ErrPoolTaken) {
			n.evict(spec.Config.Pool, err)
		} else if err != nil {
			return err
		}
	}
	return nil
}
