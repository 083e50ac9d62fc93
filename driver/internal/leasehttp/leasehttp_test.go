package leasehttp

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/internal/routes"
)

func TestNodeServesExactlyTheForwardedRoutes(t *testing.T) {
	var asked []string
	handler := Handler(http.NewServeMux(), func(_ http.ResponseWriter, r *http.Request) (*lease.Lease, error) {
		asked = append(asked, r.PathValue("id"))
		return nil, api.Errorf(api.CodeNotFound, "no such lease")
	})
	for _, route := range routes.All {
		asked = nil
		method := strings.Replace(route.Method, routes.AnyMethod, http.MethodPatch, 1)
		path := route.Expand([]string{"lease", "80", "rest"})
		handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(method, path, nil))
		require.Equal(t, route.Forwarded, slices.Equal(asked, []string{"lease"}), "does the node serve %s?", route)
	}
}
