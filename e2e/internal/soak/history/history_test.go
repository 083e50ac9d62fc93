package history_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/e2e/internal/soak/history"
)

func at(second int) time.Time { return time.Unix(int64(1000+second), 0).UTC() }

func span(call, ret int) history.Span { return history.Span{Call: at(call), Return: at(ret)} }

// lease is granted at from, and used every 10 s until it is released at to. Each call takes 2 s.
func lease(id, slot, left string, from, to int) history.Lease {
	l := history.Lease{
		ID: id, Grant: span(from, from+2), Release: span(to, to+2),
		Stays: []history.Stay{{Slot: slot, Began: at(from + 1), Left: left}},
	}
	for call := from + 5; call < to; call += 10 {
		l.Uses = append(l.Uses, span(call, call+2))
	}
	return l
}

func check(leases ...history.Lease) error {
	_, err := history.Check(leases)
	return err
}

func TestFindsTwoHoldersExactlyWhenThereAre(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var leases []history.Lease
		taken, shared := map[[2]int]bool{}, false
		for i := range rapid.IntRange(1, 6).Draw(t, "leases") {
			slot, from, length := rapid.IntRange(0, 2).Draw(t, "slot"), rapid.IntRange(0, 20).Draw(t, "from"), rapid.IntRange(1, 4).Draw(t, "length")
			for tick := from; tick < from+length; tick++ {
				shared = shared || taken[[2]int{slot, tick}]
				taken[[2]int{slot, tick}] = true
			}
			left := rapid.SampledFrom([]string{"released", "node_lost", ""}).Draw(t, "left")
			leases = append(leases, lease(fmt.Sprint(i), fmt.Sprint(slot), left, 10*from, 10*(from+length)))
		}
		if err := check(leases...); shared {
			require.ErrorContains(t, err, "had two holders")
		} else {
			require.NoError(t, err)
		}
	})
}

func TestAnIdleLeaseHoldsItsSlotUnlessItWasLost(t *testing.T) {
	idle, next := lease("a", "s", "released", 0, 100), lease("b", "s", "released", 50, 60)
	idle.Uses = idle.Uses[:1]
	require.ErrorContains(t, check(idle, next), "slot s had two holders")
	idle.Stays[0].Left = "node_lost"
	require.NoError(t, check(idle, next))
}

func TestAMovedLeaseHoldsEachSlotInTurn(t *testing.T) {
	moved := lease("a", "old", "paused", 0, 100)
	moved.Stays = append(moved.Stays, history.Stay{Slot: "new", Began: at(50), Left: "released"})
	require.NoError(t, check(moved, lease("b", "new", "released", 0, 40), lease("c", "old", "released", 60, 90)))
	require.ErrorContains(t, check(moved, lease("b", "new", "released", 0, 70)), "slot new")
	require.ErrorContains(t, check(moved, lease("c", "old", "released", 20, 90)), "slot old")
}

func TestALeaseNeedsASlot(t *testing.T) {
	nowhere := lease("a", "", "", 0, 10)
	nowhere.Stays = nil
	require.ErrorContains(t, check(nowhere), "no slot had it")
}

func TestReadsSlotsLogs(t *testing.T) {
	stays := history.Stays{}
	stays.Read("n2", "new", "1970-01-01T00:16:50.000Z Lease a began\n1970-01-01T00:16:51.000Z Lease a began\n1970-01-01T00:16:52.000Z Lease a left: rel")
	stays.Read("n1", "old", "Offering\n1970-01-01T00:16:40.000Z Lease a began\n1970-01-01T00:16:45.000Z Lease a left: paused\n")
	require.Equal(t, history.Stays{"a": {
		{Node: "n1", Slot: "old", Began: at(0), Left: "paused"},
		{Node: "n2", Slot: "new", Began: at(10)},
	}}, stays)
}
