package ledger

import (
	"context"
	"slices"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/paddock-rl/paddock/api"
)

// Layer says that a tenant has supplied the bytes of a layer, and so may refer to it by its digest.
type Layer struct {
	Version int       `json:"version"`
	Tenant  string    `json:"tenant"`
	Layer   api.Layer `json:"layer"`
	// Loose marks an upload that no build has used yet.
	Loose  bool      `json:"loose,omitempty"`
	UsedAt time.Time `json:"used_at"`
}

// Layers says which image layers each tenant may refer to.
type Layers struct{ kv *client }

// Get returns a tenant's record of a layer, or ErrNotFound.
func (l *Layers) Get(ctx context.Context, tenant, digest string) (Layer, error) {
	return find[Layer](ctx, l.kv, keyOf(layersDir, tenant, digest), "layer "+digest)
}

// Put writes a tenant's records of layers, as used now.
func (l *Layers) Put(ctx context.Context, tenant string, loose bool, layers ...api.Layer) error {
	for batch := range slices.Chunk(layers, maxOps) {
		ops := make([]*consul.KVTxnOp, len(batch))
		for i, layer := range batch {
			record := Layer{Version: Version, Tenant: tenant, Layer: layer, Loose: loose, UsedAt: time.Now().UTC()}
			ops[i] = put(keyOf(layersDir, tenant, layer.Digest), 0, record)
			ops[i].Verb = consul.KVSet
		}
		if err := refusal(l.kv.write(ctx, ops...)); err != nil {
			return err
		}
	}
	return nil
}

// Each calls each with a tenant's records.
func (l *Layers) Each(ctx context.Context, tenant string, each func(Layer)) error {
	return scan(ctx, l.kv, tenantDir(layersDir, tenant), func(record stored[Layer]) error {
		each(record.value)
		return nil
	})
}

// Sweep deletes the records that were last used before cutoff.
func (l *Layers) Sweep(ctx context.Context, cutoff time.Time) error {
	return removeIf(ctx, l.kv, layersDir, func(record Layer) bool { return record.UsedAt.Before(cutoff) })
}
