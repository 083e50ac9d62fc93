// Package snapshots keeps the snapshots of a node's leases: their files on the node and in the store, and
// their records in Consul. The record decides: a local copy without one is dropped.
package snapshots

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/snapshot"
	"github.com/paddock-rl/paddock/internal/store"
)

const (
	reconcileEvery = 10 * time.Second
	// durableEvery is how often a node asks whether another's snapshot has reached the store.
	durableEvery = 50 * time.Millisecond
	retryEvery   = time.Second
)

// ErrUnusable marks a snapshot that no attempt will restore.
var ErrUnusable = errors.New("the snapshot cannot be restored")

// Cache is safe for concurrent use.
type Cache struct {
	files  *snapshot.Cache
	ledger *ledger.Ledger
	nodeID string
	log    hclog.Logger

	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup

	mu sync.Mutex
	// drafts are local snapshots that have no record yet, and must not be dropped for that.
	drafts map[string]bool
}

// Open returns a Cache that takes over files.
func Open(files *snapshot.Cache, records *ledger.Ledger, nodeID string, logger hclog.Logger) *Cache {
	c := &Cache{files: files, ledger: records, nodeID: nodeID, log: logger, drafts: map[string]bool{}}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	opened, kept := time.Now(), files.IDs()
	c.workers.Go(func() {
		for c.disownMissing(opened, kept) != nil && clock.Sleep(c.ctx, reconcileEvery) == nil {
			c.log.Debug("Consul has yet to hear which snapshots this node has lost")
		}
		for c.ctx.Err() == nil {
			if err := c.reconcile(); err != nil && c.ctx.Err() == nil {
				c.log.Warn("the node's snapshots could not be checked against their records", "error", err)
			}
			_ = clock.Sleep(c.ctx, reconcileEvery) // the loop's condition sees it
		}
	})
	return c
}

// Close ends all uploads. The next Cache finishes them.
func (c *Cache) Close() {
	c.cancel()
	c.files.Close()
	c.workers.Wait()
}

// InUse lists the blobs that are being written or read.
func (c *Cache) InUse() []string { return c.files.InUse() }

// Drop removes the local copy of a durable snapshot that is unlikely to be needed here.
func (c *Cache) Drop(id string) { c.files.Drop(id) }

// Find returns a tenant's snapshot by its id or name.
func (c *Cache) Find(ctx context.Context, tenant, ref string) (nodeapi.Snapshot, error) {
	found, err := c.ledger.Snapshots.Find(ctx, tenant, ref)
	if errors.Is(err, ledger.ErrNotFound) {
		err = api.NoSuchSnapshot(ref)
	}
	return found, err
}

// Acquire pins a snapshot's files on this node. One that another node is still uploading is waited for.
func (c *Cache) Acquire(ctx context.Context, id string) (*snapshot.Local, error) {
	local, err := c.files.Acquire(ctx, id, "")
	if !errors.Is(err, store.ErrNotFound) {
		return local, err
	}
	digest, err := c.awaitDurable(ctx, id)
	if err != nil {
		return nil, err
	}
	local, err = c.files.Acquire(ctx, id, digest)
	if errors.Is(err, store.ErrNotFound) || errors.Is(err, store.ErrCorrupt) {
		return nil, fmt.Errorf("%w: the store has lost part of snapshot %s: %w", ErrUnusable, id, err)
	}
	return local, err
}

// AwaitDurable returns once a recorded snapshot is durable. It uploads it if this node has it.
func (c *Cache) AwaitDurable(ctx context.Context, id string) error {
	_, err := c.awaitDurable(ctx, id)
	return err
}

func (c *Cache) awaitDurable(ctx context.Context, id string) (digest string, err error) {
	for {
		record, err := c.ledger.Snapshots.Get(ctx, id)
		if errors.Is(err, ledger.ErrNotFound) {
			return "", fmt.Errorf("%w: snapshot %s has been deleted", ErrUnusable, id)
		} else if err != nil || record.Snapshot.Durable {
			return record.Snapshot.Digest, err
		}
		lost, err := c.ledger.Nodes.Lost(ctx, record.Snapshot.NodeID)
		if err == nil && record.Snapshot.NodeID == c.nodeID {
			if err = c.publish(ctx, id); errors.Is(err, store.ErrNotFound) {
				lost = true
			} else if err == nil {
				continue
			}
		}
		if lost {
			return "", fmt.Errorf("%w: snapshot %s was lost with its node before it reached the store", ErrUnusable, id)
		}
		if err = errors.Join(err, clock.Sleep(ctx, durableEvery)); err != nil {
			return "", err
		}
	}
}

func (c *Cache) publish(ctx context.Context, id string) error {
	stored, err := c.files.Upload(ctx, id)
	if err != nil {
		return fmt.Errorf("writing snapshot %s to the store: %w", id, err)
	}
	return c.ledger.Snapshots.MarkDurable(ctx, id, stored.Digest, stored.Bytes)
}

