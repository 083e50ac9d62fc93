package ledger

import (
	"cmp"
	"context"
	"slices"

	consul "github.com/hashicorp/consul/api"

	"github.com/paddock-rl/paddock/api"
)

// Pool says which job owns a pool's name. The record outlives the job.
type Pool struct {
	Version   int    `json:"version"`
	Tenant    string `json:"tenant"`
	Name      string `json:"name"`
	Namespace string `json:"namespace"`
	Job       string `json:"job"`
	// Nodes lists the nodes that claim the name.
	Nodes []string `json:"nodes"`
}

// Pools says which job owns each pool's name, and describes the elastic pools.
type Pools struct{ kv *client }

// Claim records that a node runs slots of a pool for a job. It returns ErrPoolTaken while any
// node claims the name for another job, or another job's elastic pool has it.
func (ps *Pools) Claim(ctx context.Context, pool, namespace, job, nodeID string) error {
	for {
		old, _, err := ps.checkOwner(ctx, pool, namespace, job)
		if err != nil || slices.Contains(old.value.Nodes, nodeID) {
			return err
		}
		ok, err := ps.kv.write(ctx, put(old.key, old.index, Pool{
			Version: Version, Tenant: cmp.Or(namespace, api.DefaultTenant), Name: pool,
			Namespace: namespace, Job: job, Nodes: append(old.value.Nodes, nodeID),
		}))
		if ok || err != nil {
			return err
		}
	}
}

// Release withdraws a node's claim, if it has one.
func (ps *Pools) Release(ctx context.Context, pool, nodeID string) error {
	return update(ctx, ps.kv, keyOf(poolsDir, pool), func(old stored[Pool]) (*consul.KVTxnOp, error) {
		p := old.value
		i := slices.Index(p.Nodes, nodeID)
		if i < 0 {
			return nil, nil
		}
		p.Nodes = slices.Delete(p.Nodes, i, i+1)
		return put(old.key, old.index, p), nil
	})
}

// List lists every pool that was ever claimed.
func (ps *Pools) List(ctx context.Context) ([]Pool, error) {
	var pools []Pool
	err := scan(ctx, ps.kv, poolsDir, func(record stored[Pool]) error {
		pools = append(pools, record.value)
		return nil
	})
	return pools, err
}
