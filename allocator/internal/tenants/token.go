package tenants

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// secretBytes are random, so a hash of them needs neither salt nor stretching.
const secretBytes = 20

var errUnknown = api.Errorf(api.CodeUnauthorized, "the token is not valid for this cluster; it may have been revoked")

// Caller is whom a call is made for.
type Caller struct {
	Tenant string
	// Token is the id of a stored token. It is empty for the operator's, and where a front lets a call
	// in by a rule of its own. Such a caller has every scope that its tenant can have.
	Token string
}

func hashOf(digits string) string {
	sum := sha256.Sum256([]byte(digits))
	return hex.EncodeToString(sum[:])
}

// find looks again before it gives up on a token, which another allocator may have made just now.
func (d *Directory) find(ctx context.Context, in func(*view) *token) (*token, error) {
	t := in(d.view.Load())
	if t == nil {
		v, err := d.catchUp(ctx)
		if err != nil {
			// The cause names Consul's address, and this caller is not yet authenticated.
			return nil, api.Errorf(api.CodeUnavailable, "this allocator does not know the token, and cannot reach Consul to look it up; try again")
		}
		t = in(v)
		if t == nil {
			return nil, errUnknown
		}
	}
	if t.Expired() {
		return nil, api.Errorf(api.CodeUnauthorized, "the token expired at %s; ask the operator for a new one", t.ExpiresAt.Format(time.RFC3339))
	}
	return t, nil
}

// Identify returns the caller whose token has these hex digits, or fails with unauthorized.
func (d *Directory) Identify(ctx context.Context, digits string) (Caller, error) {
	hash := hashOf(digits)
	t, err := d.find(ctx, func(v *view) *token { return v.byHash[hash] })
	if err != nil {
		return Caller{}, err
	}
	return Caller{t.Tenant, t.ID}, nil
}

// Allow fails with unauthorized or forbidden unless the caller has a scope at present. The context that it
// returns ends with the caller's token.
func (d *Directory) Allow(ctx context.Context, c Caller, scope api.Scope) (life context.Context, _ error) {
	life, scopes := context.Background(), api.Scopes()
	if c.Token != "" {
		t, err := d.find(ctx, func(v *view) *token { return v.byID[c.Token] })
		if err != nil {
			return nil, err
		}
		life, scopes = t.life, t.Scopes
	}
	switch {
	case scope == api.ScopeAdmin && c.Tenant != api.DefaultTenant:
		return nil, api.Errorf(api.CodeForbidden, "this call concerns all tenants, so it needs a token of the tenant %q with the scope admin", api.DefaultTenant)
	case !slices.Contains(scopes, scope):
		return nil, api.Errorf(api.CodeForbidden, "this call needs the scope %s, and the token has only %v; ask the operator for another", scope, scopes)
	}
	return life, nil
}

// Callers returns all who can use a tenant's leases, as far as this allocator knows.
func (d *Directory) Callers(tenant string) []Caller {
	callers := []Caller{{Tenant: tenant}}
	for _, t := range d.view.Load().byID {
		if t.Tenant == tenant && !t.Expired() && slices.Contains(t.Scopes, api.ScopeLeases) {
			callers = append(callers, Caller{tenant, t.ID})
		}
	}
	return callers
}

// Tokens lists a tenant's tokens, or all of them if tenant is empty, oldest first.
func (d *Directory) Tokens(ctx context.Context, tenant string) ([]api.Token, error) {
	v, err := d.read(ctx)
	if _, exists := v.quotas[tenant]; err == nil && tenant != "" && !exists {
		err = noSuchTenant(tenant)
	}
	tokens := []api.Token{}
	for _, t := range v.byID {
		if tenant == "" || t.Tenant == tenant {
			tokens = append(tokens, t.Token)
		}
	}
	slices.SortFunc(tokens, func(a, b api.Token) int { return strings.Compare(a.ID, b.ID) })
	return tokens, err
}

// CreateToken makes a token for a valid request, and clears away its tenant's expired ones.
func (d *Directory) CreateToken(ctx context.Context, request api.TokenRequest) (api.Token, error) {
	others, err := d.Tokens(ctx, request.Tenant)
	if err != nil {
		return api.Token{}, err
	}
	count := 0
	for _, other := range others {
		if !other.Expired() {
			count++
		} else if err := d.ledger.Tenants.DeleteToken(ctx, other); err != nil {
			return api.Token{}, err
		}
	}
	if count >= api.MaxTokens {
		return api.Token{}, api.Errorf(api.CodeConflict, "tenant %q has %d tokens, which is the limit; revoke some", request.Tenant, count)
	}
	if request.Scopes == nil {
		request.Scopes = []api.Scope{api.ScopeLeases, api.ScopeTemplates}
	}
	t := api.Token{ID: api.NewID(), Tenant: request.Tenant, Name: request.Name, CreatedAt: time.Now().UTC()}
	t.Scopes = slices.DeleteFunc(api.Scopes(), func(s api.Scope) bool { return s != api.ScopeRead && !slices.Contains(request.Scopes, s) })
	if request.TTLSeconds != nil {
		t.ExpiresAt = new(t.CreatedAt.Add(api.Duration(request.TTLSeconds, 0)))
	}
	secret := make([]byte, secretBytes)
	rand.Read(secret)
	digits := hex.EncodeToString(secret)
	if err = d.wrote(ctx, d.ledger.Tenants.AddToken(ctx, t, hashOf(digits))); errors.Is(err, ledger.ErrNotFound) {
		err = noSuchTenant(t.Tenant)
	}
	t.Secret = "pdk_" + digits
	return t, err
}

// Revoke deletes a token by its id, and cuts its calls.
func (d *Directory) Revoke(ctx context.Context, id string) error {
	v, err := d.read(ctx)
	if err != nil {
		return err
	}
	t := v.byID[id]
	if t == nil {
		// What was sent may be the token itself, so it is not repeated.
		return api.Errorf(api.CodeNotFound, "no token has this id; 'paddock token list' shows the ids")
	}
	return d.wrote(ctx, d.ledger.Tenants.DeleteToken(ctx, t.Token))
}
