package httpapi

import (
	"net/http"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/routes"
)

// tenantHandlers serves tenants and their tokens.
func tenantHandlers(p Parts) handlers {
	createToken := withJSON(func(r request, body api.TokenRequest) (any, error) {
		return p.Tenants.CreateToken(r.Context(), body)
	})
	return handlers{
		routes.GetOwnTenant: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return p.Admin.Describe(r.Context(), r.tenant)
		}),
		routes.GetTenant: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return p.Admin.Describe(r.Context(), r.PathValue("tenant"))
		}),
		routes.ListTenants: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			all, err := p.Tenants.List(r.Context())
			return api.TenantList{Tenants: all}, err
		}),
		routes.PutTenant: withJSON(func(r request, body api.TenantRequest) (any, error) {
			return p.Admin.Put(r.Context(), r.PathValue("tenant"), body.Quota)
		}),
		routes.DeleteTenant: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return nil, p.Admin.Delete(r.Context(), r.PathValue("tenant"))
		}),
		routes.ShareTemplate: withJSON(func(r request, body api.ShareRequest) (any, error) {
			to, err := p.Tenants.Get(r.Context(), r.PathValue("tenant"))
			if err != nil {
				return nil, err
			}
			if to.Name == r.tenant {
				return nil, api.Errorf(api.CodeInvalid, "templates are shared from the tenant %q; name another", r.tenant)
			}
			return p.Catalog.Share(r.Context(), r.tenant, body.Template, to.Name)
		}),
		routes.CreateToken: func(w http.ResponseWriter, r request) error {
			w.Header().Set("Cache-Control", "no-store")
			return createToken(w, r)
		},
		routes.ListTokens: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			tokens, err := p.Tenants.Tokens(r.Context(), r.query.Get("tenant"))
			return api.TokenList{Tokens: tokens}, err
		}),
		routes.RevokeToken: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return nil, p.Tenants.Revoke(r.Context(), r.PathValue("token"))
		}),
	}
}
