package ledger

import (
	"context"
	"time"

	consul "github.com/hashicorp/consul/api"
)

// E2BBuild is what a client may ask about a build.
type E2BBuild struct {
	Version int    `json:"version"`
	Tenant  string `json:"tenant"`
	ID      string `json:"id"`
	// Names are the templates' names that the build is to get.
	Names  []string `json:"names"`
	Status string   `json:"status"`
	// Digest is the template's, once it is ready.
	Digest string `json:"digest,omitempty"`
	// Log only grows, since clients ask for it by offset.
	Log []E2BLine `json:"log,omitempty"`
	// Failure says why the build failed.
	Failure   *E2BLine  `json:"failure,omitempty"`
	UpdatedAt time.Time `json:"updated_at"`
}

// E2BLine is a message about a step of a build.
type E2BLine struct {
	At    time.Time `json:"at"`
	Level string    `json:"level,omitempty"`
	Step  string    `json:"step,omitempty"`
	Text  string    `json:"text"`
}

// E2BFiles says which layer a client uploaded under a hash that the client computed.
type E2BFiles struct {
	Version   int       `json:"version"`
	Tenant    string    `json:"tenant"`
	Digest    string    `json:"digest"`
	UpdatedAt time.Time `json:"updated_at"`
}

// E2B keeps the records of the E2B front, whose clients build a template over many calls that may each reach another allocator.
type E2B struct{ kv *client }

// Build returns the record of a build, or ErrNotFound.
func (e *E2B) Build(ctx context.Context, tenant, id string) (E2BBuild, error) {
	return find[E2BBuild](ctx, e.kv, keyOf(e2bBuildsDir, tenant, id), "build "+id)
}

// SetBuild writes a build's record if its status is still from, which is empty for a new one.
// It reports whether it did.
func (e *E2B) SetBuild(ctx context.Context, from string, build E2BBuild) (written bool, err error) {
	build.Version, build.UpdatedAt = Version, time.Now().UTC()
	err = update(ctx, e.kv, keyOf(e2bBuildsDir, build.Tenant, build.ID), func(old stored[E2BBuild]) (*consul.KVTxnOp, error) {
		written = old.value.Status == from
		if !written {
			return nil, nil
		}
		return put(old.key, old.index, build), nil
	})
	return written && err == nil, err
}

// Files returns the record of a hash, or ErrNotFound.
func (e *E2B) Files(ctx context.Context, tenant, hash string) (E2BFiles, error) {
	return find[E2BFiles](ctx, e.kv, keyOf(e2bFilesDir, tenant, hash), "files "+hash)
}

// SetFiles points a hash at a layer.
func (e *E2B) SetFiles(ctx context.Context, tenant, hash, digest string) error {
	return set(ctx, e.kv, keyOf(e2bFilesDir, tenant, hash), E2BFiles{Version: Version, Tenant: tenant, Digest: digest, UpdatedAt: time.Now().UTC()})
}

// Sweep deletes the records of both kinds that were last written before cutoff.
func (e *E2B) Sweep(ctx context.Context, cutoff time.Time) error {
	type dated struct {
		UpdatedAt time.Time `json:"updated_at"`
	}
	return removeIf(ctx, e.kv, root+"e2b/", func(record dated) bool { return record.UpdatedAt.Before(cutoff) })
}
