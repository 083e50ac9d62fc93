package snapshots

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/snapshot"
	"github.com/paddock-rl/paddock/internal/store"
)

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
