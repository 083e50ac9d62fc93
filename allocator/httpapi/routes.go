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
	// Public routes need no token.
	Public bool

	// maxBody raises the limit on the body above api.MaxRequestBytes.
	maxBody int64
	serve   func(*Server, http.ResponseWriter, call) error
}

// Routes returns the API's routes. A new one needs a line here and an operation in api/openapi.yaml.
func Routes() []Route {
	const (
		get, put, post, del = http.MethodGet, http.MethodPut, http.MethodPost, http.MethodDelete

		lease   = "/v1/leases/{id}"
		process = lease + "/processes/{process}"
	)
	forward := (*Server).forward
	return []Route{
		{Method: get, Path: "/healthz", Public: true, serve: (*Server).health},
		{Method: get, Path: "/metrics", Public: true, serve: (*Server).serveMetrics},
		{Method: get, Path: "/v1/openapi.yaml", Public: true, serve: (*Server).document},
		{Method: get, Path: "/v1/pools", serve: (*Server).listPools},

		{Method: post, Path: "/v1/templates", serve: (*Server).buildTemplate},
		{Method: get, Path: "/v1/templates", Query: []string{"limit", "next", "prefix"}, serve: (*Server).listTemplates},
		{Method: get, Path: "/v1/templates/{name}", serve: (*Server).getTemplate},
		{Method: del, Path: "/v1/templates/{name}", serve: (*Server).deleteTemplate},
		{Method: get, Path: "/v1/layers/{digest}", serve: (*Server).getLayer},
		{Method: put, Path: "/v1/layers/{digest}", maxBody: api.MaxLayerBytes, serve: (*Server).putLayer},
		{Method: post, Path: "/v1/prefetch", serve: (*Server).prefetch},
		{Method: post, Path: "/v1/store/collect", serve: (*Server).collect},

		{Method: post, Path: "/v1/leases", serve: (*Server).createLease},
		{Method: post, Path: "/v1/lease-groups", serve: (*Server).createGroup},
		{Method: get, Path: "/v1/leases", Query: []string{"limit", "next"}, Lists: []string{"label", "state"}, serve: (*Server).listLeases},
		{Method: del, Path: "/v1/leases", Lists: []string{"label"}, serve: (*Server).releaseLeases},

		{Method: get, Path: "/v1/snapshots", Query: []string{"lease", "limit", "next"}, serve: (*Server).listSnapshots},
		{Method: get, Path: "/v1/snapshots/{snapshot}", serve: (*Server).getSnapshot},
		{Method: del, Path: "/v1/snapshots/{snapshot}", serve: (*Server).deleteSnapshot},
		{Method: post, Path: "/v1/volumes", serve: (*Server).createVolume},
		{Method: get, Path: "/v1/volumes", serve: (*Server).listVolumes},
		{Method: get, Path: "/v1/volumes/{volume}", serve: (*Server).getVolume},
		{Method: del, Path: "/v1/volumes/{volume}", serve: (*Server).deleteVolume},

		{Method: get, Path: lease, serve: (*Server).getLease},
		{Method: del, Path: lease, serve: (*Server).releaseLease},
		{Method: post, Path: lease + "/renew", serve: (*Server).renew},
		{Method: post, Path: lease + "/reset", serve: (*Server).reset},
		{Method: post, Path: lease + "/snapshots", serve: forward},
		{Method: post, Path: lease + "/fork", serve: (*Server).fork},
		{Method: post, Path: lease + "/pause", serve: (*Server).pause},
		{Method: post, Path: lease + "/resume", serve: (*Server).resume},
		{Method: post, Path: lease + "/exec", serve: (*Server).exec},
		{Method: get, Path: lease + "/execs/{exec}", serve: forward},
		{Method: del, Path: lease + "/sessions/{session}", serve: forward},

		{Method: put, Path: lease + "/egress", serve: forward},
		{Method: del, Path: lease + "/egress", serve: forward},
		{Method: get, Path: lease + "/connections", serve: forward},
		{Method: post, Path: lease + "/tunnels/{port}", serve: forward},
		{Method: AnyMethod, Path: portsPath, serve: forward},

		{Method: put, Path: lease + "/files", Query: []string{"path", "mode", "user"}, maxBody: api.MaxFileBytes, serve: forward},
		{Method: get, Path: lease + "/files", Query: []string{"path"}, serve: forward},
		{Method: del, Path: lease + "/files", Query: []string{"path"}, serve: forward},
		{Method: put, Path: lease + "/archive", Query: []string{"path", "user"}, maxBody: api.MaxFileBytes, serve: forward},
		{Method: get, Path: lease + "/archive", Query: []string{"path"}, serve: forward},
		{Method: get, Path: lease + "/diff", serve: forward},
		{Method: get, Path: lease + "/stat", Query: []string{"path"}, serve: forward},
		{Method: get, Path: lease + "/directory", Query: []string{"path", "depth"}, serve: forward},
		{Method: put, Path: lease + "/directory", Query: []string{"path", "user"}, serve: forward},
		{Method: post, Path: lease + "/move", serve: forward},
		{Method: put, Path: lease + "/attributes", serve: forward},
		{Method: post, Path: lease + "/watches", serve: forward},
		{Method: get, Path: lease + "/watches/{watch}/events", Query: []string{"from", "wait_seconds"}, serve: forward},
		{Method: del, Path: lease + "/watches/{watch}", serve: forward},
		{Method: get, Path: lease + "/account", Query: []string{"user"}, serve: forward},
		{Method: get, Path: lease + "/usage", serve: forward},

		{Method: post, Path: lease + "/processes", serve: forward},
		{Method: get, Path: lease + "/processes", serve: forward},
		{Method: del, Path: lease + "/processes", serve: forward},
		{Method: get, Path: process, serve: forward},
		{Method: del, Path: process, serve: forward},
		{Method: get, Path: process + "/output", Query: []string{"stdout", "stderr"}, serve: forward},
		{Method: post, Path: process + "/stdin", Query: []string{"close"}, maxBody: api.MaxFileBytes, serve: forward},
		{Method: post, Path: process + "/signal", serve: forward},
		{Method: post, Path: process + "/resize", serve: forward},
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
