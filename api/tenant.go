package api

import (
	"cmp"
	"context"
	"regexp"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/internal/routes"
)

// MaxTokens is how many tokens a tenant can have at once.
const MaxTokens = 256

// maxTokenTTL keeps an expiry within what a time.Duration holds.
const maxTokenTTL = 10 * 365 * 24 * time.Hour

// Scope is a kind of call that a token may make.
type Scope string

// The scopes.
const (
	// ScopeRead lists and describes, and reaches nothing inside a sandbox. Every token has it.
	ScopeRead Scope = "read"
	// ScopeLeases is for leases and all that is in them, snapshots and volumes.
	ScopeLeases Scope = "leases"
	// ScopeTemplates builds and deletes templates.
	ScopeTemplates Scope = "templates"
	// ScopeAdmin is for the whole cluster: tenants, tokens and the store. Only DefaultTenant's tokens can have it.
	ScopeAdmin Scope = "admin"
)

// Scopes returns every scope.
func Scopes() []Scope { return []Scope{ScopeRead, ScopeLeases, ScopeTemplates, ScopeAdmin} }

// Quota limits a tenant. A nil field is no limit.
type Quota struct {
	Leases       *int64 `json:"leases,omitempty"`
	StorageBytes *int64 `json:"storage_bytes,omitempty"`
	Volumes      *int64 `json:"volumes,omitempty"`
}

// Used is what counts against a Quota.
type Used struct {
	Leases       int64 `json:"leases"`
	StorageBytes int64 `json:"storage_bytes"`
	Volumes      int64 `json:"volumes"`
}

// Tenant owns leases, snapshots, templates, volumes and tokens, and the pools in the Nomad namespace of its name.
type Tenant struct {
	Name  string `json:"name"`
	Quota Quota  `json:"quota"`
	// Used is given only where one tenant is read.
	Used *Used `json:"used,omitempty"`
}

// TenantList is the reply of GET /v1/tenants.
type TenantList struct {
	Tenants []Tenant `json:"tenants"`
}

// TenantRequest makes a tenant, or replaces its quota.
type TenantRequest struct {
	Quota Quota `json:"quota,omitzero"`
}

// ShareRequest gives a tenant one of DefaultTenant's templates, under the same name.
type ShareRequest struct {
	Template string `json:"template"`
}

// Token describes a token.
type Token struct {
	ID        string    `json:"id"`
	Tenant    string    `json:"tenant"`
	Name      string    `json:"name,omitempty"`
	Scopes    []Scope   `json:"scopes"`
	CreatedAt time.Time `json:"created_at"`
	// ExpiresAt is nil for a token that lasts until it is revoked.
	ExpiresAt *time.Time `json:"expires_at"`
	// Secret is what a caller sends. Only the reply that makes the token has it.
	Secret string `json:"secret,omitempty"`
}

// Expired says whether the token's time is over.
func (t Token) Expired() bool { return t.ExpiresAt != nil && !time.Now().Before(*t.ExpiresAt) }

// TokenList is the reply of GET /v1/tokens.
type TokenList struct {
	Tokens []Token `json:"tokens"`
}

// TokenRequest makes a token.
type TokenRequest struct {
	Tenant string `json:"tenant"`
	// Name is a reminder of what it is for.
	Name string `json:"name,omitempty"`
	// Scopes are by default leases and templates.
	Scopes     []Scope  `json:"scopes,omitempty"`
	TTLSeconds *float64 `json:"ttl_seconds,omitempty"`
}

// Nomad's rule for the name of a namespace.
var tenantPattern = regexp.MustCompile(`^[a-zA-Z0-9-]{1,128}$`)

// CheckTenant returns an *Error unless name can be a tenant's.
func CheckTenant(name string) error {
	if !tenantPattern.MatchString(name) {
		return Errorf(CodeInvalid, "the tenant's name %.60q must be 1 to 128 letters, digits and hyphens, since it is also a Nomad namespace", name)
	}
	return nil
}

