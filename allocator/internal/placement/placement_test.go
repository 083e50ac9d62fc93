package placement_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/placement"
)

func randomOffers(r *rand.Rand) []placement.Offer {
	offers := make([]placement.Offer, 1+r.IntN(6))
	for i := range offers {
		slots := 1 + r.IntN(8)
		offers[i] = placement.Offer{
			Node: fmt.Sprint(i), Slots: slots, Free: r.IntN(slots + 1), LowestFree: r.IntN(20),
			Warm: map[string]int{"t": r.IntN(2)},
		}
	}
	return offers
}

func TestPlanFitsAndUsesTheFewestNodes(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for range 3000 {
		offers, count := randomOffers(r), 1+r.IntN(16)
		free := map[string]int{}
		var sizes []int
		for _, offer := range offers {
			free[offer.Node], sizes = offer.Free, append(sizes, offer.Free)
		}
		slices.Sort(sizes)
		fewest, left := 0, count
		for ; left > 0 && fewest < len(sizes); fewest++ {
			left -= sizes[len(sizes)-1-fewest]
		}
		plan := placement.Plan(offers, count, "t")
		if left > 0 {
			require.Nil(t, plan)
			continue
		}
		require.Len(t, plan, fewest)
		placed := 0
		for i, part := range plan {
			require.True(t, part.Count >= 1 && part.Count <= free[part.Node])
			require.True(t, i == 0 || plan[i-1].Node < part.Node)
			placed += part.Count
		}
		require.Equal(t, count, placed)
		r.Shuffle(len(offers), func(i, j int) { offers[i], offers[j] = offers[j], offers[i] })
		require.Equal(t, plan, placement.Plan(offers, count, "t"))
	}
}

func TestPlanPreferences(t *testing.T) {
	plain := placement.Offer{Node: "a", Slots: 4, Free: 3, LowestFree: 5}
	for why, better := range map[string]placement.Offer{
		"warm, though busier":          {Slots: 4, Free: 1, LowestFree: 9, Warm: map[string]int{"t": 1}},
		"less loaded, with fewer free": {Slots: 2, Free: 2, LowestFree: 9},
		"as loaded, with a low index":  {Slots: 8, Free: 6, LowestFree: 4},
	} {
		better.Node = "b"
		require.Equal(t, []placement.Part{{Node: "b", Count: 1}}, placement.Plan([]placement.Offer{plain, better}, 1, "t"), why)
	}
}

func TestQueueServesInOrderAndNeverOverbooks(t *testing.T) {
	for seed := range uint64(200) {
		r := rand.New(rand.NewPCG(seed, 2))
		offers := randomOffers(r)
		slots := 0
		for _, offer := range offers {
			slots += offer.Slots
		}
		var queue placement.Queue
		var tickets []*placement.Ticket
		for step := range 200 {
			i := r.IntN(len(tickets) + 1)
			switch offer := &offers[r.IntN(len(offers))]; {
			case r.IntN(3) == 0: // a lease ends
				offer.Free = min(offer.Free+1, offer.Slots)
			case i == len(tickets) || r.IntN(3) == 0:
				ticket := &placement.Ticket{Count: 1 + r.IntN(2)*r.IntN(12), Digest: "t", Arrived: time.Unix(int64(step), 0)}
				queue.Join(ticket)
				tickets = append(tickets, ticket)
			case r.IntN(4) == 0: // a node refuses
				tickets[i].Plan = nil
			default: // it takes its slots, or gives up
				for _, part := range tickets[i].Plan {
					offers[part.Node[0]-'0'].Free -= part.Count
				}
				queue.Leave(tickets[i])
				tickets = slices.Delete(tickets, i, i+1)
			}
			var yieldTo time.Time
			if r.IntN(4) == 0 {
				yieldTo = time.Unix(int64(r.IntN(step+1)), 0)
			}
			served := queue.Serve(slices.Clone(offers), yieldTo)

			free := make([]int, len(offers))
			for i, offer := range offers {
				free[i] = offer.Free
			}
			var head *placement.Ticket
			for _, ticket := range tickets {
				if slices.Contains(served, ticket) {
					require.Nil(t, head, "seed %d: a ticket passed one that waits", seed)
					require.True(t, yieldTo.IsZero() || !ticket.Arrived.After(yieldTo))
				}
				if head == nil && ticket.Plan == nil && ticket.Count <= slots {
					head = ticket
				}
				for _, part := range ticket.Plan {
					free[part.Node[0]-'0'] -= part.Count
				}
			}
			require.GreaterOrEqual(t, slices.Min(free), 0, "seed %d: overbooked", seed)
			spare := 0
			for _, n := range free {
				spare += n
			}
			if head != nil && yieldTo.IsZero() {
				require.Less(t, spare, head.Count, "seed %d: a ticket waits though it fits", seed)
			}
		}
	}
}

// Plan passes over an offer that cannot beat the best so far, which must not make the order matter.
func TestPlanDoesNotDependOnTheOrderOfOffers(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	for range 2000 {
		offers, count := randomOffers(r), 1+r.IntN(6)
		for i := range offers {
			offers[i].Warm, offers[i].Cached = map[string]int{"d": r.IntN(3)}, map[string]bool{"d": r.IntN(2) == 0}
		}
		want := placement.Plan(offers, count, "d")
		r.Shuffle(len(offers), func(i, j int) { offers[i], offers[j] = offers[j], offers[i] })
		require.Equal(t, want, placement.Plan(offers, count, "d"))
	}
}

func TestAStrainedNodeComesLast(t *testing.T) {
	warm := map[string]int{"t": 9}
	offers := []placement.Offer{
		{Node: "full", Slots: 9, Free: 9, Warm: warm, ShortOfDisk: true},
		{Node: "saturated", Slots: 9, Free: 2, Warm: warm, Saturated: true},
		{Node: "sound", Slots: 9, Free: 1},
	}
	require.Equal(t, []placement.Part{{Node: "sound", Count: 1}}, placement.Plan(offers, 1, "t"))
	require.Equal(t, []placement.Part{{Node: "saturated", Count: 2}, {Node: "sound", Count: 1}}, placement.Plan(offers, 3, "t"))
	require.Len(t, placement.Plan(offers, 4, "t"), 3)

	var queue placement.Queue
	fork := &placement.Ticket{Count: 1, Digest: "t", Prefer: "full"}
	queue.Join(fork)
	queue.Serve(offers, time.Time{})
	require.Equal(t, []placement.Part{{Node: "sound", Count: 1}}, fork.Plan)
}
