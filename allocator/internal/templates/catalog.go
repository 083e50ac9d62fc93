// Package templates builds templates, keeps their names, and collects what none of them needs.
//
// It knows nothing of the HTTP API's server. Errors meant for callers are of type *api.Error.
package templates

import (
	"cmp"
	"context"
	"net/http"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/store"
)

// The defaults of the settings that an operator can change.
const (
	DefaultParallel     = 8
	DefaultBuildTimeout = 2 * time.Hour
	DefaultKeepUnused   = 7 * 24 * time.Hour
	DefaultMinAge       = 6 * time.Hour
	DefaultCollectEvery = time.Hour
)

// Config is the operator's say over templates. Numbers that are zero take their defaults.
type Config struct {
	// Store must come with Registries. Without the two, names can be leased but nothing is built.
	Store      *store.Store
	Registries *source.Registries
	// BuildPool is the pool in which steps run. Without it, only builds that need no sandbox succeed.
	BuildPool string

	// Parallel bounds the builds that may need a sandbox, and separately those that do not.
	Parallel     int
	BuildTimeout time.Duration
	// KeepUnused is how long a cached step, or a name's earlier digest, outlasts its last use.
	KeepUnused time.Duration
	// MinAge is how long a blob is spared that nothing refers to. It must exceed BuildTimeout.
	MinAge       time.Duration
	CollectEvery time.Duration

	// PollEvery is how often a build at another allocator is looked at: 250 ms.
	PollEvery time.Duration
	// AbandonAfter is how long a build goes on with nobody waiting, so that a caller can come back: 10 s.
	AbandonAfter time.Duration
	// RememberFailure is how long leases of an image get its last failure without a new try: 30 s.
	RememberFailure time.Duration
	// LeaseTTL is how long a build's lease outlives its allocator: 30 s.
	LeaseTTL time.Duration
}

// Cluster is what a Catalog needs of the nodes.
type Cluster interface {
	// CheckBuildPool refuses a pool that does not exist, or that has secrets.
	CheckBuildPool(ctx context.Context, pool string) error
	// Lease leases a template that may have no name yet, on a slot with no secrets. The transport
	// carries the calls under the lease's path to its node.
	Lease(ctx context.Context, tenant, digest string, request api.LeaseRequest) (api.Lease, http.RoundTripper, error)
	// CheckPool refuses a pool that the tenant does not have.
	CheckPool(ctx context.Context, tenant, pool string) error
	// Prefetch tells nodes of a pool to fetch templates.
	Prefetch(ctx context.Context, pool string, digests []string) error
	// Quota returns a tenant's quota.
	Quota(ctx context.Context, tenant string) (api.Quota, error)
	// InUse returns the blobs that nodes depend on, and fails unless every node has answered.
	InUse(ctx context.Context) ([]string, error)
}

// Catalog is the templates of every tenant. It is safe for concurrent use.
type Catalog struct {
	config   Config
	ledger   *ledger.Ledger
	cluster  Cluster
	log      hclog.Logger
	importer *source.Importer
	stacks   stacks

	// Pulls have turns of their own, so that a lease's image does not wait for long Dockerfiles.
	stepTurns, pullTurns turns
	collecting           turns

	// ctx ends at Close, which then waits for work.
	ctx  context.Context
	stop context.CancelFunc
	work sync.WaitGroup

	mu      sync.Mutex
	flights map[flightID]*flight
	backlog backlog
}

// New returns a Catalog without making any call.
func New(config Config, records *ledger.Ledger, cluster Cluster, log hclog.Logger) *Catalog {
	config.Parallel = cmp.Or(config.Parallel, DefaultParallel)
	config.BuildTimeout = cmp.Or(config.BuildTimeout, DefaultBuildTimeout)
	config.KeepUnused = cmp.Or(config.KeepUnused, DefaultKeepUnused)
	config.MinAge = cmp.Or(config.MinAge, DefaultMinAge)
	config.CollectEvery = cmp.Or(config.CollectEvery, DefaultCollectEvery)
	config.PollEvery = cmp.Or(config.PollEvery, 250*time.Millisecond)
	config.AbandonAfter = cmp.Or(config.AbandonAfter, 10*time.Second)
	config.RememberFailure = cmp.Or(config.RememberFailure, 30*time.Second)
	config.LeaseTTL = cmp.Or(config.LeaseTTL, 30*time.Second)
	c := &Catalog{
		config: config, ledger: records, cluster: cluster, log: log, importer: source.NewImporter(config.Store),
		stepTurns: make(turns, config.Parallel), pullTurns: make(turns, config.Parallel), collecting: make(turns, 1),
		flights: map[flightID]*flight{}, backlog: backlog{queued: map[wish]bool{}},
	}
	c.ctx, c.stop = context.WithCancel(context.Background())
	return c
}

// Close ends the builds that run here and releases their leases. Allocators that await one take it over.
func (c *Catalog) Close() {
	c.mu.Lock()
	c.stop() // Work starts only under the lock, and not after this.
	c.mu.Unlock()
	c.work.Wait()
}

func (c *Catalog) needStore() error {
	if c.config.Store == nil {
		return api.Errorf(api.CodeUnsatisfiable, "this allocator has no store for templates; the operator must give it --store")
	}
	return nil
}

// stale says whether a use should be written down again. Not every use is, to spare Consul.
func (c *Catalog) stale(usedAt time.Time) bool {
	return time.Since(usedAt) > c.config.KeepUnused/100
}

// turns bounds how many do something at once.
type turns chan struct{}

func (t turns) take(ctx context.Context) error {
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (t turns) giveBack() { <-t }
