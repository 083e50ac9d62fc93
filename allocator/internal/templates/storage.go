package templates

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/store"
)

const (
	// looseFor is how long an upload that no build has used counts as storage. No call can delete one.
	looseFor = time.Hour
	// maxStacks bounds the manifests whose layers are remembered.
	maxStacks = 20_000
)

// stacks remembers the layers of manifests, which never change.
type stacks struct {
	mu       sync.Mutex
	byDigest map[string][]image.Layer
}

// load returns no layers for a manifest that is lost.
func (s *stacks) load(ctx context.Context, from *store.Store, digest string) ([]image.Layer, error) {
	s.mu.Lock()
	layers, known := s.byDigest[digest]
	s.mu.Unlock()
	if known {
		return layers, nil
	}
	m, err := image.Load(ctx, from, digest)
	if errors.Is(err, store.ErrNotFound) || errors.Is(err, store.ErrCorrupt) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byDigest == nil || len(s.byDigest) == maxStacks {
		s.byDigest = map[string][]image.Layer{}
	}
	s.byDigest[digest] = m.Layers
	return m.Layers, nil
}

// layersOf returns the sizes, by digest, of the layers of a tenant's templates and of their earlier builds.
func (c *Catalog) layersOf(ctx context.Context, tenant string) (map[string]int64, error) {
	sizes := map[string]int64{}
	if c.config.Store == nil {
		return sizes, nil
	}
	records, _, err := c.ledger.Templates.List(ctx, tenant, ledger.Page{Limit: math.MaxInt})
	if err != nil {
		return nil, err
	}
	var adding sync.Mutex
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(lookUps)
	for _, record := range records {
		for _, build := range append(record.Earlier, ledger.Earlier{Digest: record.Digest}) {
			reads.Go(func() error {
				layers, err := c.stacks.load(ctx, c.config.Store, build.Digest)
				adding.Lock()
				defer adding.Unlock()
				for _, layer := range layers {
					sizes[layer.Digest] = layer.Size
				}
				return err
			})
		}
	}
	return sizes, reads.Wait()
}

// Storage returns the bytes of a tenant's layers, each counted once, and of its snapshots. It counts them
// as they are before compression and sharing, so the sum says nothing of what other tenants have.
func (c *Catalog) Storage(ctx context.Context, tenant string) (bytes int64, _ error) {
	sizes, err := c.layersOf(ctx, tenant)
	if err != nil {
		return 0, err
	}
	err = c.ledger.Layers.Each(ctx, tenant, func(record ledger.Layer) {
		if record.Loose && time.Since(record.UsedAt) < looseFor {
			sizes[record.Layer.Digest] = record.Layer.Size
		}
	})
	if err != nil {
		return 0, err
	}
	for _, size := range sizes {
		bytes += size
	}
	for record, err := range c.ledger.Snapshots.List(ctx, "") {
		if err != nil {
			return 0, err
		}
		if record.Tenant == tenant && (record.Visible() || record.Snapshot.Hidden) {
			bytes += record.Snapshot.Bytes
		}
	}
	return bytes, nil
}

// CheckStorage fails with quota if a tenant may store nothing more. The size of what is to come is not
// known beforehand, so the write that crosses the quota succeeds.
func (c *Catalog) CheckStorage(ctx context.Context, tenant string) error {
	quota, err := c.cluster.Quota(ctx, tenant)
	if err != nil || quota.StorageBytes == nil {
		return err
	}
	used, err := c.Storage(ctx, tenant)
	if err == nil && used >= *quota.StorageBytes {
		err = api.Errorf(api.CodeQuota,
			"tenant %q stores %d bytes, and may store %d; delete templates or snapshots, release paused leases, or have the operator raise the quota",
			tenant, used, *quota.StorageBytes)
	}
	return err
}

// Share points a tenant's name at the same build as another's, whatever its quota.
func (c *Catalog) Share(ctx context.Context, from, ref, to string) (api.Template, error) {
	if err := c.needStore(); err != nil {
		return api.Template{}, err
	}
	record, err := c.find(ctx, from, ref)
	if err != nil {
		return api.Template{}, err
	}
	// Its source may name what the tenant was not given.
	return c.name(ctx, ledger.Template{Tenant: to, Name: record.Name, Digest: record.Digest, Source: "shared by the operator"})
}
