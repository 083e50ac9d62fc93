package ledger

import (
	"cmp"
	"context"
	"fmt"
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

// Elastic is a pool that grows and shrinks, as its job describes it. The record keeps the pool known,
// and its name taken, while it has no slot.
type Elastic struct {
	Version int `json:"version"`
	// Tenant is also the job's namespace.
	Tenant    string          `json:"tenant"`
	Name      string          `json:"name"`
	Job       string          `json:"job"`
	Template  string          `json:"template"`
	Shape     api.Shape       `json:"shape"`
	NodeClass string          `json:"node_class,omitempty"`
	GPUs      int             `json:"gpus,omitempty"`
	Scaling   api.PoolScaling `json:"scaling"`
}

// SetElastic writes a pool's record. It returns ErrPoolTaken if another job has the name.
func (ps *Pools) SetElastic(ctx context.Context, pool Elastic) error {
	pool.Version = Version
	for {
		claim, old, err := ps.checkOwner(ctx, pool.Name, pool.Tenant, pool.Job)
		if err != nil || old.value == pool {
			return err
		}
		// The claim is written too: it may name an earlier job, and a node that is claiming must notice.
		owner := Pool{Version: Version, Tenant: pool.Tenant, Name: pool.Name, Namespace: pool.Tenant, Job: pool.Job, Nodes: claim.value.Nodes}
		if ok, err := ps.kv.write(ctx, put(claim.key, claim.index, owner), put(old.key, old.index, pool)); ok || err != nil {
			return err
		}
	}
}

// RemoveElastic deletes a pool's record, unless it has passed to another job.
func (ps *Pools) RemoveElastic(ctx context.Context, pool Elastic) error {
	return update(ctx, ps.kv, keyOf(elasticDir, pool.Name), func(old stored[Elastic]) (*consul.KVTxnOp, error) {
		if old.value.Tenant != pool.Tenant || old.value.Job != pool.Job {
			return nil, nil
		}
		return remove(old), nil
	})
}

// ListElastic lists the records. It blocks as Nodes.List does.
func (ps *Pools) ListElastic(ctx context.Context, after uint64) (pools []Elastic, index uint64, err error) {
	return follow[Elastic](ctx, ps.kv, elasticDir, after)
}

// checkOwner reads both records that can give a pool's name to a job, and fails if either has another.
func (ps *Pools) checkOwner(ctx context.Context, pool, namespace, job string) (claim stored[Pool], elastic stored[Elastic], err error) {
	if claim, err = get[Pool](ctx, ps.kv, keyOf(poolsDir, pool)); err != nil {
		return claim, elastic, err
	}
	if elastic, err = get[Elastic](ctx, ps.kv, keyOf(elasticDir, pool)); err != nil {
		return claim, elastic, err
	}
	ownerNamespace, owner := namespace, job
	if len(claim.value.Nodes) > 0 {
		ownerNamespace, owner = claim.value.Namespace, claim.value.Job
	} else if elastic.exists() {
		ownerNamespace, owner = elastic.value.Tenant, elastic.value.Job
	}
	if ownerNamespace != namespace || owner != job {
		err = fmt.Errorf("%w: pool %q belongs to job %q in namespace %q; stop that job or choose another name",
			ErrPoolTaken, pool, owner, ownerNamespace)
	}
	return claim, elastic, err
}
