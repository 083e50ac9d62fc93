// Package templates builds templates, keeps their names, and collects what none of them needs.
//
// Catalog has the names and layers of each tenant, Builder makes new templates, Prefetcher has nodes fetch them
// ahead of their leases, and Collector frees the store. Errors meant for callers are of type *api.Error.
package templates

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/store"
)

// parallelReads bounds the reads of Consul or the store that one request makes at once.
const parallelReads = 8

// Config is the operator's settings for templates.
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

	// PollEvery is how often a build at another allocator is looked at.
	PollEvery time.Duration
	// AbandonAfter is how long a build goes on with nobody waiting, so that a caller can come back.
	AbandonAfter time.Duration
	// RememberFailure is how long leases of an image get its last failure without a new try.
	RememberFailure time.Duration
	// LeaseTTL is how long a build's lease outlives its allocator.
	LeaseTTL time.Duration
}

// WithDefaults returns c with a default for each number that is zero.
func (c Config) WithDefaults() Config {
	c.Parallel = cmp.Or(c.Parallel, 8)
	c.BuildTimeout = cmp.Or(c.BuildTimeout, 2*time.Hour)
	c.KeepUnused = cmp.Or(c.KeepUnused, 7*24*time.Hour)
	c.MinAge = cmp.Or(c.MinAge, 6*time.Hour)
	c.CollectEvery = cmp.Or(c.CollectEvery, time.Hour)
	c.PollEvery = cmp.Or(c.PollEvery, 250*time.Millisecond)
	c.AbandonAfter = cmp.Or(c.AbandonAfter, 10*time.Second)
	c.RememberFailure = cmp.Or(c.RememberFailure, 30*time.Second)
	c.LeaseTTL = cmp.Or(c.LeaseTTL, 30*time.Second)
	return c
}

func (c Config) needStore() error {
	if c.Store == nil {
		return api.Errorf(api.CodeUnsatisfiable, "this allocator has no store for templates; the operator must give it --store")
	}
	return nil
}

// stale says whether a use should be written down again. Not every use is, to spare Consul.
func (c Config) stale(usedAt time.Time) bool {
	return time.Since(usedAt) > c.KeepUnused/100
}

// Catalog is the templates and layers of every tenant. It is safe for concurrent use.
type Catalog struct {
	config    Config
	ledger    *ledger.Ledger
	tenants   *tenants.Directory
	manifests manifestCache
}

// NewCatalog returns a Catalog without making any call.
func NewCatalog(config Config, records *ledger.Ledger, directory *tenants.Directory) *Catalog {
	return &Catalog{config: config, ledger: records, tenants: directory}
}

// Resolve returns the name and the digest of "name" or "name@digest". A digest can be pinned only
// if the tenant's name points at it or did before, since the store is shared by all tenants.
func (c *Catalog) Resolve(ctx context.Context, tenant, ref string) (name, digest string, err error) {
	record, err := c.find(ctx, tenant, ref)
	return record.Name, record.Digest, err
}

// find returns the record of ref. For an earlier digest, that says nothing of its build.
func (c *Catalog) find(ctx context.Context, tenant, ref string) (ledger.Template, error) {
	name, pinned, err := api.SplitTemplate(ref)
	if err != nil {
		return ledger.Template{}, err
	}
	record, err := c.ledger.Templates.Get(ctx, tenant, name)
	if errors.Is(err, ledger.ErrNotFound) {
		return ledger.Template{}, noSuchTemplate(name)
	}
	if err != nil || pinned == "" || pinned == record.Digest {
		return record, err
	}
	i := slices.IndexFunc(record.Earlier, func(e ledger.Earlier) bool { return e.Digest == pinned })
	if i < 0 {
		return ledger.Template{}, api.Errorf(api.CodeNotFound,
			"template %q never had the digest %s, or that went unused for too long; it is now %s", name, pinned, record.Digest)
	}
	if c.config.stale(record.Earlier[i].UsedAt) {
		err = c.ledger.Templates.UseEarlier(ctx, tenant, name, pinned)
	}
	return ledger.Template{Name: name, Digest: pinned, Source: "an earlier build"}, err
}

