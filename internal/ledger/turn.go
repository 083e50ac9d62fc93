package ledger

import (
	"context"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/paddock-rl/paddock/api"
)

// Turn asks the other allocators to leave free slots for the groups that wait at one of them, and
// tells the elected one how many slots are waited for there.
type Turn struct {
	Version   int    `json:"version"`
	Tenant    string `json:"tenant"`
	Allocator string `json:"allocator"`
	// Since gives, by pool, when the group at the head of the queue arrived.
	Since map[string]time.Time `json:"since"`
	// Demand has the elastic pools for which requests wait.
	Demand map[string]Demand `json:"demand,omitempty"`
	// Until is when the request lapses, should its allocator die.
	Until time.Time `json:"until"`
}

// Demand counts the slots of a pool that are waited for at one allocator, and those that it saw leased at that moment.
type Demand struct {
	Waiting int `json:"waiting"`
	Leased  int `json:"leased"`
}

// Empty says whether the Turn names no pool.
func (t Turn) Empty() bool { return len(t.Since) == 0 && len(t.Demand) == 0 }

// Turns lets allocators tell each other what waits in their queues.
type Turns struct{ kv *client }

// Set replaces an allocator's Turn. One that names no pool is deleted.
func (t *Turns) Set(ctx context.Context, turn Turn) error {
	turn.Version, turn.Tenant = Version, api.DefaultTenant
	return update(ctx, t.kv, keyOf(turnsDir, turn.Allocator), func(old stored[Turn]) (*consul.KVTxnOp, error) {
		if turn.Empty() {
			return remove(old), nil
		}
		return put(old.key, old.index, turn), nil
	})
}

// List lists every allocator's Turn. It blocks as Nodes.List does.
func (t *Turns) List(ctx context.Context, after uint64) (turns []Turn, index uint64, err error) {
	return follow[Turn](ctx, t.kv, turnsDir, after)
}
