package httpapi

import (
	"cmp"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

func (s *Server) sumUsage(r request, _ httpio.NoBody) (_ any, err error) {
	query := api.UsageQuery{By: r.query["by"], Tenant: cmp.Or(r.query.Get("tenant"), r.tenant), Pool: r.query.Get("pool"), Lease: r.query.Get("lease")}
	if query.Tenant != r.tenant {
		if err := s.allowOtherTenant(r, query.Tenant); err != nil {
			return nil, err
		}
	}
	if query.Labels, err = r.labels(); err != nil {
		return nil, err
	}
	if query.Since, err = r.time("since"); err != nil {
		return nil, err
	}
	if query.Until, err = r.time("until"); err != nil {
		return nil, err
	}
	if err := query.Validate(); err != nil {
		return nil, err
	}
	return s.parts.Usage.Sum(r.Context(), query)
}

// allowOtherTenant lets an admin name any tenant, also one that has been deleted since.
func (s *Server) allowOtherTenant(r request, tenant string) error {
	caller, err := s.authenticate(r.Request)
	if err == nil {
		_, err = s.parts.Tenants.Allow(r.Context(), caller, api.ScopeAdmin)
	}
	if err == nil && tenant != api.AllTenants {
		err = api.CheckName("tenant", tenant)
	}
	return err
}
