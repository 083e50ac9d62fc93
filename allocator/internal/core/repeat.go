package core

import (
	"context"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// flights lets one request at a time work for an idempotency key on this allocator.
// Between allocators, the commit decides.
type flights struct {
	mu     sync.Mutex
	active map[ledger.Key]flight
}

type flight struct {
	fingerprint string
	done        chan struct{}
}

func errOtherBody() error {
	return api.Errorf(api.CodeConflict, "this Idempotency-Key was used for a different request; use a new key")
}

// enter waits until no other request here has o's key. The caller must call leave.
func (f *flights) enter(ctx context.Context, o *order) (leave func(), err error) {
	for {
		f.mu.Lock()
		other, busy := f.active[o.key]
		if !busy {
			if f.active == nil {
				f.active = map[ledger.Key]flight{}
			}
			own := flight{o.fingerprint, make(chan struct{})}
			f.active[o.key] = own
			f.mu.Unlock()
			return func() {
				f.mu.Lock()
				defer f.mu.Unlock()
				delete(f.active, o.key)
				close(own.done)
			}, nil
		}
		f.mu.Unlock()
		if other.fingerprint != o.fingerprint {
			return nil, errOtherBody()
		}
		select {
		case <-other.done:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// replay answers a repeat with the present state of the leases that its key led to.
// It returns ledger.ErrNotFound if the key is new.
func (a *Allocator) replay(ctx context.Context, o *order) (api.Group, error) {
	grant, err := a.ledger.Grants.ByKey(ctx, o.key)
	if err != nil {
		return api.Group{}, err
	}
	if grant.Fingerprint != o.fingerprint {
		return api.Group{}, errOtherBody()
	}
	return api.Group{ID: grant.ID, Leases: a.current(ctx, grant.Leases)}, nil
}

// noticeRepeats wakes the requests in the queues whose twins were granted by another allocator.
// One batch of reads for all of them costs Consul less than a blocking query for each.
func (a *Allocator) noticeRepeats(ctx context.Context) {
	a.every(ctx, a.config.RetryEvery, "look up the keys of waiting requests", func() error {
		var waiters []*waiter
		var keys []ledger.Key
		a.fleet.mu.Lock()
		for _, p := range a.fleet.pools {
			for _, w := range p.waiters {
				if w.key.Text != "" {
					waiters, keys = append(waiters, w), append(keys, w.key)
				}
			}
		}
		a.fleet.mu.Unlock()
		used, err := a.ledger.Grants.KeysUsed(ctx, keys)
		for i, isUsed := range used {
			if isUsed {
				signal(waiters[i].repeated)
			}
		}
		return err
	})
}

// checkRepeat returns errRepeat if a request that found no slot has a twin that did. The twin may
// be between its hold and its commit, so slots that are held get a moment to show whose they are.
func (a *Allocator) checkRepeat(ctx context.Context, o *order) error {
	if o.key.Text == "" {
		return nil
	}
	const looks = 20
	for look := 1; ; look++ {
		holding := a.fleet.holding(o.request.Pool)
		used, err := a.ledger.Grants.KeysUsed(ctx, []ledger.Key{o.key})
		if err != nil {
			return err
		}
		if used[0] {
			return errRepeat
		}
		if !holding || look == looks {
			return nil
		}
		if err := clock.Sleep(ctx, time.Second/looks); err != nil {
			return err
		}
	}
}

// holding says whether a node of the pool has more slots taken than leases confirmed.
func (f *fleet) holding(name string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	for m := range f.pool(name).shares {
		taken := 0
		for _, share := range m.status.Pools {
			taken += share.Slots - share.Free - share.Withheld
		}
		if m.up && taken > len(m.live) {
			return true
		}
	}
	return false
}
