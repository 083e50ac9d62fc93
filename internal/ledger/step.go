package ledger

import (
	"context"
	"time"

	consul "github.com/hashicorp/consul/api"
)

const stepsDir = root + "steps/"

// Step is an entry of the cache of build steps.
type Step struct {
	Version int    `json:"version"`
	Tenant  string `json:"tenant"`
	// Digest is that of the manifest that the step led to.
	Digest string    `json:"digest"`
	UsedAt time.Time `json:"used_at"`
}

// Step returns the entry for a step's key, or ErrNotFound.
func (bs *Builds) Step(ctx context.Context, tenant, key string) (Step, error) {
	return find[Step](ctx, bs.kv, keyOf(stepsDir, tenant, key), "step "+key)
}

// SetStep writes an entry, as used now.
func (bs *Builds) SetStep(ctx context.Context, tenant, key, digest string) error {
	return update(ctx, bs.kv, keyOf(stepsDir, tenant, key), func(old stored[Step]) (*consul.KVTxnOp, error) {
		return put(old.key, old.index, Step{Version: Version, Tenant: tenant, Digest: digest, UsedAt: time.Now().UTC()}), nil
	})
}

// AgeSteps deletes the entries that were last used before cutoff, and calls each for the others.
func (bs *Builds) AgeSteps(ctx context.Context, cutoff time.Time, each func(Step)) error {
	return scan(ctx, bs.kv, stepsDir, func(record stored[Step]) error {
		if record.value.UsedAt.Before(cutoff) {
			// One that was used just now has changed, and stays.
			if gone, err := bs.kv.write(ctx, remove(record)); gone || err != nil {
				return err
			}
		}
		each(record.value)
		return nil
	})
}
