package httpapi

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/routes"
)

func TestEveryRouteHasAHandler(t *testing.T) {
	s := new(Server)
	require.ElementsMatch(t, routes.All, slices.Collect(maps.Keys(s.handlers())))
}
