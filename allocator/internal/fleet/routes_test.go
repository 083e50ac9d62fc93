package fleet

import (
	"crypto/tls"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// spy calls itself at each Report.
type spy func(live int)

func (s spy) Report(_ *Node, _ nodeapi.Event, _ bool, live int) { s(live) }
func (spy) Down(*Node)                                          {}
func (spy) Remove(*Node)                                        {}

func newFleet(t *testing.T, observer spy) *Fleet {
	f := New(nil, &tls.Config{MinVersion: tls.VersionTLS13}, observer, loop.Runner{})
	f.setNodes(t.Context(), []ledger.Node{{ID: "a", Addr: "127.0.0.1:1"}, {ID: "b", Addr: "127.0.0.1:2"}})
	return f
}

func granted(epoch uint64) nodeapi.Event {
	return nodeapi.Event{Granted: []nodeapi.Route{{ID: "lease", Epoch: epoch}}}
}

func TestARouteFollowsTheLatestEpochAndOutlastsItsLease(t *testing.T) {
	f := newFleet(t, func(int) {})
	a, b := f.Node("a"), f.Node("b")
	f.apply(b, granted(2), true)
	f.apply(a, granted(1), true)
	require.Equal(t, "b", f.Host("lease"))

	f.apply(b, nodeapi.Event{Gone: []string{"lease"}}, false)
	require.Empty(t, f.Host("lease"))
	target, usable := f.Route("lease")
	require.True(t, usable, "the node still answers for a lease that has ended")
	require.Same(t, b, target.Node)
	b.up = false
	_, usable = f.Route("lease")
	require.False(t, usable)

	b.expiring[0].at = time.Now().Add(-2 * keepRoute)
	f.apply(b, nodeapi.Event{}, false)
	require.Empty(t, f.routes)
}

func TestALostNodeLosesItsRoutesAndItsCalls(t *testing.T) {
	f := newFleet(t, func(int) {})
	a := f.Node("a")
	f.apply(a, granted(1), true)
	call, cancel := a.Bind(t.Context())
	defer cancel()
	f.setNodes(t.Context(), []ledger.Node{{ID: "a", Addr: a.Addr, Lost: true}})
	<-call.Done()
	f.apply(a, granted(1), false)
	f.Note(Target{granted(1).Granted[0], a}, true)
	require.Empty(t, f.routes)
	_, losing := f.Suspects()
	require.Equal(t, []string{"a"}, losing)
}

func TestAChangeIsPendingUntilTheObserverHasIt(t *testing.T) {
	var f *Fleet
	f = newFleet(t, func(live int) { require.Len(t, f.pending, live) })
	a := f.Node("a")
	f.apply(a, nodeapi.Event{}, true)
	target := Target{granted(1).Granted[0], a}
	f.Note(target, true)
	seen := f.pending["lease"].seen
	f.apply(a, granted(1), false)
	<-seen
	f.Note(target, true)
	require.Empty(t, f.pending, "the watch has reported it already")
}
