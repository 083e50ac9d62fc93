package api

import (
	"context"
	"net/http"
	"net/url"
)

// OwnTenant describes the tenant of the client's token. The other calls in this file need ScopeAdmin.
func (c *Client) OwnTenant(ctx context.Context) (Tenant, error) {
	return fetch[Tenant](ctx, c, call{method: http.MethodGet, path: []string{"tenant"}})
}

// Tenant describes a tenant, with what it uses.
func (c *Client) Tenant(ctx context.Context, name string) (Tenant, error) {
	return fetch[Tenant](ctx, c, call{method: http.MethodGet, path: []string{"tenants", name}})
}

// Tenants lists the tenants by name.
func (c *Client) Tenants(ctx context.Context) ([]Tenant, error) {
	list, err := fetch[TenantList](ctx, c, call{method: http.MethodGet, path: []string{"tenants"}})
	return list.Tenants, err
}

// PutTenant makes a tenant, or replaces its quota.
func (c *Client) PutTenant(ctx context.Context, name string, quota Quota) (Tenant, error) {
	return fetch[Tenant](ctx, c, call{method: http.MethodPut, path: []string{"tenants", name}, json: TenantRequest{Quota: quota}})
}

// DeleteTenant deletes a tenant with its tokens, templates and snapshots. It fails with conflict while that has leases or volumes.
func (c *Client) DeleteTenant(ctx context.Context, name string) error {
	return c.do(ctx, call{method: http.MethodDelete, path: []string{"tenants", name}})
}

// ShareTemplate gives a tenant the present build of one of DefaultTenant's templates.
func (c *Client) ShareTemplate(ctx context.Context, tenant, template string) (Template, error) {
	return fetch[Template](ctx, c, call{
		method: http.MethodPost, path: []string{"tenants", tenant, "templates"}, json: ShareRequest{Template: template},
	})
}

// CreateToken makes a token. Nothing can show its Secret again, so the call is not repeated once it may have arrived.
func (c *Client) CreateToken(ctx context.Context, req TokenRequest) (Token, error) {
	return fetch[Token](ctx, c, call{method: http.MethodPost, path: []string{"tokens"}, json: req, once: true})
}

// Tokens lists a tenant's tokens, or all of them if tenant is empty, oldest first.
func (c *Client) Tokens(ctx context.Context, tenant string) ([]Token, error) {
	query := url.Values{}
	if tenant != "" {
		query.Set("tenant", tenant)
	}
	list, err := fetch[TokenList](ctx, c, call{method: http.MethodGet, path: []string{"tokens"}, query: query})
	return list.Tokens, err
}

// RevokeToken revokes a token by its id. An unknown id is not_found.
func (c *Client) RevokeToken(ctx context.Context, id string) error {
	return c.do(ctx, call{method: http.MethodDelete, path: []string{"tokens", id}})
}
