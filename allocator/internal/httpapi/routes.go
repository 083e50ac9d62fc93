package httpapi

import (
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

// Route is one method on one path.
type Route struct {
	Method, Path string
	// Query lists the parameters that the route takes, and Lists those that it takes more than once.
	Query, Lists []string
	// Scope is what the token must have. Only Public routes, which need no token, have none.
	Scope  api.Scope
	Public bool

	// maxBody raises the limit on the body above api.MaxRequestBytes.
	maxBody int64
	serve   func(*Server, http.ResponseWriter, call) error
}

// Routes returns the API's routes. A new one needs a line here and an operation in api/openapi.yaml.
func Routes() []Route {
	const (
		get, put, post, del = http.MethodGet, http.MethodPut, http.MethodPost, http.MethodDelete

		read, leases, templates, admin = api.ScopeRead, api.ScopeLeases, api.ScopeTemplates, api.ScopeAdmin

		lease   = "/v1/leases/{id}"
		process = lease + "/processes/{process}"
	)
	forward := (*Server).forward
	return []Route{
		{Method: get, Path: "/healthz", Public: true, serve: (*Server).health},
		{Method: get, Path: "/metrics", Public: true, serve: (*Server).serveMetrics},
		{Method: get, Path: "/v1/openapi.yaml", Public: true, serve: (*Server).document},
		{Method: get, Path: "/v1/pools", Scope: read, serve: (*Server).listPools},
		{Method: get, Path: "/v1/usage", Scope: read, Query: []string{"since", "until", "tenant", "pool", "lease"}, Lists: []string{"by", "label"}, serve: (*Server).sumUsage},
		{Method: get, Path: "/v1/nodes", Scope: read, serve: (*Server).listNodes},
		{Method: get, Path: "/v1/activity", Scope: read, serve: (*Server).getActivity},

		{Method: get, Path: "/v1/tenant", Scope: read, serve: (*Server).getOwnTenant},
		{Method: get, Path: "/v1/tenants", Scope: admin, serve: (*Server).listTenants},
		{Method: get, Path: "/v1/tenants/{tenant}", Scope: admin, serve: (*Server).getTenant},
		{Method: put, Path: "/v1/tenants/{tenant}", Scope: admin, serve: (*Server).putTenant},
		{Method: del, Path: "/v1/tenants/{tenant}", Scope: admin, serve: (*Server).deleteTenant},
		{Method: post, Path: "/v1/tenants/{tenant}/templates", Scope: admin, serve: (*Server).shareTemplate},
		{Method: post, Path: "/v1/tokens", Scope: admin, serve: (*Server).createToken},
		{Method: get, Path: "/v1/tokens", Scope: admin, Query: []string{"tenant"}, serve: (*Server).listTokens},
		{Method: del, Path: "/v1/tokens/{token}", Scope: admin, serve: (*Server).revokeToken},

		{Method: post, Path: "/v1/templates", Scope: templates, serve: (*Server).buildTemplate},
		{Method: get, Path: "/v1/templates", Scope: read, Query: []string{"limit", "next", "prefix"}, serve: (*Server).listTemplates},
		{Method: get, Path: "/v1/templates/{name}", Scope: read, serve: (*Server).getTemplate},
		{Method: del, Path: "/v1/templates/{name}", Scope: templates, serve: (*Server).deleteTemplate},
		{Method: get, Path: "/v1/layers/{digest}", Scope: templates, serve: (*Server).getLayer},
		{Method: put, Path: "/v1/layers/{digest}", Scope: templates, maxBody: api.MaxLayerBytes, serve: (*Server).putLayer},
		{Method: post, Path: "/v1/prefetch", Scope: leases, serve: (*Server).prefetch},
		{Method: post, Path: "/v1/store/collect", Scope: admin, serve: (*Server).collect},

		{Method: post, Path: "/v1/leases", Scope: leases, serve: (*Server).createLease},
		{Method: post, Path: "/v1/lease-groups", Scope: leases, serve: (*Server).createGroup},
		{Method: get, Path: "/v1/leases", Scope: read, Query: []string{"limit", "next", "order"}, Lists: []string{"label", "state"}, serve: (*Server).listLeases},
		{Method: del, Path: "/v1/leases", Scope: leases, Lists: []string{"label"}, serve: (*Server).releaseLeases},

		{Method: get, Path: "/v1/snapshots", Scope: read, Query: []string{"lease", "limit", "next"}, serve: (*Server).listSnapshots},
		{Method: get, Path: "/v1/snapshots/{snapshot}", Scope: read, serve: (*Server).getSnapshot},
		{Method: del, Path: "/v1/snapshots/{snapshot}", Scope: leases, serve: (*Server).deleteSnapshot},
		{Method: post, Path: "/v1/volumes", Scope: leases, serve: (*Server).createVolume},
		{Method: get, Path: "/v1/volumes", Scope: read, serve: (*Server).listVolumes},
		{Method: get, Path: "/v1/volumes/{volume}", Scope: read, serve: (*Server).getVolume},
		{Method: del, Path: "/v1/volumes/{volume}", Scope: leases, serve: (*Server).deleteVolume},

		{Method: get, Path: lease, Scope: read, serve: (*Server).getLease},
		{Method: del, Path: lease, Scope: leases, serve: (*Server).releaseLease},
		{Method: post, Path: lease + "/renew", Scope: leases, serve: (*Server).renew},
		{Method: post, Path: lease + "/reset", Scope: leases, serve: (*Server).reset},
		{Method: post, Path: lease + "/snapshots", Scope: leases, serve: storing(forward)},
		{Method: post, Path: lease + "/fork", Scope: leases, serve: (*Server).fork},
		{Method: post, Path: lease + "/pause", Scope: leases, serve: storing((*Server).pause)},
		{Method: post, Path: lease + "/resume", Scope: leases, serve: (*Server).resume},
		{Method: post, Path: lease + "/exec", Scope: leases, serve: (*Server).exec},
		{Method: get, Path: lease + "/execs/{exec}", Scope: leases, serve: forward},
		{Method: del, Path: lease + "/sessions/{session}", Scope: leases, serve: forward},

		{Method: get, Path: lease + "/trajectory", Scope: read, serve: (*Server).getTrajectory},
		{Method: post, Path: lease + "/annotations", Scope: leases, serve: (*Server).annotate},

		{Method: put, Path: lease + "/egress", Scope: leases, serve: forward},
		{Method: del, Path: lease + "/egress", Scope: leases, serve: forward},
		{Method: get, Path: lease + "/connections", Scope: leases, serve: forward},
		{Method: post, Path: lease + "/tunnels/{port}", Scope: leases, serve: forward},
		{Method: AnyMethod, Path: portsPath, Scope: leases, serve: forward},

		{Method: put, Path: lease + "/files", Scope: leases, Query: []string{"path", "mode", "user"}, maxBody: api.MaxFileBytes, serve: forward},
		{Method: get, Path: lease + "/files", Scope: leases, Query: []string{"path"}, serve: forward},
		{Method: del, Path: lease + "/files", Scope: leases, Query: []string{"path"}, serve: forward},
		{Method: put, Path: lease + "/archive", Scope: leases, Query: []string{"path", "user"}, maxBody: api.MaxFileBytes, serve: forward},
		{Method: get, Path: lease + "/archive", Scope: leases, Query: []string{"path"}, serve: forward},
		{Method: get, Path: lease + "/diff", Scope: leases, serve: forward},
		{Method: get, Path: lease + "/stat", Scope: leases, Query: []string{"path"}, serve: forward},
		{Method: get, Path: lease + "/directory", Scope: leases, Query: []string{"path", "depth"}, serve: forward},
		{Method: put, Path: lease + "/directory", Scope: leases, Query: []string{"path", "user"}, serve: forward},
		{Method: post, Path: lease + "/move", Scope: leases, serve: forward},
		{Method: put, Path: lease + "/attributes", Scope: leases, serve: forward},
		{Method: post, Path: lease + "/watches", Scope: leases, serve: forward},
		{Method: get, Path: lease + "/watches/{watch}/events", Scope: leases, Query: []string{"from", "wait_seconds"}, serve: forward},
		{Method: del, Path: lease + "/watches/{watch}", Scope: leases, serve: forward},
		{Method: get, Path: lease + "/account", Scope: leases, Query: []string{"user"}, serve: forward},
		{Method: get, Path: lease + "/usage", Scope: read, serve: forward},

		{Method: post, Path: lease + "/processes", Scope: leases, serve: forward},
		{Method: get, Path: lease + "/processes", Scope: leases, serve: forward},
		{Method: del, Path: lease + "/processes", Scope: leases, serve: forward},
		{Method: get, Path: process, Scope: leases, serve: forward},
		{Method: del, Path: process, Scope: leases, serve: forward},
		{Method: get, Path: process + "/output", Scope: leases, Query: []string{"stdout", "stderr"}, serve: forward},
		{Method: post, Path: process + "/stdin", Scope: leases, Query: []string{"close"}, maxBody: api.MaxFileBytes, serve: forward},
		{Method: post, Path: process + "/signal", Scope: leases, serve: forward},
		{Method: post, Path: process + "/resize", Scope: leases, serve: forward},
	}
}

// parseQuery refuses what it does not know: a filter with a typing mistake must not select everything.
func (r Route) parseQuery(raw string) (url.Values, error) {
	query, err := url.ParseQuery(raw)
	if err != nil {
		return nil, api.Errorf(api.CodeInvalid, "the query is malformed (%.200v); percent-encode its values", err)
	}
	for _, name := range slices.Sorted(maps.Keys(query)) {
		switch {
		case slices.Contains(r.Lists, name):
		case !slices.Contains(r.Query, name):
			known := strings.Join(slices.Concat(r.Lists, r.Query), ", ")
			if known == "" {
				known = "none"
			}
			return nil, api.Errorf(api.CodeInvalid, "unknown query parameter %.60q; this route takes %s", name, known)
		case len(query[name]) > 1:
			return nil, api.Errorf(api.CodeInvalid, "the query parameter %s may be given only once", name)
		}
	}
	return query, nil
}
