package httpapi

import (
	"context"
	"crypto/subtle"
	"errors"
	"net/http"
	"regexp"
	"strings"

	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

// Older E2B SDKs refuse a key without their own prefix.
var tokenPattern = regexp.MustCompile(`^(?:pdk|e2b)_([0-9a-fA-F]{40})$`)

// Tenants knows the tokens that are not stored in Consul, and have every scope. It returns the tenant
// of a token's secret, which is its 40 hex digits, or "" if it has none.
type Tenants func(ctx context.Context, secret string) (tenant string, err error)

// OneToken knows the operator's token, which belongs to the default tenant.
func OneToken(token string) (Tenants, error) {
	match := tokenPattern.FindStringSubmatch(token)
	if match == nil {
		return nil, errors.New("a token is pdk_ and 40 hex digits; make one with: echo pdk_$(openssl rand -hex 20)")
	}
	return func(_ context.Context, secret string) (string, error) {
		if subtle.ConstantTimeCompare([]byte(secret), []byte(match[1])) != 1 {
			return "", nil
		}
		return api.DefaultTenant, nil
	}, nil
}

func (s *Server) authenticate(r *http.Request) (tenants.Caller, error) {
	if caller, ok := localCaller(r); ok {
		return caller, nil
	}
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return tenants.Caller{}, api.Errorf(api.CodeUnauthorized, "send the header Authorization: Bearer TOKEN")
	}
	return s.Caller(r.Context(), token)
}

// Caller returns whose token this is. A token that is not valid gives api.CodeUnauthorized.
func (s *Server) Caller(ctx context.Context, token string) (tenants.Caller, error) {
	match := tokenPattern.FindStringSubmatch(strings.TrimSpace(token))
	if match == nil {
		return tenants.Caller{}, api.Errorf(api.CodeUnauthorized, "the token is malformed; it must be pdk_ and 40 hex digits")
	}
	if tenant, err := s.tenants(ctx, match[1]); tenant != "" || err != nil {
		return tenants.Caller{Tenant: tenant}, err
	}
	return s.parts.Tenants.Identify(ctx, match[1])
}

// authorized lets through only a token with the route's scope, and cuts the call if that is revoked or expires.
func (s *Server) authorized(serve handler) handler {
	return func(w http.ResponseWriter, r request) error {
		caller, err := s.authenticate(r.Request)
		if err != nil {
			return err
		}
		life, err := s.parts.Tenants.Allow(r.Context(), caller, api.Scope(r.route.Scope))
		if err != nil {
			return err
		}
		if _, front := localCaller(r.Request); front { // It may be calling for a stranger, as at a public port.
			r.Request = telemetry.Follow(r.Request, r.route.Path, caller.Tenant)
		} else {
			r.Request = telemetry.Admit(r.Request, r.route.Path, caller.Tenant)
		}
		r.tenant = caller.Tenant
		if life.Done() != nil {
			ctx, cancel := context.WithCancel(r.Context())
			defer cancel()
			defer context.AfterFunc(life, cancel)()
			r.Request = r.WithContext(ctx)
		}
		if err = serve(w, r); err != nil && life.Err() != nil {
			return api.Errorf(api.CodeUnauthorized, "the token was revoked, or expired, during the call")
		}
		return err
	}
}
