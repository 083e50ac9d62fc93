package httpapi

import (
	"cmp"
	"net/http"
	"time"

	"github.com/paddock-rl/paddock/api"
)

func (s *Server) sumUsage(w http.ResponseWriter, c call) (err error) {
	query := api.UsageQuery{By: c.query["by"], Tenant: cmp.Or(c.query.Get("tenant"), c.tenant), Pool: c.query.Get("pool"), Lease: c.query.Get("lease")}
	if query.Tenant != c.tenant {
		if err := s.allowOtherTenant(c, query.Tenant); err != nil {
			return err
		}
	}
	if query.Labels, err = c.labels(); err != nil {
		return err
	}
	if query.Since, err = c.time("since"); err != nil {
		return err
	}
	if query.Until, err = c.time("until"); err != nil {
		return err
	}
	if err := query.Validate(); err != nil {
		return err
	}
	return reply(w, http.StatusOK)(s.allocator.SumUsage(c.Context(), query))
}

// allowOtherTenant lets an admin name any tenant, also one that has been deleted since.
func (s *Server) allowOtherTenant(c call, tenant string) error {
	caller, err := s.authenticate(c.Request)
	if err == nil {
		_, err = s.allocator.Tenants().Allow(c.Context(), caller, api.ScopeAdmin)
	}
	if err == nil && tenant != api.AllTenants {
		err = api.CheckName("tenant", tenant)
	}
	return err
}

// time returns a parameter of the query, or the zero time if that is missing.
func (c call) time(name string) (time.Time, error) {
	if !c.query.Has(name) {
		return time.Time{}, nil
	}
	at, err := time.Parse(time.RFC3339, c.query.Get(name))
	if err != nil || at.Year() < 1970 || at.Year() > 9000 {
		return at, api.Errorf(api.CodeInvalid, "%s must be a time like 2030-01-31T12:00:00Z, not %.60q", name, c.query.Get(name))
	}
	return at, nil
}