func noSuchTemplate(name string) error {
	return api.Errorf(api.CodeNotFound, "there is no template %q", name)
}

// Inspect describes "name" or "name@digest" in full.
func (c *Catalog) Inspect(ctx context.Context, tenant, ref string) (api.Template, error) {
	if err := c.config.needStore(); err != nil {
		return api.Template{}, err
	}
	record, err := c.find(ctx, tenant, ref)
	if err != nil {
		return api.Template{}, err
	}
	m, err := c.load(ctx, record)
	return describe(record, m), err
}

func (c *Catalog) load(ctx context.Context, record ledger.Template) (image.Manifest, error) {
	m, err := image.Load(ctx, c.config.Store, record.Digest)
	if err != nil {
		return m, explain(fmt.Errorf("template %q: %w", record.Name, err))
	}
	return m, nil
}

// List returns one page of a tenant's templates, without their layers and configuration.
func (c *Catalog) List(ctx context.Context, tenant string, page ledger.Page) (api.TemplateList, error) {
	records, next, err := c.ledger.Templates.List(ctx, tenant, page)
	list := api.TemplateList{Templates: make([]api.Template, len(records)), Next: next}
	for i, record := range records {
		if record.Size == 0 && c.config.Store != nil {
			// The record of the dev cluster's base has no size. If it cannot be read it is listed all the same, so that it can be deleted.
			m, _ := c.load(ctx, record)
			record.Size = sizeOf(m)
		}
		list.Templates[i] = summarize(record)
	}
	return list, err
}

// name completes and writes the record of a template that has proved usable.
func (c *Catalog) name(ctx context.Context, record ledger.Template) (api.Template, error) {
	m, err := c.load(ctx, record)
	if err != nil {
		return api.Template{}, err
	}
	if err := c.own(ctx, record.Tenant, m.Layers...); err != nil {
		return api.Template{}, err
	}
	record.Size, record.BuiltAt = sizeOf(m), time.Now().UTC()
	return describe(record, m), c.ledger.Templates.Put(ctx, record)
}

// Share points a tenant's name at the same build as another's, whatever its quota.
func (c *Catalog) Share(ctx context.Context, from, ref, to string) (api.Template, error) {
	if err := c.config.needStore(); err != nil {
		return api.Template{}, err
	}
	record, err := c.find(ctx, from, ref)
	if err != nil {
		return api.Template{}, err
	}
	// Its source may name what the tenant was not given.
	return c.name(ctx, ledger.Template{Tenant: to, Name: record.Name, Digest: record.Digest, Source: "shared by the operator"})
}

// Delete removes a name. Leases of it go on, and keep its blobs until they end.
func (c *Catalog) Delete(ctx context.Context, tenant, name string) error {
	if err := api.CheckName("template", name); err != nil {
		return err
	}
	err := c.ledger.Templates.Delete(ctx, tenant, name)
	if errors.Is(err, ledger.ErrNotFound) {
		return noSuchTemplate(name)
	}
	return err
}

func summarize(record ledger.Template) api.Template {
	return api.Template{
		Name: record.Name, Digest: record.Digest, Size: record.Size, BuiltAt: record.BuiltAt,
		Source: cmp.Or(record.Source, "imported into the store"), RequestDigest: record.RequestDigest,
	}
}

func describe(record ledger.Template, m image.Manifest) api.Template {
	t := summarize(record)
	t.Size, t.Start, t.Ready, t.ReadyTimeoutSeconds = sizeOf(m), m.Start, m.Ready, m.ReadyTimeoutSeconds
	t.Config = api.ImageConfig{Env: m.Env, User: m.User, WorkDir: m.WorkDir, Shell: m.Shell, Entrypoint: m.Entrypoint, Cmd: m.Cmd}
	for _, layer := range m.Layers {
		t.Layers = append(t.Layers, api.Layer(layer))
	}
	return t
}

func sizeOf(m image.Manifest) (size int64) {
	for _, layer := range m.Layers {
		size += layer.Size
	}
	return size
}
