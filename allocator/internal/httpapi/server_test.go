package httpapi

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/core"
	"github.com/paddock-rl/paddock/internal/routes"
)

func TestEveryRouteHasAHandler(t *testing.T) {
	s := &Server{allocator: new(core.Allocator)}
	require.ElementsMatch(t, routes.All, slices.Collect(maps.Keys(s.handlers())))
}
