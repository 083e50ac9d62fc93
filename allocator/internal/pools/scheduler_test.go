package pools

import (
	"cmp"
	"flag"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

func report(s *Scheduler, n *fleet.Node, seq int64, free int, store string) {
	s.Report(n, nodeapi.Event{Status: nodeapi.Status{
		Seq: seq, VolumeStore: store, Pools: []nodeapi.Pool{{Name: "p", Slots: 4, Free: free}},
	}}, false, 0)
}

func TestANodeIsAvoidedUntilItReportsAgain(t *testing.T) {
	s, n := NewScheduler(), &fleet.Node{ID: "a"}
	report(s, n, 1, 4, "")
	w := s.Join(Request{Pool: "p", Count: 1})
	share := (<-w.Turn)[0]
	s.Avoid(share, true)
	s.Requeue(w)
	require.Empty(t, w.Turn)

	report(s, n, 2, 4, "")
	require.Len(t, <-w.Turn, 1)
	s.Avoid(share, true)
	s.Requeue(w)
	require.Len(t, w.Turn, 1, "the news that the node was full has come already")
}

func TestLaterArrivalsYieldToAGroupElsewhere(t *testing.T) {
	s, now := NewScheduler(), time.Now()
	report(s, &fleet.Node{ID: "a"}, 1, 4, "")
	s.setTurns([]ledger.Turn{{Since: map[string]time.Time{"p": now}, Until: now.Add(time.Hour)}})
	earlier := s.Join(Request{Pool: "p", Count: 1, Arrived: now.Add(-time.Second)})
	later := s.Join(Request{Pool: "p", Count: 1, Arrived: now.Add(time.Second)})
	require.Len(t, earlier.Turn, 1)
	require.Empty(t, later.Turn)
	s.setTurns(nil)
	require.Len(t, later.Turn, 1)
}

func TestOnlySlotsThatFitAndAreOfferedGetReserved(t *testing.T) {
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		require.NoError(t, flag.Set("rapid.seed", "1"))
	}
	rapid.Check(t, func(t *rapid.T) {
		s := NewScheduler()
		nodes := rapid.SampledFrom([]*fleet.Node{{ID: "a"}, {ID: "b"}, {ID: "c"}})
		free := map[*fleet.Node]int{}
		var waiters []*Waiter
		requests, reserved := map[*Waiter]Request{}, map[*Waiter][]Share{}
		t.Repeat(map[string]func(*rapid.T){
			"report": func(t *rapid.T) {
				n := nodes.Draw(t, "node")
				free[n] = rapid.IntRange(0, 4).Draw(t, "free")
				report(s, n, 1, free[n], n.ID)
			},
			"lose": func(t *rapid.T) {
				n := nodes.Draw(t, "node")
				free[n] = 0
				if rapid.Bool().Draw(t, "for good") {
					s.Remove(n)
				} else {
					s.Down(n)
				}
			},
			"join": func(t *rapid.T) {
				r := Request{Pool: "p", Count: rapid.IntRange(1, 5).Draw(t, "count")}
				if rapid.Bool().Draw(t, "volume") {
					r.Volumes, r.VolumeStore = []api.VolumeMount{{}}, nodes.Draw(t, "store").ID
				}
				w := s.Join(r)
				waiters, requests[w] = append(waiters, w), r
			},
			"leave": func(*rapid.T) {
				if len(waiters) > 0 {
					s.Leave(waiters[0])
					delete(reserved, waiters[0])
					waiters = waiters[1:]
				}
			},
			"": func(t *rapid.T) {
				for _, w := range waiters {
					if len(w.Turn) == 0 {
						continue
					}
					require.Nil(t, reserved[w], "a request is served once")
					reserved[w] = <-w.Turn
					count := 0
					for _, share := range reserved[w] {
						count += share.Count
						require.Equal(t, cmp.Or(requests[w].VolumeStore, share.Node.ID), share.VolumeStore)
						require.LessOrEqual(t, reservedOn(share.Node, reserved), free[share.Node])
					}
					require.Equal(t, requests[w].Count, count)
				}
				require.Equal(t, len(waiters)-len(reserved), s.Summary("p").Waiting)
			},
		})
	})
}

func reservedOn(n *fleet.Node, reserved map[*Waiter][]Share) (count int) {
	for _, shares := range reserved {
		for _, share := range shares {
			if share.Node == n {
				count += share.Count
			}
		}
	}
	return count
}