// disownMissing gives up the snapshots that a reboot took before they were uploaded, so that no other
// node waits for them.
func (c *Cache) disownMissing(opened time.Time, kept []string) error {
	for record, err := range c.ledger.Snapshots.List(c.ctx, "") {
		if one := record.Snapshot; err == nil && one.NodeID == c.nodeID && !one.Durable &&
			one.CreatedAt.Before(opened) && !slices.Contains(kept, one.ID) {
			err = c.ledger.Snapshots.Disown(c.ctx, one.ID)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// reconcile drops the local copies that have no record, and uploads those that should be durable by now.
func (c *Cache) reconcile() error {
	// In this order: a snapshot that is listed and is no draft has had its record written.
	ids := c.files.IDs()
	c.mu.Lock()
	var settled []string
	for _, id := range ids {
		if !c.drafts[id] {
			settled = append(settled, id)
		}
	}
	c.mu.Unlock()
	records, err := c.ledger.Snapshots.GetMany(c.ctx, settled)
	if err != nil {
		return err
	}
	for _, id := range settled {
		if record, ok := records[id]; !ok {
			c.files.Drop(id)
		} else if !record.Snapshot.Durable && time.Since(record.Snapshot.CreatedAt) > reconcileEvery {
			err = errors.Join(err, c.publish(c.ctx, id))
		}
	}
	return err
}

// Pause takes a lease off this node in Consul. While Consul is down it keeps trying, since an attempt
// that got no answer may have worked. A nil error means that the lease is no longer this node's.
func (c *Cache) Pause(ctx context.Context, epoch uint64, view api.Lease, saved nodeapi.Saved) error {
	for {
		switch err := c.ledger.Leases.Pause(ctx, epoch, view, saved); {
		case err == nil || errors.Is(err, ledger.ErrMoved):
			return nil
		case errors.Is(err, ledger.ErrNotFound):
			return err
		}
		if err := clock.Sleep(ctx, retryEvery); err != nil {
			return err
		}
	}
}

// Checkpoint records where a lease goes on if this node is lost.
func (c *Cache) Checkpoint(ctx context.Context, id string, epoch uint64, saved nodeapi.Saved) error {
	return c.ledger.Leases.Checkpoint(ctx, id, epoch, saved)
}

// Narrow records the egress list that a rollback of a lease must not exceed.
func (c *Cache) Narrow(ctx context.Context, id string, epoch uint64, allow []string) error {
	return c.ledger.Leases.Narrow(ctx, id, epoch, nodeapi.Narrowed{Allow: allow, At: time.Now().UTC()})
}

// Draft is a snapshot on the node's disk that has no record yet. Its holder must call Close.
type Draft struct {
	nodeapi.Snapshot

	cache    *Cache
	tenant   string
	local    *snapshot.Local
	recorded bool
}

// Take makes a draft of what write puts into an empty directory.
func (c *Cache) Take(tenant string, about nodeapi.Snapshot, write func(dir string) error) (*Draft, error) {
	about.NodeID = c.nodeID
	d := &Draft{Snapshot: about, cache: c, tenant: tenant}
	c.mu.Lock()
	c.drafts[d.ID] = true
	c.mu.Unlock()
	var err error
	if d.local, err = c.files.Take(d.ID, write); err != nil {
		d.recorded = true // there is nothing to drop
		d.Close()
		return nil, noSpace(err, "the node's disk")
	}
	return d, nil
}

func noSpace(err error, where string) error {
	if errors.Is(err, store.ErrNoSpace) {
		return fmt.Errorf("%s has no room for the snapshot: %w", where, err)
	}
	return err
}

// Store writes the draft to the store, and then records it as durable.
func (d *Draft) Store(ctx context.Context) error {
	stored, err := d.cache.files.Upload(ctx, d.ID)
	if err != nil {
		return fmt.Errorf("writing the snapshot to the store: %w", noSpace(err, "it"))
	}
	d.Digest, d.Bytes, d.Durable = stored.Digest, stored.Bytes, true
	return d.record(ctx, 0)
}

// StoreLater records the draft at once, keeps it for at least keep, and starts its upload after delay.
func (d *Draft) StoreLater(ctx context.Context, keep, delay time.Duration) error {
	if err := d.record(ctx, keep); err != nil {
		return err
	}
	c := d.cache
	c.workers.Go(func() {
		if clock.Sleep(c.ctx, delay) == nil {
			_ = c.publish(c.ctx, d.ID) // reconcile tries again, and says why it failed
		}
	})
	return nil
}

func (d *Draft) record(ctx context.Context, keep time.Duration) error {
	err := d.cache.ledger.Snapshots.Add(ctx, d.tenant, d.Snapshot, keep)
	if errors.Is(err, ledger.ErrNameTaken) {
		return api.Errorf(api.CodeConflict, "name %q: %v; delete that first", d.Name, err)
	}
	// After any other error the record may exist. If it does not, reconcile drops the files.
	d.recorded = true
	return err
}

// Close lets go of the draft, and drops its files unless it was recorded.
func (d *Draft) Close() {
	c := d.cache
	if d.local != nil {
		d.local.Release()
	}
	if !d.recorded {
		c.files.Drop(d.ID)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.drafts, d.ID)
}
