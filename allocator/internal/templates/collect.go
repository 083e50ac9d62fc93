package templates

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/snapshot"
	"github.com/paddock-rl/paddock/internal/store"
)

// keepOutcomes is how long the outcome of a build stays in Consul, at least.
const keepOutcomes = time.Hour

// keepE2B is the same for what the E2B front records of a build.
const keepE2B = 24 * time.Hour

// Collector removes from the store the blobs that nothing refers to.
type Collector struct {
	config Config
	ledger *ledger.Ledger
	fleet  *fleet.Fleet
	log    hclog.Logger
	// collecting lets one collection run at a time.
	collecting turns
}

// NewCollector returns a Collector for config.Store.
func NewCollector(config Config, records *ledger.Ledger, nodes *fleet.Fleet, logger hclog.Logger) *Collector {
	return &Collector{config: config, ledger: records, fleet: nodes, log: logger, collecting: make(turns, 1)}
}

// roots is what a collection must spare.
type roots struct {
	blobs map[string]bool
	// templates has manifests whose layers are spared too, each with who needs it. A manifest that
	// only the step cache refers to has nobody, and may be missing.
	templates map[string]string
}

func (c *Collector) cachedSteps(ctx context.Context, r *roots) error {
	return c.ledger.Builds.AgeSteps(ctx, time.Now().Add(-c.config.KeepUnused), func(step ledger.Step) { r.templates[step.Digest] = "" })
}

func (c *Collector) namedTemplates(ctx context.Context, r *roots) error {
	return c.ledger.Templates.Age(ctx, time.Now().Add(-c.config.KeepUnused), func(record ledger.Template) {
		who := fmt.Sprintf("template %q of tenant %q", record.Name, record.Tenant)
		r.templates[record.Digest] = who
		for _, earlier := range record.Earlier {
			r.templates[earlier.Digest] = "an earlier build of " + who
		}
	})
}

func (c *Collector) liveLeases(ctx context.Context, r *roots) error {
	for record, err := range c.ledger.Leases.List(ctx, ledger.Range{Live: true}) {
		if err != nil {
			return err
		}
		r.templates[record.Lease.TemplateDigest] = "lease " + record.Lease.ID
	}
	return nil
}

func (c *Collector) snapshots(ctx context.Context, r *roots) error {
	for record, err := range c.ledger.Snapshots.List(ctx, "") {
		if err != nil {
			return err
		}
		s := record.Snapshot
		r.templates[s.TemplateDigest] = "snapshot " + s.ID
		if !s.Durable {
			continue
		}
		// One whose index is damaged can never be restored, and must not stop all collection.
		blobs, err := snapshot.Blobs(ctx, c.config.Store, s.Digest)
		if err != nil && !errors.Is(err, store.ErrNotFound) && !errors.Is(err, store.ErrCorrupt) {
			return fmt.Errorf("read the index of snapshot %s: %w", s.ID, err)
		}
		for _, blob := range blobs {
			r.blobs[blob] = true
		}
	}
	return nil
}

func (c *Collector) blobsOnNodes(ctx context.Context, r *roots) error {
	blobs, err := c.fleet.BlobsInUse(ctx)
	for _, digest := range blobs {
		r.blobs[digest] = true
	}
	return err
}

// Collect removes the old blobs that nothing refers to. It removes none unless it could read every reference.
func (c *Collector) Collect(ctx context.Context) (api.Collected, error) {
	if err := c.config.needStore(); err != nil {
		return api.Collected{}, err
	}
	if err := c.collecting.take(ctx); err != nil {
		return api.Collected{}, err
	}
	defer c.collecting.giveBack()
	began := time.Now()
	referenced, err := c.referenced(ctx)
	if err != nil {
		return api.Collected{}, fmt.Errorf("nothing was collected, since it is not known what is in use: %w", err)
	}
	// A blob counts as young if it was so when the references were read.
	done, err := c.config.Store.Collect(ctx, referenced, c.config.MinAge+time.Since(began))
	if err == nil {
		err = c.ledger.Builds.SweepOutcomes(ctx, time.Now().Add(-keepOutcomes))
	}
	if err == nil {
		err = c.ledger.E2B.Sweep(ctx, time.Now().Add(-keepE2B))
	}
	if err == nil {
		err = c.ledger.Layers.Sweep(ctx, began.Add(-c.config.MinAge))
	}
	return api.Collected{Blobs: done.Blobs, Bytes: done.Bytes, Temporaries: done.Temporaries, Referenced: len(referenced)}, err
}

func (c *Collector) referenced(ctx context.Context) (map[string]bool, error) {
	r := &roots{blobs: map[string]bool{}, templates: map[string]string{}}
	// A reference passes from a name to a lease and from there to a node, so in this order one that is on its way is not missed.
	for _, add := range []func(context.Context, *roots) error{c.cachedSteps, c.namedTemplates, c.liveLeases, c.snapshots, c.blobsOnNodes} {
		if err := add(ctx, r); err != nil {
			return nil, err
		}
	}
	var adding sync.Mutex
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(parallelReads)
	for digest, who := range r.templates {
		reads.Go(func() error {
			m, err := image.Load(ctx, c.config.Store, digest)
			if who == "" && (errors.Is(err, store.ErrNotFound) || errors.Is(err, store.ErrCorrupt)) {
				return nil
			}
			if err != nil {
				return fmt.Errorf("read the manifest of %s: %w", cmp.Or(who, "a cached step"), err)
			}
			adding.Lock()
			defer adding.Unlock()
			for _, blob := range append(m.Blobs(), digest) {
				r.blobs[blob] = true
			}
			return nil
		})
	}
	return r.blobs, reads.Wait()
}

// Run collects the store now and then until ctx is done. It is a duty of the elected allocator.
func (c *Collector) Run(ctx context.Context) {
	for c.config.Store != nil && clock.Sleep(ctx, c.config.CollectEvery) == nil {
		done, err := c.Collect(ctx)
		if err != nil && ctx.Err() == nil {
			c.log.Warn("cannot collect the store", "error", err)
		} else if done.Blobs > 0 {
			c.log.Info("collected the store", "blobs", done.Blobs, "bytes", done.Bytes)
		}
	}
}
