package e2b

import (
	"context"
	"net/http"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/envd"
	"github.com/paddock-rl/paddock/allocator/internal/e2b/steps"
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

// address is where in a sandbox a request goes. Signed URLs and some older SDKs leave the id out.
type address struct{ id, port string }

func (f *Front) serveInside(w http.ResponseWriter, r *http.Request, to address) {
	if to.port != envdPort {
		f.servePort(w, r, to)
		return
	}
	httpio.Inert(w.Header()) // A browser can open a signed URL.
	p, err := f.access.admit(r, to.id)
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
			if err == nil && withoutMove(lease).State != api.StateRunning {
				err = resumeSandbox(ctx, client, lease, defaultTimeout)
			}
			return err == nil, err
		}
	}
	s.ServeHTTP(w, r)
}
