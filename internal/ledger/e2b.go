package ledger

import (
	"context"
	"time"

	consul "github.com/hashicorp/consul/api"
)

// E2B's clients build a template over many calls, which may each reach another allocator.
const (
	e2bBuildsDir = root + "e2b/builds/"
	e2bFilesDir  = root + "e2b/files/"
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
	// Log only grows, since clients count their way through it.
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

// E2BFiles says which layer a client uploaded under a hash of its own making.
type E2BFiles struct {
	Version   int       `json:"version"`
	Tenant    string    `json:"tenant"`
	Digest    string    `json:"digest"`
	UpdatedAt time.Time `json:"updated_at"`
}

// E2BBuild returns the record of a build, or ErrNotFound.
func (l *Ledger) E2BBuild(ctx context.Context, tenant, id string) (E2BBuild, error) {
	return find[E2BBuild](ctx, l, keyOf(e2bBuildsDir, tenant, id), "build "+id)
}

// SetE2BBuild writes a build's record if its status is still from, which is empty for a new one.
// It reports whether it did.
func (l *Ledger) SetE2BBuild(ctx context.Context, from string, build E2BBuild) (written bool, err error) {
	build.Version, build.UpdatedAt = Version, time.Now().UTC()
	err = update(ctx, l, keyOf(e2bBuildsDir, build.Tenant, build.ID), func(old stored[E2BBuild]) (*consul.KVTxnOp, error) {
		if written = old.value.Status == from; !written {
			return nil, nil
		}
		return put(old.key, old.index, build), nil
	})
	return written && err == nil, err
}

// E2BFiles returns the record of a hash, or ErrNotFound.
func (l *Ledger) E2BFiles(ctx context.Context, tenant, hash string) (E2BFiles, error) {
	return find[E2BFiles](ctx, l, keyOf(e2bFilesDir, tenant, hash), "files "+hash)
}

// SetE2BFiles points a hash at a layer.
func (l *Ledger) SetE2BFiles(ctx context.Context, tenant, hash, digest string) error {
	return update(ctx, l, keyOf(e2bFilesDir, tenant, hash), func(old stored[E2BFiles]) (*consul.KVTxnOp, error) {
		return put(old.key, old.index, E2BFiles{Version: Version, Tenant: tenant, Digest: digest, UpdatedAt: time.Now().UTC()}), nil
	})
}

// SweepE2B deletes the records of both kinds that were last written before cutoff.
func (l *Ledger) SweepE2B(ctx context.Context, cutoff time.Time) error {
	type dated struct {
		UpdatedAt time.Time `json:"updated_at"`
	}
	return removeIf(ctx, l, root+"e2b/", func(record dated) bool { return record.UpdatedAt.Before(cutoff) })
}