// Validate returns an *Error if a limit is negative.
func (r TenantRequest) Validate() error {
	check := func(field string, limit *int64) error {
		if limit != nil && *limit < 0 {
			return Errorf(CodeInvalid, "quota.%s must be 0 or more, not %d; leave it out for no limit", field, *limit)
		}
		return nil
	}
	return cmp.Or(check("leases", r.Quota.Leases), check("storage_bytes", r.Quota.StorageBytes), check("volumes", r.Quota.Volumes))
}

// Validate returns an *Error unless Template is a name, or name@digest.
func (r ShareRequest) Validate() error {
	_, _, err := SplitTemplate(r.Template)
	return err
}

// Validate returns an *Error that names the first bad field.
func (r TokenRequest) Validate() error {
	if err := CheckTenant(r.Tenant); err != nil {
		return err
	}
	if r.Name != "" {
		if err := CheckName("name", r.Name); err != nil {
			return err
		}
	}
	if r.Scopes != nil && len(r.Scopes) == 0 {
		return Errorf(CodeInvalid, "scopes is empty; give some of %v, or leave it out for leases and templates", Scopes())
	}
	for _, scope := range r.Scopes {
		if !slices.Contains(Scopes(), scope) {
			return Errorf(CodeInvalid, "scopes: %.40q is not one of %v", scope, Scopes())
		}
		if scope == ScopeAdmin && r.Tenant != DefaultTenant {
			return Errorf(CodeInvalid, "scopes: admin reaches every tenant, so only a token of the tenant %q can have it", DefaultTenant)
		}
	}
	if ttl := r.TTLSeconds; ttl != nil && (*ttl <= 0 || *ttl > maxTokenTTL.Seconds()) {
		return Errorf(CodeInvalid, "ttl_seconds must be above 0 and at most %.0f, not %g; leave it out for no expiry", maxTokenTTL.Seconds(), *ttl)
	}
	return nil
}

// OwnTenant describes the tenant of the client's token. The other calls on tenants and tokens need ScopeAdmin.
func (c *Client) OwnTenant(ctx context.Context) (Tenant, error) {
	return fetch[Tenant](ctx, c, to(routes.GetOwnTenant))
}

// Tenant describes a tenant, with what it uses.
func (c *Client) Tenant(ctx context.Context, name string) (Tenant, error) {
	return fetch[Tenant](ctx, c, to(routes.GetTenant, name))
}

// Tenants lists the tenants by name.
func (c *Client) Tenants(ctx context.Context) ([]Tenant, error) {
	list, err := fetch[TenantList](ctx, c, to(routes.ListTenants))
	return list.Tenants, err
}

// PutTenant makes a tenant, or replaces its quota.
func (c *Client) PutTenant(ctx context.Context, name string, quota Quota) (Tenant, error) {
	return fetch[Tenant](ctx, c, to(routes.PutTenant, name).withJSON(TenantRequest{Quota: quota}))
}

// DeleteTenant deletes a tenant with its tokens, templates and snapshots. It fails with conflict while that has leases or volumes.
func (c *Client) DeleteTenant(ctx context.Context, name string) error {
	return c.do(ctx, to(routes.DeleteTenant, name))
}

// ShareTemplate gives a tenant the present build of one of DefaultTenant's templates.
func (c *Client) ShareTemplate(ctx context.Context, tenant, template string) (Template, error) {
	return fetch[Template](ctx, c, to(routes.ShareTemplate, tenant).withJSON(ShareRequest{Template: template}))
}

// CreateToken makes a token. Nothing can show its Secret again, so the call is not repeated once it may have arrived.
func (c *Client) CreateToken(ctx context.Context, req TokenRequest) (Token, error) {
	return fetch[Token](ctx, c, to(routes.CreateToken).withJSON(req))
}

// Tokens lists a tenant's tokens, or all of them if tenant is empty, oldest first.
func (c *Client) Tokens(ctx context.Context, tenant string) ([]Token, error) {
	list, err := fetch[TokenList](ctx, c, to(routes.ListTokens).withQuery(optional("tenant", tenant)))
	return list.Tokens, err
}

// RevokeToken revokes a token by its id. An unknown id is not_found.
func (c *Client) RevokeToken(ctx context.Context, id string) error {
	return c.do(ctx, to(routes.RevokeToken, id))
}
