package e2b

import (
	"context"
	"net/http"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/envd"
	"github.com/paddock-rl/paddock/allocator/internal/e2b/steps"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

const (
	sandboxHeader = "E2b-Sandbox-Id"
	portHeader    = "E2b-Sandbox-Port"
	accessHeader  = "X-Access-Token"
	trafficHeader = "E2b-Traffic-Access-Token"

	// envdPort is where E2B's daemon listens in a sandbox. Package envd answers in its place.
	envdPort = "49983"
)

var errBadToken = api.Errorf(api.CodeUnauthorized, "the header %s is missing, or is not this sandbox's access token", accessHeader)

// address is where in a sandbox a request goes. Signed URLs and some older SDKs leave the id out.
type address struct{ id, port string }

func (f *Front) serveInside(w http.ResponseWriter, r *http.Request, to address) {
	if to.port != envdPort {
		f.servePort(w, r, to)
		return
	}
	httpio.Inert(w.Header()) // A browser can open a signed URL.
	p, err := f.admit(r, to.id)
	if err == nil {
		_, err = f.config.Tenants.Allow(r.Context(), p.caller, api.ScopeLeases)
	}
	if err != nil {
		envd.Fail(w, r, err)
		return
	}
	if r.URL.Path != "/health" && envd.Serves(r.URL.Path) { // That one needs no token.
		r.SetPathValue("id", p.id)
		r = telemetry.Admit(r, r.URL.Path, p.caller.Tenant)
	}
	client := f.config.Native.Client(p.caller)
	s := envd.Sandbox{
		API: client, Lease: p.id,
		Env: map[string]string{"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": p.id, "E2B_TEMPLATE_ID": p.template},
	}
	if p.template == baseTemplate {
		s.User = steps.DefaultUser
	}
	if p.autoResume {
		s.Resume = func(ctx context.Context) (bool, error) {
			lease, err := client.Lease(ctx, p.id)
			if err == nil && unmoved(lease).State != api.StateRunning {
				err = wake(ctx, client, lease, defaultTimeout)
			}
			return err == nil, err
		}
	}
	s.ServeHTTP(w, r)
}

// admit returns the sandbox that a request has the right to call.
func (f *Front) admit(r *http.Request, id string) (pass, error) {
	if token := r.Header.Get(accessHeader); token != "" {
		p, ok := f.signer.pass(token)
		if !ok || id != "" && id != p.id {
			return pass{}, errBadToken
		}
		return p, nil
	}
	if signature, ok := envd.SignatureOf(r); ok {
		if err := signature.Check(time.Now()); err != nil {
			return pass{}, err
		}
		return f.signatory(r.Context(), id, signature.Matches)
	}
	if r.URL.Path != "/health" {
		return pass{}, errBadToken
	}
	caller, lease, err := f.findAmong(r.Context(), f.everyTenant(), id)
	return pass{caller: caller, id: lease.ID}, err // Without a token, nothing is resumed.
}

// everyTenant is whose sandboxes are searched for a request that has no token: a signed URL, or a public port.
func (f *Front) everyTenant() (callers []tenants.Caller) {
	for _, name := range f.config.Tenants.Names() {
		callers = append(callers, tenants.Caller{Tenant: name})
	}
	return callers
}

// findAmong returns a sandbox of one of callers, or envd.ErrGone.
func (f *Front) findAmong(ctx context.Context, callers []tenants.Caller, id string) (tenants.Caller, api.Lease, error) {
	for _, caller := range callers {
		if lease, err := find(ctx, f.config.Native.Client(caller), id); api.CodeOf(err) != api.CodeNotFound {
			return caller, lease, err
		}
	}
	return tenants.Caller{}, api.Lease{}, envd.ErrGone
}
