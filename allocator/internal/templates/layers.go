package templates

import (
	"context"
	"errors"
	"io"
	"math"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/store"
)

// All tenants share the store, so a digest is no proof of anything. A tenant has a layer if it has lately
// uploaded, pulled or built it, or if one of its templates has it.

// Layer looks a tenant's layer up, and spares it from collection for as long as a new one would be.
func (c *Catalog) Layer(ctx context.Context, tenant, digest string) (api.Layer, error) {
	if err := c.checkLayer(digest); err != nil {
		return api.Layer{}, err
	}
	layer, err := image.FindLayer(ctx, c.config.Store, digest)
	has := false
	if err == nil {
		has, err = c.has(ctx, tenant, layer)
	}
	if errors.Is(err, store.ErrNotFound) || err == nil && !has {
		return api.Layer{}, api.Errorf(api.CodeNotFound, "the store has no layer %s; upload it with PUT /v1/layers/{digest}", digest)
	}
	return api.Layer(layer), err
}

// has says whether a layer that is in the store is the tenant's.
func (c *Catalog) has(ctx context.Context, tenant string, layer image.Layer) (bool, error) {
	record, err := c.ledger.Layers.Get(ctx, tenant, layer.Digest)
	switch {
	case errors.Is(err, ledger.ErrNotFound):
		sizes, err := c.layersOf(ctx, tenant)
		if _, has := sizes[layer.Digest]; !has || err != nil {
			return false, err
		}
	case err != nil:
		return false, err
	case time.Since(record.UsedAt) < c.config.MinAge/100:
		return true, nil
	}
	return true, c.ledger.Layers.Put(ctx, tenant, record.Loose, api.Layer(layer))
}

// own notes that a tenant has layers which a template is about to account for.
func (c *Catalog) own(ctx context.Context, tenant string, layers ...image.Layer) error {
	owned := make([]api.Layer, len(layers))
	for i, layer := range layers {
		owned[i] = api.Layer(layer)
	}
	return c.ledger.Layers.Put(ctx, tenant, false, owned...)
}

// PutLayer stores a tar, plain or compressed, whose uncompressed bytes must have the digest.
func (c *Catalog) PutLayer(ctx context.Context, tenant, digest string, tar io.Reader) (api.Layer, error) {
	if err := c.checkLayer(digest); err != nil {
		return api.Layer{}, err
	}
	layer, err := c.AddLayer(ctx, tenant, tar)
	if err == nil && layer.Digest != digest {
		return api.Layer{}, api.Errorf(api.CodeInvalid,
			"the uncompressed tar has the digest %s, not %s; did its files change while they were read?", layer.Digest, digest)
	}
	return layer, err
}

// AddLayer is PutLayer for a tar whose digest is not known.
func (c *Catalog) AddLayer(ctx context.Context, tenant string, tar io.Reader) (api.Layer, error) {
	if err := c.config.needStore(); err != nil {
		return api.Layer{}, err
	}
	if err := c.CheckStorage(ctx, tenant); err != nil {
		return api.Layer{}, err
	}
	layer, err := image.PutLayer(ctx, c.config.Store, tar)
	switch {
	case errors.Is(err, image.ErrInvalid):
		return api.Layer{}, api.Errorf(api.CodeInvalid, "the layer is refused: %v", err)
	case errors.Is(err, store.ErrNoSpace):
		return api.Layer{}, storeFull(api.CodeTooLarge, err)
	case err != nil:
		return api.Layer{}, err
	}
	return api.Layer(layer), c.ledger.Layers.Put(ctx, tenant, true, api.Layer(layer))
}

func (c *Catalog) checkLayer(digest string) error {
	if err := api.CheckDigest("layer", digest); err != nil {
		return err
	}
	return c.config.needStore()
}

const (
	// looseFor is how long an upload that no build has used counts as storage. No call can delete one.
	looseFor = time.Hour
	// maxManifests bounds the manifests whose layers are remembered.
	maxManifests = 20_000
)

// manifestCache remembers the layers of manifests, which never change.
type manifestCache struct {
	mu       sync.Mutex
	byDigest map[string][]image.Layer
}

// load returns no layers for a manifest that is lost.
func (s *manifestCache) load(ctx context.Context, from *store.Store, digest string) ([]image.Layer, error) {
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
	if s.byDigest == nil || len(s.byDigest) == maxManifests {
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
	reads.SetLimit(parallelReads)
	for _, record := range records {
		for _, build := range append(record.Earlier, ledger.Earlier{Digest: record.Digest}) {
			reads.Go(func() error {
				layers, err := c.manifests.load(ctx, c.config.Store, build.Digest)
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
	quota, err := c.tenants.Quota(ctx, tenant)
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
