package ledger

import (
	"context"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	consul "github.com/hashicorp/consul/api"
)

// MaxEarlier is how many earlier digests a name keeps.
const MaxEarlier = 64

// Template is the record of a template's name.
type Template struct {
	Version int    `json:"version"`
	Tenant  string `json:"tenant"`
	Name    string `json:"name"`
	Digest  string `json:"digest"`
	// Size, Source and RequestDigest are empty in a record that SetDigest made.
	Size          int64     `json:"size,omitempty"`
	Source        string    `json:"source,omitempty"`
	RequestDigest string    `json:"request_digest,omitempty"`
	BuiltAt       time.Time `json:"built_at,omitzero"`
	// Earlier has what the name pointed at before, the most recently used first.
	Earlier []Earlier `json:"earlier,omitempty"`
}

// Earlier is a digest that a name no longer points at, but that name@digest can still pin.
type Earlier struct {
	Digest string `json:"digest"`
	// UsedAt is when it was replaced, or pinned since.
	UsedAt time.Time `json:"used_at"`
}

// Templates maps each tenant's template names to digests.
type Templates struct{ kv *client }

// Digest returns the digest that a name stands for, or ErrNotFound.
func (t *Templates) Digest(ctx context.Context, tenant, name string) (digest string, err error) {
	record, err := t.Get(ctx, tenant, name)
	return record.Digest, err
}

// Get returns the record of a name, or ErrNotFound.
func (t *Templates) Get(ctx context.Context, tenant, name string) (Template, error) {
	return find[Template](ctx, t.kv, keyOf(templatesDir, tenant, name), fmt.Sprintf("template %q", name))
}

// SetDigest points a name at a digest. If it points there already, its record stays as it is.
func (t *Templates) SetDigest(ctx context.Context, tenant, name, digest string) error {
	return update(ctx, t.kv, keyOf(templatesDir, tenant, name), func(old stored[Template]) (*consul.KVTxnOp, error) {
		if old.value.Digest == digest {
			return nil, nil
		}
		return replace(old, Template{Tenant: tenant, Name: name, Digest: digest, BuiltAt: time.Now().UTC()}), nil
	})
}

// Put writes the record of a name. It fills in Version and Earlier.
func (t *Templates) Put(ctx context.Context, record Template) error {
	return update(ctx, t.kv, keyOf(templatesDir, record.Tenant, record.Name), func(old stored[Template]) (*consul.KVTxnOp, error) {
		return replace(old, record), nil
	})
}

func replace(old stored[Template], record Template) *consul.KVTxnOp {
	earlier := old.value.Earlier
	if old.exists() {
		earlier = slices.Insert(earlier, 0, Earlier{Digest: old.value.Digest, UsedAt: time.Now().UTC()})
	}
	earlier = slices.DeleteFunc(earlier, func(e Earlier) bool { return e.Digest == record.Digest })
	record.Version, record.Earlier = Version, earlier[:min(len(earlier), MaxEarlier)]
	return put(old.key, old.index, record)
}

// UseEarlier notes that one of a name's earlier digests is still wanted.
func (t *Templates) UseEarlier(ctx context.Context, tenant, name, digest string) error {
	return update(ctx, t.kv, keyOf(templatesDir, tenant, name), func(old stored[Template]) (*consul.KVTxnOp, error) {
		record := old.value
		i := slices.IndexFunc(record.Earlier, func(e Earlier) bool { return e.Digest == digest })
		if i < 0 {
			return nil, nil
		}
		record.Earlier = slices.Insert(slices.Delete(record.Earlier, i, i+1), 0, Earlier{Digest: digest, UsedAt: time.Now().UTC()})
		return put(old.key, old.index, record), nil
	})
}

// Delete removes a name with its earlier digests, or returns ErrNotFound.
func (t *Templates) Delete(ctx context.Context, tenant, name string) error {
	return update(ctx, t.kv, keyOf(templatesDir, tenant, name), func(old stored[Template]) (*consul.KVTxnOp, error) {
		if !old.exists() {
			return nil, fmt.Errorf("template %q: %w", name, ErrNotFound)
		}
		return remove(old), nil
	})
}

// Page selects some of a tenant's templates.
type Page struct {
	// Names must start with Prefix, and sort after After.
	Prefix, After string
	Limit         int
}

// List returns one page in the order of names, and the After of the next if there is one.
func (t *Templates) List(ctx context.Context, tenant string, page Page) (records []Template, next string, err error) {
	dir := tenantDir(templatesDir, tenant)
	keys, err := t.kv.keys(ctx, dir)
	if err != nil {
		return nil, "", err
	}
	var names []string
	for _, key := range keys {
		name, err := url.QueryUnescape(idOf(dir, key))
		if err == nil && name > page.After && strings.HasPrefix(name, page.Prefix) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	if len(names) > page.Limit {
		names, next = names[:page.Limit], names[page.Limit-1]
	}
	err = visit(ctx, t.kv, keysOf(dir, names), func(record stored[Template]) error {
		records = append(records, record.value)
		return nil
	})
	return records, next, err
}

// Age drops the earlier digests that were last used before cutoff, and calls each with what
// remains of every tenant's records.
func (t *Templates) Age(ctx context.Context, cutoff time.Time, each func(Template)) error {
	return scan(ctx, t.kv, templatesDir, func(record stored[Template]) error {
		aged := func(e Earlier) bool { return e.UsedAt.Before(cutoff) }
		if !slices.ContainsFunc(record.value.Earlier, aged) {
			each(record.value)
			return nil
		}
		var kept Template
		err := update(ctx, t.kv, record.key, func(old stored[Template]) (*consul.KVTxnOp, error) {
			kept = old.value
			if !old.exists() {
				return nil, nil
			}
			kept.Earlier = slices.DeleteFunc(kept.Earlier, aged)
			return put(old.key, old.index, kept), nil
		})
		if err == nil && kept.Digest != "" {
			each(kept)
		}
		return err
	})
}
