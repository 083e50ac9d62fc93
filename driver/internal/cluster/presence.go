package cluster

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/leasetable"
	"github.com/paddock-rl/paddock/driver/internal/slots"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// Presence keeps the node, and the names of its pools, entered in Consul. It is safe for concurrent use.
type Presence struct {
	NodeID string
	Ledger *ledger.Ledger
	Slots  *slots.Table
	Leases *leasetable.Table
	Log    hclog.Logger

	// claiming is held across the calls that claim and release pools' names, so that they keep their order. No lease needs it.
	claiming sync.Mutex
}

// Run sends heartbeats and keeps the digests of the slots' templates up to date, until ctx is done.
// After any lapse the node may have been declared lost, so it registers again and checks its leases.
func (p *Presence) Run(ctx context.Context, addr string) {
	tick := time.NewTicker(ledger.HeartbeatEvery)
	defer tick.Stop()
	var registered, warned bool
	for {
		var err error
		if registered {
			err = call(ctx, func(ctx context.Context) error { return p.Ledger.Nodes.Heartbeat(ctx, p.NodeID) })
		} else {
			err = p.register(ctx, addr)
		}
		if err != nil && !warned && ctx.Err() == nil {
			p.Log.Warn("the node is out of touch with Consul; its leases go on", "error", err)
		}
		registered, warned = err == nil, err != nil
		if registered {
			for name := range p.Slots.Templates() {
				p.Resolve(ctx, name)
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
	}
}

// KeepAlive sends heartbeats until stop is called. It covers a driver that is adopting sandboxes, which on a busy
// node can take longer than the cluster waits. It gives up after five minutes, since that driver is probably stuck.
func (p *Presence) KeepAlive(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	var beats sync.WaitGroup
	beats.Go(func() {
		for clock.Sleep(ctx, ledger.HeartbeatEvery) == nil {
			_ = p.Ledger.Nodes.Heartbeat(ctx, p.NodeID) // if the node is unknown or lost, Run registers it again
		}
	})
	return func() {
		cancel()
		beats.Wait()
	}
}

func (p *Presence) register(ctx context.Context, addr string) error {
	// First, so that no allocator is ever shown a lease that the cluster has given up.
	if err := p.endStaleLeases(ctx); err != nil {
		return err
	}
	if err := call(ctx, func(ctx context.Context) error { return p.Ledger.Nodes.Register(ctx, p.NodeID, addr) }); err != nil {
		return err
	}
	// Again, because the registration may have waited for the node's leases to be given up.
	if err := p.endStaleLeases(ctx); err != nil {
		return err
	}
	return p.reclaimPools(ctx)
}

// endStaleLeases ends the leases that Consul no longer places here. It takes longer with more leases, so
// it has no deadline of its own: the ledger gives one to each batch of reads.
func (p *Presence) endStaleLeases(ctx context.Context) error {
	leases := p.Leases.Live()
	ids := make([]string, len(leases))
	for i, l := range leases {
		ids[i] = l.ID
	}
	records, err := p.Ledger.Leases.GetMany(ctx, ids)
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

// reclaimPools claims the names of the node's pools again. It closes the slots of a pool whose name another job took meanwhile.
func (p *Presence) reclaimPools(ctx context.Context) error {
	p.claiming.Lock()
	defer p.claiming.Unlock()
	for pool, job := range p.pools() {
		err := p.claim(ctx, pool, job)
		if err == nil {
			continue
		} else if !errors.Is(err, ledger.ErrPoolTaken) {
			return err
		}
		for _, s := range p.Slots.Running() {
			if s.Pool.Name == pool {
				s.Log.Announce("Stopping the slot: %v", err)
				p.Slots.Close(s, 0)
			}
		}
	}
	return nil
}

// pools returns the job of each pool that has a running slot.
func (p *Presence) pools() map[string]slots.Job {
	pools := map[string]slots.Job{}
	for _, s := range p.Slots.Running() {
		pools[s.Pool.Name] = s.Job
	}
	return pools
}

func (p *Presence) claim(ctx context.Context, pool string, job slots.Job) error {
	return call(ctx, func(ctx context.Context) error {
		return p.Ledger.Pools.Claim(ctx, pool, job.Namespace, job.ID, p.NodeID)
	})
}

// ClaimPool makes sure that a pool's name belongs to job, and calls addSlot before the name can be released again.
// The error wraps ledger.ErrPoolTaken if another job has the name, and ErrRetry if Consul did not answer.
func (p *Presence) ClaimPool(ctx context.Context, pool string, job slots.Job, addSlot func() error) error {
	p.claiming.Lock()
	defer p.claiming.Unlock()
	if owner, claimed := p.pools()[pool]; !claimed || owner != job {
		if err := p.claim(ctx, pool, job); errors.Is(err, ledger.ErrPoolTaken) {
			return err
		} else if err != nil {
			return fmt.Errorf("%w: %w", ErrRetry, err)
		}
	}
	if err := addSlot(); err != nil {
		return errors.Join(err, p.releaseLocked(ctx, pool))
	}
	return nil
}

// ReleasePool gives up the node's claim to a pool's name, unless the node still has a running slot of it.
func (p *Presence) ReleasePool(ctx context.Context, pool string) error {
	p.claiming.Lock()
	defer p.claiming.Unlock()
	return p.releaseLocked(ctx, pool)
}

func (p *Presence) releaseLocked(ctx context.Context, pool string) error {
	if _, running := p.pools()[pool]; running {
		return nil
	}
	return call(ctx, func(ctx context.Context) error { return p.Ledger.Pools.Release(ctx, pool, p.NodeID) })
}

// Resolve looks a template's name up, so that slots keep warm what it points at now. Run repeats a lookup that fails.
func (p *Presence) Resolve(ctx context.Context, name slots.Template) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if digest, err := p.Ledger.Templates.Digest(ctx, name.Tenant, name.Name); err == nil {
		p.Slots.SetDigest(name, digest)
	} else if errors.Is(err, ledger.ErrNotFound) {
		p.Slots.SetDigest(name, "")
	}
}
