package httpapi

import (
	"net/http"
	"net/http/httputil"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

const (
	// AnyMethod is the Method of the route to servers in a sandbox. The rest of the path, the
	// query, the headers and the body are that server's business, so they pass unchecked.
	AnyMethod = "*"

	portsPath = "/v1/leases/{id}/ports/{port}/{path}"
)

// leaseOfPort matches portsPath. A ServeMux would not do, since it tidies the path.
func leaseOfPort(r *http.Request) (id string, ok bool) {
	parts := strings.SplitN(r.URL.EscapedPath(), "/", 7)
	if len(parts) < 6 || parts[1] != "v1" || parts[2] != "leases" || parts[4] != "ports" {
		return "", false
	}
	return parts[3], true
}

// passToPort keeps all of a caller's request but its token, its trace and the headers by which allocators speak to nodes.
func passToPort(r *httputil.ProxyRequest) {
	r.Out.URL.RawQuery = r.In.URL.RawQuery
	api.DropTrace(r.Out.Header)
	for name := range r.Out.Header {
		if name == "Authorization" || name == "Expect" || strings.HasPrefix(name, "Paddock-") {
			delete(r.Out.Header, name)
		}
	}
}
