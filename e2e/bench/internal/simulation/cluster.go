// Package simulation gives a real allocator and a real Consul a pool of simulated nodes, and the load of its callers.
package simulation

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

const (
	// Pool is the name of the simulated nodes' pool.
	Pool = "simulated"
	// template must have a record in Consul.
	template = "base"
	// groupSize is that of the standing leases' groups: one task's samples.
	groupSize = 16
	// leasedPercent of the slots have a standing lease.
	leasedPercent = 90
)

// Config says what to simulate, and against what.
type Config struct {
	// API should make no retries, which would pass a failure off as a slow sample.
	API          *api.Client
	ConsulAddr   string
	NodeCerts    nodeapi.Certs
	SlotsPerNode int
	// RenewEvery is how often each standing lease is renewed.
	RenewEvery time.Duration
}

// Cluster is the simulated nodes and their standing leases. Call one of its methods at a time.
// The first call that fails, in the background too, fails all that follow.
type Cluster struct {
	config  Config
	nodeTLS *tls.Config
	nodes   int

	ctx    context.Context
	cancel context.CancelCauseFunc
	work   sync.WaitGroup
	// ending counts the released leases whose end a node has yet to write to Consul.
	ending           sync.WaitGroup
	renewals, missed atomic.Int64

	standing     []string
	stopRenewing func()
}

// New returns a cluster with no nodes, which lasts until Close or the end of ctx.
func New(ctx context.Context, config Config) (*Cluster, error) {
	nodeTLS, err := config.NodeCerts.Server()
	if err != nil {
		return nil, err
	}
	c := &Cluster{config: config, nodeTLS: nodeTLS, stopRenewing: func() {}}
	c.ctx, c.cancel = context.WithCancelCause(ctx)
	return c, nil
}

// Close stops the nodes as a power cut would: their records stay in Consul.
func (c *Cluster) Close() {
	c.cancel(errors.New("the simulation has ended"))
	c.work.Wait()
	c.ending.Wait()
}

func (c *Cluster) fail(err error) {
	if err != nil {
		c.cancel(err)
	}
}

// Grow adds nodes until the pool has slots, and leases until most of those are taken. It renews those leases from then on.
func (c *Cluster) Grow(slots int) error {
	for ; c.nodes*c.config.SlotsPerNode < slots; c.nodes++ {
		if err := c.startNode(fmt.Sprintf("simulated-%04d", c.nodes)); err != nil {
			c.fail(fmt.Errorf("start a simulated node: %w", err))
			return context.Cause(c.ctx)
		}
	}
	if err := c.awaitSlots(c.nodes * c.config.SlotsPerNode); err != nil {
		return err
	}
	groups := make([][]string, max(slots*leasedPercent/100-len(c.standing), 0)/groupSize)
	err := c.inParallel(len(groups), func(i int) error {
		group, err := c.config.API.CreateGroup(c.ctx, api.GroupRequest{LeaseRequest: request(i), Count: groupSize})
		for _, lease := range group.Leases {
			groups[i] = append(groups[i], lease.ID)
		}
		return err
	})
	if err != nil {
		return err
	}
	c.stopRenewing()
	c.standing = slices.Concat(append(groups, c.standing)...)
	c.stopRenewing = c.renew(c.standing)
	return nil
}

func (c *Cluster) awaitSlots(slots int) error {
	ctx, cancel := context.WithTimeoutCause(c.ctx, 5*time.Minute, fmt.Errorf("the allocator never showed %d slots", slots))
	defer cancel()
	for {
		pools, err := c.config.API.Pools(ctx)
		if err != nil || slices.ContainsFunc(pools, func(p api.Pool) bool { return p.Name == Pool && p.Slots == slots }) {
			return err
		}
		if err := pause(ctx, 25*time.Millisecond); err != nil {
			return err
		}
	}
}

// Standing counts the leases that Grow took.
func (c *Cluster) Standing() int { return len(c.standing) }

// Renewals counts those that have succeeded.
func (c *Cluster) Renewals() int64 { return c.renewals.Load() }

// MissedHeartbeats counts those that timed out. They are the only failures that the cluster goes on after.
func (c *Cluster) MissedHeartbeats() int64 { return c.missed.Load() }

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return context.Cause(ctx)
}
