package routes_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/apitest"
	"github.com/paddock-rl/paddock/internal/routes"
)

func TestTableHasExactlyTheDocumentsOperations(t *testing.T) {
	type shape struct {
		Query, Lists []string
		Public       bool
	}
	served, documented := map[string]shape{}, map[string]shape{}
	for _, route := range routes.All {
		methods := []string{route.Method}
		if route.Method == routes.AnyMethod {
			methods = []string{"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
		}
		for _, method := range methods {
			served[method+" "+route.Path] = shape{route.Query, route.Lists, route.Scope == ""}
		}
	}
	for path, item := range apitest.Document().Paths.Map() {
		for method, op := range item.Operations() {
			var query, lists []string
			for _, ref := range slices.Concat(item.Parameters, op.Parameters) {
				switch p := ref.Value; {
				case p.In != openapi3.ParameterInQuery:
				case p.Schema.Value.Type.Is("array"):
					lists = append(lists, p.Name)
				default:
					query = append(query, p.Name)
				}
			}
			documented[method+" "+path] = shape{query, lists, op.Security != nil}
			require.NotNil(t, op.Responses.Default(), "%s %s has no error reply", method, path)
		}
	}
	require.Equal(t, documented, served)
}

func TestFactsAreConsistent(t *testing.T) {
	kinds := []api.RecordKind{"", api.KindCall, api.KindWrite, api.KindRead, api.RecordKind(routes.RecordOpaque)}
	for _, route := range routes.All {
		require.Contains(t, append(api.Scopes(), ""), api.Scope(route.Scope), route)
		require.Contains(t, kinds, api.RecordKind(route.Record), route)
		require.True(t, !route.Forwarded || strings.HasPrefix(route.Path, routes.LeasePath), "%s has no lease, and so no node", route)
		require.True(t, route.Forwarded || route.Record == "", "%s cannot be recorded, since no node sees it", route)
		require.True(t, route.Status != 0 || route == routes.CallPort, "%s has no status for a success", route)
	}
}

func TestMatchUndoesExpand(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		route := rapid.SampledFrom(routes.All).Filter(func(r *routes.Route) bool {
			return r != routes.CallPort && strings.HasPrefix(r.Path, routes.LeasePath+"/")
		}).Draw(t, "route")
		count := strings.Count(route.Path, "{") - 1
		args := rapid.SliceOfN(rapid.StringMatching(`[a/?%{ ]{1,4}|output|ports`), count, count).Draw(t, "args")
		target := strings.TrimPrefix(route.Expand(append([]string{"l"}, args...)), "/v1/leases/l")
		found, foundArgs := routes.MatchLease(route.Method, target+"?path=/a")
		require.Same(t, route, found)
		require.True(t, slices.Equal(args, foundArgs), foundArgs)
	})
}

func TestMatchStaysWithinTheLease(t *testing.T) {
	for _, target := range []string{"", "/", "files", "x/files", "/../other/files", "/files/", "/sessions/%zz"} {
		route, _ := routes.MatchLease("DELETE", target)
		require.Nil(t, route, target)
	}
	route, _ := routes.MatchLease("PATCH", "/ports/80/a/../b?c")
	require.Same(t, routes.CallPort, route)
}
