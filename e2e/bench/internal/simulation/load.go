package simulation

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
)

const (
	// callers is how many calls are under way at once when a rate is measured.
	callers = 64
	// maxOpen bounds the calls that follow a schedule. One that has to wait is made late, and not left out.
	maxOpen = 512
)

func request(task int) api.LeaseRequest {
	return api.LeaseRequest{Pool: Pool, Labels: map[string]string{"run": "simulation", "task": strconv.Itoa(task)}}
}

// Latencies asks for count leases, one every gap whether or not the last has come, and releases each.
// It returns the time of each grant in milliseconds.
func (c *Cluster) Latencies(count int, gap time.Duration) ([]float64, error) {
	samples := make([]float64, count)
	c.onSchedule(c.ctx, count, gap, func(i int) error {
		began := time.Now()
		lease, err := c.config.API.CreateLease(c.ctx, request(i))
		samples[i] = time.Since(began).Seconds() * 1000
		if err != nil {
			return err
		}
		return c.config.API.Release(c.ctx, lease.ID)
	})
	c.ending.Wait()
	return samples, context.Cause(c.ctx)
}

// Take takes count leases, one a call, as fast as they come.
func (c *Cluster) Take(count int) (ids []string, err error) {
	ids = make([]string, count)
	return ids, c.inParallel(count, func(i int) error {
		lease, err := c.config.API.CreateLease(c.ctx, request(i))
		ids[i] = lease.ID
		return err
	})
}

// Release returns when Consul has the end of each lease.
func (c *Cluster) Release(ids []string) error {
	return c.inParallel(len(ids), func(i int) error { return c.config.API.Release(c.ctx, ids[i]) })
}

// Churn is Take and Release at once: each caller releases its lease before it asks for the next.
func (c *Cluster) Churn(count int) error {
	return c.inParallel(count, func(i int) error {
		lease, err := c.config.API.CreateLease(c.ctx, request(i))
		if err != nil {
			return err
		}
		return c.config.API.Release(c.ctx, lease.ID)
	})
}

// renew goes round ids until stop is called.
func (c *Cluster) renew(ids []string) (stop func()) {
	ctx, stop := context.WithCancel(c.ctx)
	// In the order of their grants, a group's renewals would all use one warm connection.
	order := rand.Perm(len(ids))
	c.work.Go(func() {
		for ctx.Err() == nil && len(ids) > 0 {
			c.onSchedule(ctx, len(ids), c.config.RenewEvery/time.Duration(len(ids)), func(i int) error {
				if _, err := c.config.API.Renew(c.ctx, ids[order[i]], api.RenewRequest{}); err != nil {
					return fmt.Errorf("renew a lease: %w", err)
				}
				c.renewals.Add(1)
				return nil
			})
		}
	})
	return stop
}

func (c *Cluster) onSchedule(ctx context.Context, count int, gap time.Duration, call func(i int) error) {
	var calls errgroup.Group
	calls.SetLimit(maxOpen)
	began := time.Now()
	for i := 0; i < count && pause(ctx, time.Until(began.Add(time.Duration(i+1)*gap))) == nil; i++ {
		calls.Go(func() error {
			c.fail(call(i))
			return nil
		})
	}
	_ = calls.Wait()
}

// inParallel also waits for what the calls left the nodes to write, so that no rate hides a backlog.
func (c *Cluster) inParallel(count int, call func(i int) error) error {
	var next atomic.Int64
	var calls sync.WaitGroup
	for range callers {
		calls.Go(func() {
			for i := int(next.Add(1)) - 1; i < count && c.ctx.Err() == nil; i = int(next.Add(1)) - 1 {
				c.fail(call(i))
			}
		})
	}
	calls.Wait()
	c.ending.Wait()
	return context.Cause(c.ctx)
}
