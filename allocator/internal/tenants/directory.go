// Package tenants knows the cluster's tenants, their quotas and their tokens.
//
// Every allocator keeps all of them in memory and follows their changes in Consul, so a known token costs
// no call and outlasts an outage. Errors meant for callers are of type *api.Error.
package tenants

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// readGap spaces the reads of Consul that unknown tokens cause, however many there are.
const readGap = 250 * time.Millisecond

// Directory is one allocator's view of tenants and tokens. It is safe for concurrent use.
type Directory struct {
	ledger *ledger.Ledger
	view   atomic.Pointer[view]
	// changing is held to replace the view.
	changing sync.Mutex

	// turn is held for a read that callers share, and guards last.
	turn chan struct{}
	last struct {
		began, ended time.Time
		err          error
	}
}

// view never changes. Its index is 0 until Consul has answered.
type view struct {
	index        uint64
	quotas       map[string]api.Quota
	byID, byHash map[string]*token
}

type token struct {
	api.Token
	// life ends when the token expires or is revoked.
	life context.Context
	end  context.CancelFunc
}

// New returns a Directory without calling Consul. Its owner must call Run.
func New(records *ledger.Ledger) *Directory {
	d := &Directory{ledger: records, turn: make(chan struct{}, 1)}
	d.view.Store(&view{quotas: map[string]api.Quota{api.DefaultTenant: {}}})
	return d
}

// Run follows the changes in Consul until ctx is done. It pauses between queries, since Consul wakes one on an
// empty directory at every write beside it.
func (d *Directory) Run(ctx context.Context, runner loop.Runner) {
	var index uint64
	runner.Repeat(ctx, "follow tenants and tokens", func() (err error) {
		if index, err = d.follow(ctx, index); err != nil {
			return err
		}
		return clock.Sleep(ctx, runner.RetryEvery)
	})
}

// follow waits a while for a change in Consul past the index after, takes it in, and returns the next index.
func (d *Directory) follow(ctx context.Context, after uint64) (uint64, error) {
	known := d.view.Load().index
	records, index, err := d.ledger.Tenants.List(ctx, after)
	if err != nil {
		return 0, err
	}
	d.changing.Lock()
	defer d.changing.Unlock()
	// A reply is passed over only for a later one that came meanwhile. The index falls when Consul is restored from a backup.
	if present := d.view.Load().index; index > present || index < known {
		d.replace(records, index)
	}
	return index, nil
}

// replace needs d.changing.
func (d *Directory) replace(records []ledger.Access, index uint64) {
	old := d.view.Load()
	next := &view{index: index, quotas: map[string]api.Quota{api.DefaultTenant: {}}, byID: map[string]*token{}, byHash: map[string]*token{}}
	for _, record := range records {
		if record.Token == nil {
			next.quotas[record.Tenant] = record.Quota
			continue
		}
		t := old.byID[record.Token.ID]
		if t == nil {
			t = &token{Token: *record.Token}
			if t.ExpiresAt == nil {
				t.life, t.end = context.WithCancel(context.Background())
			} else {
				t.life, t.end = context.WithDeadline(context.Background(), *t.ExpiresAt)
			}
		}
		next.byID[t.ID], next.byHash[record.Hash] = t, t
	}
	d.view.Store(next)
	for id, t := range old.byID {
		if next.byID[id] == nil {
			t.end()
		}
	}
}

// read returns a view that is no older than the call.
func (d *Directory) read(ctx context.Context) (*view, error) {
	_, err := d.follow(ctx, 0)
	return d.view.Load(), err
}

// catchUp is read for callers that anybody can bring about. Those that wait together share one read.
func (d *Directory) catchUp(ctx context.Context) (*view, error) {
	arrived := time.Now()
	select {
	case d.turn <- struct{}{}:
		defer func() { <-d.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if !d.last.began.After(arrived) {
		if err := clock.Sleep(ctx, time.Until(d.last.ended.Add(readGap))); err != nil {
			return nil, err
		}
		d.last.began = time.Now()
		_, d.last.err = d.read(context.WithoutCancel(ctx))
		d.last.ended = time.Now()
	}
	return d.view.Load(), d.last.err
}

// Quota returns a tenant's quota. It calls Consul only if that has never answered.
func (d *Directory) Quota(ctx context.Context, tenant string) (_ api.Quota, err error) {
	v := d.view.Load()
	if v.index == 0 {
		if v, err = d.catchUp(ctx); err != nil {
			return api.Quota{}, err
		}
	}
	return v.quotas[tenant], nil
}

// Names returns the tenants that this allocator knows, in order.
func (d *Directory) Names() []string { return slices.Sorted(maps.Keys(d.view.Load().quotas)) }

// Alone says whether the default tenant is known to be the only one.
func (d *Directory) Alone(ctx context.Context) bool {
	_, err := d.Quota(ctx, api.DefaultTenant)
	return err == nil && len(d.view.Load().quotas) == 1
}

// List returns the tenants by name.
func (d *Directory) List(ctx context.Context) (all []api.Tenant, _ error) {
	v, err := d.read(ctx)
	for _, name := range slices.Sorted(maps.Keys(v.quotas)) {
		all = append(all, api.Tenant{Name: name, Quota: v.quotas[name]})
	}
	return all, err
}

// Get returns a tenant, or not_found.
func (d *Directory) Get(ctx context.Context, name string) (api.Tenant, error) {
	v, err := d.read(ctx)
	quota, exists := v.quotas[name]
	if err == nil && !exists {
		err = noSuchTenant(name)
	}
	return api.Tenant{Name: name, Quota: quota}, err
}

func noSuchTenant(name string) error {
	return api.Errorf(api.CodeNotFound, "there is no tenant %.128q; 'paddock tenant create' makes one", name)
}

// Put makes a tenant, or replaces its quota.
func (d *Directory) Put(ctx context.Context, name string, quota api.Quota) error {
	if err := api.CheckTenant(name); err != nil {
		return err
	}
	return d.wrote(ctx, d.ledger.Tenants.Put(ctx, name, quota))
}

// Delete removes a tenant with its tokens and templates.
func (d *Directory) Delete(ctx context.Context, name string) error {
	return d.wrote(ctx, d.ledger.Tenants.Delete(ctx, name))
}

// wrote passes on the outcome of a write, once this allocator's own view has it.
func (d *Directory) wrote(ctx context.Context, err error) error {
	if err == nil {
		_, _ = d.read(ctx) // Failing that, Run brings it.
	}
	return err
}
