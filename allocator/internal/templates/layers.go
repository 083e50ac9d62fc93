package templates

import (
	"context"
	"errors"
	"io"
	"time"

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
	if err := c.needStore(); err != nil {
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
	return c.needStore()
}
