package templates

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/ledger"
)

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
	if c.stale(record.Earlier[i].UsedAt) {
		err = c.ledger.Templates.UseEarlier(ctx, tenant, name, pinned)
	}
	return ledger.Template{Name: name, Digest: pinned, Source: "an earlier build"}, err
}

func noSuchTemplate(name string) error {
	return api.Errorf(api.CodeNotFound, "there is no template %q", name)
}

// Inspect describes "name" or "name@digest" in full.
func (c *Catalog) Inspect(ctx context.Context, tenant, ref string) (api.Template, error) {
	if err := c.needStore(); err != nil {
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
			// A template that cannot be read is listed all the same, so that it can be found and deleted.
			m, _ := c.load(ctx, record)
			record.Size = sizeOf(m)
		}
		list.Templates[i] = summarize(record)
	}
	return list, err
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
