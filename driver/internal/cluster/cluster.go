// Package cluster is a node's dealings with Consul: its registration and heartbeat, the names of its pools,
// the records of its leases, and the check that its store is the cluster's.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

const (
	// callTimeout bounds one call to Consul, and retryEvery is the pause before a call that must succeed is repeated.
	callTimeout = 5 * time.Second
	retryEvery  = time.Second
	// A store that was the cluster's can stop being so, as when its file system is unmounted.
	storeCheckEvery = 30 * time.Second
	storeRetryEvery = 2 * time.Second
)

// ErrRetry marks an error that may pass, so that Nomad should try again to start the task.
var ErrRetry = errors.New("not for now")

func call(ctx context.Context, f func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return f(ctx)
}

// retry repeats a call until it succeeds or ctx is done.
func retry(ctx context.Context, f func(context.Context) error) error {
	for call(ctx, f) != nil {
		if err := clock.Sleep(ctx, retryEvery); err != nil {
			return err
		}
	}
	return nil
}

// Records reads and writes the records of the node's grants and leases.
type Records struct{ Ledger *ledger.Ledger }

// Settle reports whether a grant was committed. If it was not, it never will be.
func (r Records) Settle(ctx context.Context, grant string, group bool) (committed bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return r.Ledger.Grants.Settle(ctx, grant, group)
}

// RecordArrival records that a resumed lease runs on this node. It fails only when ctx is done.
func (r Records) RecordArrival(ctx context.Context, l *lease.Lease) error {
	return retry(ctx, func(ctx context.Context) error {
		if err := r.Ledger.Leases.Arrived(ctx, l.ID, l.Epoch); !errors.Is(err, ledger.ErrMoved) {
			return err
		}
		return nil
	})
}

// RecordEnd records how a lease ended. It fails only when ctx is done.
func (r Records) RecordEnd(ctx context.Context, l *lease.Lease) error {
	return retry(ctx, func(ctx context.Context) error { return r.Ledger.Leases.End(ctx, l.Epoch, l.View()) })
}

// StoreCheck knows whether the node's store is the cluster's. While it is not, the node starts no task and takes
// no lease, and those that it has go on. It is safe for concurrent use.
type StoreCheck struct {
	compare func(context.Context) error
	notify  func()
	log     hclog.Logger

	mu      sync.Mutex
	known   bool
	foreign error
	changed chan struct{}
}

// NewStoreCheck returns a check that calls notify when its answer changes.
// compare must return ledger.ErrOtherStore for a store that is not the cluster's.
func NewStoreCheck(compare func(context.Context) error, notify func(), logger hclog.Logger) *StoreCheck {
	return &StoreCheck{compare: compare, notify: notify, log: logger, changed: make(chan struct{})}
}

// Err says why the node refuses its store, or is nil. The channel is closed when that changes.
func (c *StoreCheck) Err() (changed <-chan struct{}, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.changed, c.foreign
}

// Run repeats the check until ctx is done.
func (c *StoreCheck) Run(ctx context.Context) {
	for {
		wait := storeRetryEvery
		if c.check(ctx) == nil {
			wait = storeCheckEvery
		}
		if clock.Sleep(ctx, wait) != nil {
			return
		}
	}
}

// check leaves the last answer standing while Consul or the store is down.
func (c *StoreCheck) check(ctx context.Context) error {
	err := call(ctx, c.compare)
	if err != nil && !errors.Is(err, ledger.ErrOtherStore) {
		c.log.Debug("the store could not be checked", "error", err)
		return err
	}
	c.mu.Lock()
	c.known = true
	if (err == nil) == (c.foreign == nil) {
		c.mu.Unlock()
		return err
	}
	close(c.changed)
	c.foreign, c.changed = err, make(chan struct{})
	c.mu.Unlock()
	if err != nil {
		c.log.Error("the node takes no work", "error", err)
	}
	c.notify()
	return err
}

// Require returns an error that wraps ErrRetry if the store is not the cluster's. It checks first, unless the store is known to be.
func (c *StoreCheck) Require(ctx context.Context) error {
	c.mu.Lock()
	sound := c.known && c.foreign == nil
	c.mu.Unlock()
	if !sound {
		_ = c.check(ctx) // its answer is read below
	}
	if _, err := c.Err(); err != nil {
		return fmt.Errorf("%w: store: %w", ErrRetry, err)
	}
	return nil
}
