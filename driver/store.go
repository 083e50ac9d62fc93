package driver

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/internal/ledger"
)

const (
	// A store that was the cluster's can stop being so, as when its file system is unmounted.
	storeCheckEvery = 30 * time.Second
	storeRetryEvery = 2 * time.Second
)

// storeCheck is what the node knows of whether its store is the cluster's. It is guarded by the node's mutex.
type storeCheck struct {
	known bool
	// foreign is set while it is not. The node then starts no task and takes no lease; those that it has go on.
	foreign error
	changed chan struct{}
}

// StoreError says why the node refuses its store, or is nil. The channel is closed when that changes.
func (n *Node) StoreError() (changed <-chan struct{}, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.store.changed, n.store.foreign
}

func (n *Node) watchStore() {
	for {
		wait := storeRetryEvery
		if n.checkStore(n.ctx) == nil {
			wait = storeCheckEvery
		}
		select {
		case <-n.ctx.Done():
			return
		case <-time.After(wait):
		}
	}
}

// checkStore leaves the last verdict standing while Consul or the store is down.
func (n *Node) checkStore(ctx context.Context) error {
	err := n.callConsul(ctx, func(ctx context.Context) error { return n.ledger.Store.Check(ctx, n.blobs, n.cfg.Store) })
	if err != nil && !errors.Is(err, ledger.ErrOtherStore) {
		n.log.Debug("the store could not be checked", "error", err)
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.store.known = true; (err == nil) != (n.store.foreign == nil) {
		if n.store.foreign = err; err != nil {
			n.log.Error("the node takes no work", "error", err)
		}
		close(n.store.changed)
		n.store.changed = make(chan struct{})
		n.changedLocked()
	}
	return err
}

// requireStore refuses a task on a node whose store is not the cluster's.
func (n *Node) requireStore(ctx context.Context) error {
	n.mu.Lock()
	sound := n.store.known && n.store.foreign == nil
	n.mu.Unlock()
	if !sound {
		_ = n.checkStore(ctx) // its verdict is read below
	}
	if _, err := n.StoreError(); err != nil {
		return fmt.Errorf("%w: store: %w", ErrRetry, err)
	}
	return nil
}
