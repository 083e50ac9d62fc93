package placement_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/placement"
)

func TestHomesFollowSlotsAndNotTheOrderOfOffers(t *testing.T) {
	offers := []placement.Offer{{Node: "small", Slots: 10}, {Node: "large", Slots: 30}}
	reversed := slices.Clone(offers)
	slices.Reverse(reversed)
	counts := map[string]int{}
	for i := range 4000 {
		home := placement.Home(offers, fmt.Sprint(i))
		require.Equal(t, home, placement.Home(reversed, fmt.Sprint(i)))
		counts[home]++
	}
	require.InDelta(t, 1000, counts["small"], 100)
	require.Empty(t, placement.Home(nil, "x"))
}

func TestWarmComesBeforeCachedAndCachedBeforeLoad(t *testing.T) {
	idle := placement.Offer{Node: "idle", Slots: 1000, Free: 1000}
	cached := placement.Offer{Node: "cached", Slots: 4, Free: 2, Cached: map[string]bool{"x": true}}
	warm := placement.Offer{Node: "warm", Slots: 4, Free: 1, Cached: cached.Cached, Warm: map[string]int{"x": 1}}
	offers := []placement.Offer{idle, cached, warm}
	for count, node := range map[int]string{1: "warm", 2: "cached", 3: "idle"} {
		require.Equal(t, []placement.Part{{Node: node, Count: count}}, placement.Plan(offers, count, "x"))
	}
	require.Equal(t, "cached", placement.Home(offers[:2], "x"))
}
