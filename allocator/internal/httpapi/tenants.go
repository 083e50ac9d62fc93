package httpapi

import (
	"errors"
	"net/http"

	"github.com/paddock-rl/paddock/allocator/internal/core"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

func (s *Server) getOwnTenant(w http.ResponseWriter, c call) error {
	return reply(w, http.StatusOK)(s.allocator.Tenant(c.Context(), c.tenant))
}

func (s *Server) getTenant(w http.ResponseWriter, c call) error {
	return reply(w, http.StatusOK)(s.allocator.Tenant(c.Context(), c.PathValue("tenant")))
}

func (s *Server) listTenants(w http.ResponseWriter, c call) error {
	all, err := s.allocator.Tenants().List(c.Context())
	return answer(w, http.StatusOK, api.TenantList{Tenants: all}, err)
}

func (s *Server) putTenant(w http.ResponseWriter, c call) error {
	var request api.TenantRequest
	if err := httpio.Decode(w, c.Request, &request); err != nil {
		return err
	}
	return reply(w, http.StatusOK)(s.allocator.PutTenant(c.Context(), c.PathValue("tenant"), request.Quota))
}

func (s *Server) deleteTenant(w http.ResponseWriter, c call) error {
	return answer(w, http.StatusNoContent, nil, s.allocator.DeleteTenant(c.Context(), c.PathValue("tenant")))
}

func (s *Server) shareTemplate(w http.ResponseWriter, c call) error {
	var request api.ShareRequest
	if err := httpio.Decode(w, c.Request, &request); err != nil {
		return err
	}
	to, err := s.allocator.Tenants().Get(c.Context(), c.PathValue("tenant"))
	if err != nil {
		return err
	}
	if to.Name == c.tenant {
		return api.Errorf(api.CodeInvalid, "templates are shared from the tenant %q; name another", c.tenant)
	}
	return reply(w, http.StatusOK)(s.allocator.Templates().Share(c.Context(), c.tenant, request.Template, to.Name))
}

func (s *Server) createToken(w http.ResponseWriter, c call) error {
	var request api.TokenRequest
	if err := httpio.Decode(w, c.Request, &request); err != nil {
		return err
	}
	w.Header().Set("Cache-Control", "no-store")
	return reply(w, http.StatusCreated)(s.allocator.Tenants().CreateToken(c.Context(), request))
}

func (s *Server) listTokens(w http.ResponseWriter, c call) error {
	tokens, err := s.allocator.Tenants().Tokens(c.Context(), c.query.Get("tenant"))
	return answer(w, http.StatusOK, api.TokenList{Tokens: tokens}, err)
}

func (s *Server) revokeToken(w http.ResponseWriter, c call) error {
	return answer(w, http.StatusNoContent, nil, s.allocator.Tenants().Revoke(c.Context(), c.PathValue("token")))
}

// storing guards a call by which a lease adds to its tenant's storage.
func storing(serve func(*Server, http.ResponseWriter, call) error) func(*Server, http.ResponseWriter, call) error {
	return func(s *Server, w http.ResponseWriter, c call) error {
		full := s.allocator.Templates().CheckStorage(c.Context(), c.tenant)
		if full == nil {
			return serve(s, w, c)
		}
		_, err := s.allocator.Locate(c.Context(), c.tenant, c.PathValue("id"))
		if _, moving := core.Moving(err); err == nil || moving {
			return full
		}
		// A lease with no sandbox stores nothing. So the repeat of a pause that crossed the quota succeeds.
		if _, absent := errors.AsType[core.Absent](err); absent {
			return serve(s, w, c)
		}
		return err
	}
}
