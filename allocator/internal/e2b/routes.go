package e2b

import (
	"cmp"
	"net/http"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

// controlRoots are the first segments of the control plane's paths, supported or not.
var controlRoots = map[string]bool{
	"health": true, "sandboxes": true, "snapshots": true, "templates": true, "volumes": true, "v2": true, "v3": true,
	"volumecontent": true, "secrets": true, "teams": true, "api-keys": true, "access-tokens": true, "events": true,
}

// call is a request of the control plane whose key has been accepted.
type call struct {
	*http.Request
	w      http.ResponseWriter
	caller tenants.Caller
	api    *api.Client
}

// handler returns the status and the body of its reply.
type handler func(call) (status int, body any, err error)

// Route is a route of the control plane that needs a key.
type Route struct {
	Pattern string
	// Scope is what the key must have, beside what the native calls behind the route need.
	Scope api.Scope
	serve handler
}

const templatePath = "/templates/{template}"

// Routes returns the routes that need a key.
func (f *Front) Routes() []Route {
	const (
		sandbox = "/sandboxes/{id}"

		read, leases, templates = api.ScopeRead, api.ScopeLeases, api.ScopeTemplates
	)
	return []Route{
		{"POST /sandboxes", leases, f.create(shortTimeout)},
		{"POST /v2/sandboxes", leases, f.create(defaultTimeout)},
		{"GET /sandboxes", read, listRunning},
		{"GET /v2/sandboxes", read, list},

		{"GET " + sandbox, read, f.info},
		{"DELETE " + sandbox, leases, kill},
		{"POST " + sandbox + "/timeout", leases, setTimeout},
		{"POST " + sandbox + "/refreshes", leases, refresh},
		{"POST " + sandbox + "/connect", leases, f.connect},
		{"POST /v2" + sandbox + "/connect", leases, f.connect},
		{"POST " + sandbox + "/resume", leases, f.resume},
		{"POST " + sandbox + "/pause", leases, pause},
		{"GET " + sandbox + "/metrics", read, metrics},
		{"PUT " + sandbox + "/network", leases, setNetwork},
		{"POST " + sandbox + "/fork", leases, f.fork},
		{"POST " + sandbox + "/snapshots", leases, takeSnapshot},
		{"GET /snapshots", read, listSnapshots},

		{"POST /v3/templates", templates, f.builder.requestBuild},
		{"GET " + templatePath + "/files/{hash}", templates, f.files.uploadLink},
		{"POST /v2" + templatePath + "/builds/{build}", templates, f.builder.startBuild},
		{"GET " + templatePath + "/builds/{build}/status", read, f.builder.buildStatus},
		{"GET " + templatePath + "/{rest}", read, aliasOrTags},
		{"POST /templates/tags", templates, f.refs.assignTags},
		{"DELETE /templates/tags", templates, removeTags},
		// It deletes a template or a snapshot, and the native API asks for the scope of either.
		{"DELETE " + templatePath, read, deleteTemplate},

		{"POST /volumes", leases, createVolume},
		{"GET /volumes", read, listVolumes},
		{"GET /volumes/{volume}", read, getVolume},
		{"DELETE /volumes/{volume}", leases, deleteVolume},
	}
}

func (f *Front) routes() *http.ServeMux {
	mux := http.NewServeMux()
	for _, route := range append(f.Routes(), Route{"/", api.ScopeRead, func(c call) (int, any, error) { return 0, nil, noRoute(c.Request) }}) {
		mux.HandleFunc(route.Pattern, func(w http.ResponseWriter, r *http.Request) {
			status, body, err := f.authenticated(route, w, r)
			reply(w, status, body, err)
		})
	}
	// These come with no key.
	mux.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusOK) })
	mux.HandleFunc("PUT "+templatePath+"/files/{hash}", func(w http.ResponseWriter, r *http.Request) {
		reply(w, http.StatusOK, nil, f.files.upload(w, r))
	})
	mux.HandleFunc("/volumecontent/", func(w http.ResponseWriter, _ *http.Request) {
		reply(w, 0, nil, unsupported("reaching a volume's files without a sandbox", "mount the volume in one"))
	})
	return mux
}

func (f *Front) authenticated(route Route, w http.ResponseWriter, r *http.Request) (int, any, error) {
	key := cmp.Or(r.Header.Get("X-API-Key"), strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
	if key == "" {
		return 0, nil, api.Errorf(api.CodeUnauthorized, "send the header X-API-Key: set E2B_API_KEY to a Paddock token")
	}
	caller, err := f.config.Native.Caller(r.Context(), key)
	if err == nil {
		_, err = f.config.Tenants.Allow(r.Context(), caller, route.Scope)
	}
	if err != nil {
		return 0, nil, err
	}
	r = telemetry.Admit(r, telemetry.Route(r), caller.Tenant)
	// Without a key, a sandbox whose caller has hung up is released at once, and not at its timeout.
	r = r.WithContext(api.WithIdempotencyKey(r.Context(), r.Header.Get("Idempotency-Key")))
	return route.serve(call{Request: r, w: w, caller: caller, api: f.config.Native.Client(caller)})
}

func noRoute(r *http.Request) error {
	return unsupported(r.Method+" "+quote(r.URL.Path), "docs/guides/e2b.md lists what is")
}

// seconds converts a field that counts whole seconds into a TTL.
func seconds(field string, value *int64, fallback time.Duration) (time.Duration, error) {
	if value == nil {
		return fallback, nil
	}
	if limit := int64(api.MaxTTL.Seconds()); *value < 0 || *value > limit {
		return 0, api.Errorf(api.CodeInvalid, "%s must be from 0 to %d seconds, not %d", field, limit, *value)
	}
	return max(time.Duration(*value)*time.Second, time.Millisecond), nil
}
