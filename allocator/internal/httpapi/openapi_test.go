package httpapi_test

import (
	"slices"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/httpapi"
	"github.com/paddock-rl/paddock/internal/apitest"
)

func TestDocumentHasExactlyTheServersRoutes(t *testing.T) {
	type shape struct {
		Query, Lists []string
		Public       bool
	}
	sorted := func(names []string) []string { return slices.Sorted(slices.Values(names)) }
	served, documented := map[string]shape{}, map[string]shape{}
	for _, route := range httpapi.Routes() {
		methods := []string{route.Method}
		if route.Method == httpapi.AnyMethod {
			methods = []string{"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
		}
		for _, method := range methods {
			served[method+" "+route.Path] = shape{sorted(route.Query), sorted(route.Lists), route.Public}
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
			documented[method+" "+path] = shape{sorted(query), sorted(lists), op.Security != nil}
			require.NotNil(t, op.Responses.Default(), "%s %s has no error reply", method, path)
		}
	}
	require.Equal(t, served, documented)
}
