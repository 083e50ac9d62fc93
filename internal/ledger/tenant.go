package ledger

import (
	"context"
	"fmt"

	consul "github.com/hashicorp/consul/api"

	"github.com/paddock-rl/paddock/api"
)

// Access is the record of a tenant or, if it has a Token, of one of its tokens.
type Access struct {
	Version int       `json:"version"`
	Tenant  string    `json:"tenant"`
	Quota   api.Quota `json:"quota,omitzero"`
	// Token never has its Secret. Hash is the SHA-256 of that.
	Token *api.Token `json:"token,omitempty"`
	Hash  string     `json:"hash,omitempty"`
}

// Tenants keeps the tenants and their tokens.
type Tenants struct{ kv *client }

// List returns every tenant and token. Unless after is 0, it first waits a while for a change past that index.
func (t *Tenants) List(ctx context.Context, after uint64) (records []Access, index uint64, err error) {
	return follow[Access](ctx, t.kv, accessDir, after)
}

// Put makes a tenant, or replaces its quota.
func (t *Tenants) Put(ctx context.Context, name string, quota api.Quota) error {
	return set(ctx, t.kv, keyOf(tenantsDir, name), Access{Version: Version, Tenant: name, Quota: quota})
}

// Delete deletes a tenant, its tokens, and the records that lead to what it has built or uploaded.
func (t *Tenants) Delete(ctx context.Context, name string) error {
	ops := []*consul.KVTxnOp{{Verb: consul.KVDelete, Key: keyOf(tenantsDir, name)}}
	for _, dir := range []string{tokensDir, templatesDir, layersDir, stepsDir, buildsDir, e2bBuildsDir, e2bFilesDir, keysDir, quotasDir} {
		ops = append(ops, &consul.KVTxnOp{Verb: consul.KVDeleteTree, Key: tenantDir(dir, name)})
	}
	return refusal(t.kv.write(ctx, ops...))
}

// AddToken records a token by its hash. It returns ErrNotFound if its tenant does not exist. The default one always does.
func (t *Tenants) AddToken(ctx context.Context, token api.Token, hash string) error {
	token.Secret = ""
	record := Access{Version: Version, Tenant: token.Tenant, Token: &token, Hash: hash}
	ops := []*consul.KVTxnOp{put(keyOf(tokensDir, token.Tenant, token.ID), 0, record)}
	if token.Tenant != api.DefaultTenant {
		// A get fails the transaction if its key is missing.
		ops = append(ops, &consul.KVTxnOp{Verb: consul.KVGet, Key: keyOf(tenantsDir, token.Tenant)})
	}
	ok, err := t.kv.write(ctx, ops...)
	if err == nil && !ok {
		err = fmt.Errorf("tenant %s: %w", token.Tenant, ErrNotFound)
	}
	return err
}

// DeleteToken deletes a token's record, which may be gone already.
func (t *Tenants) DeleteToken(ctx context.Context, token api.Token) error {
	return refusal(t.kv.write(ctx, &consul.KVTxnOp{Verb: consul.KVDelete, Key: keyOf(tokensDir, token.Tenant, token.ID)}))
}
