// Package lease is a lease on its node: its states, its deadline, and the calls that reach its sandbox.
// It knows nothing of HTTP, and reaches Consul only through package shelf.
package lease

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/meter"
	"github.com/paddock-rl/paddock/driver/internal/metrics"
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/telemetry"
	"github.com/paddock-rl/paddock/internal/trajectory"
)

// Host is what the leases of one node share.
type Host struct {
	// Dir has a directory for each lease.
	Dir    string
	Stock  *spares.Pool
	Shelf  *snapshots.Cache
	Exit   *Exit
	Logger hclog.Logger
	// Spool is nil on a node that records no trajectories.
	Spool   *trajectory.Spool
	Meter   *meter.Meter
	Metrics *metrics.Node
	// Network returns the egress of a slot, or nil if the slot has gone.
	Network func(slot string) *egress.Pool
	// DiskLow reports whether the node is so short of disk that a guest's writes may fail.
	DiskLow func() bool
	// Changed is called, with no lock held, after a lease has failed, been reset, been paused or ended.
	Changed func(*Lease)
}

// Lease is safe for concurrent use.
type Lease struct {
	Terms

	host    *Host
	network *egress.Pool
	// recording guards the files of connections.
	recording sync.Mutex
	log       hclog.Logger
	// trail is nil until the lease is confirmed.
	trail atomic.Pointer[trajectory.Log]
	// spans is nil on a node that exports no traces.
	spans *telemetry.Commands
	// loadedAt is when this driver took the lease on.
	loadedAt time.Time
	// life is cancelled when the lease ends or the driver lets go of it.
	life    context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup
	// swapping is held across anything that replaces or saves the sandbox, or changes its egress list.
	swapping chan struct{}
	// unsaved asks for a checkpoint. It is nil for a lease that keeps none.
	unsaved chan struct{}

	// over repeats overLocked, for callers that hold the node's mutex.
	over atomic.Bool

	// mu is held across writes of the lease's own small files, so nothing that other leases need may wait for it.
	mu    sync.Mutex
	state state
	box   *instance.Instance // nil unless running
	gate  *egress.Gate       // likewise
	// account is nil until the lease is confirmed. It starts from handedOver, and used is its sum once the stay is over.
	account    *meter.Account
	handedOver meter.Reading
	used       *api.Consumption
	// inbound counts the connections to ports in the sandbox.
	inbound int
	// calls counts the calls under way. Unless it is fixed, the TTL runs only while there are none.
	calls    int
	deadline time.Time // View.ExpiresAt on the monotonic clock
	expiry   *time.Timer
	detached bool
	// stale says that the last write of the record failed.
	stale bool
	// awaitingGrant, if set, lets the sandbox run once the lease is confirmed.
	awaitingGrant func()
	// expiring, if set, calls off the pause that the end of the TTL began.
	expiring context.CancelFunc
	// frozen is set while calls are held back for a snapshot, and closed after.
	frozen chan struct{}
	// inside is the calls into the sandbox that are under way.
	inside []*call
	// leaving is set during an attempt at a move.
	leaving *attempt
	// evicted says that the slot is gone, and only Consul's word on a pause is outstanding.
	evicted bool
	// carried is what a move left of a fixed TTL, until that starts.
	carried time.Duration
	// disturbedAt says when each code in the disturbed list was last raised.
	disturbedAt map[string]time.Time
	// processBegan has the start of the processes that this driver began.
	processBegan map[string]time.Time
	// counted has the counters of the sandbox as they were when last inspected.
	counted sandbox.Usage
	execs   history
	keys    keyLog
}

// Confirm records that Consul holds the grant, and starts the TTL. It is safe to repeat.
func (l *Lease) Confirm() {
	l.mu.Lock()
	if l.state.Confirmed {
		l.mu.Unlock()
		return
	}
	l.state.Confirmed = true
	l.openAccountLocked()
	l.openTrailLocked()
	l.touchLocked()
	if l.carried > 0 {
		l.runForLocked(l.carried)
	}
	l.saveLocked()
	l.mu.Unlock()
	if l.awaitingGrant != nil {
		l.awaitingGrant()
	}
}

// Confirmed reports whether Confirm was called, by this driver or an earlier one.
func (l *Lease) Confirmed() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.state.Confirmed
}

// View returns the lease as callers see it. Looking does not start the TTL again.
func (l *Lease) View() api.Lease {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.viewLocked()
}

func (l *Lease) viewLocked() api.Lease {
	view := l.state.View
	view.Disturbed = append([]string{}, view.Disturbed...)
	if view.Labels == nil {
		view.Labels = map[string]string{}
	}
	view.Standby = l.box != nil && l.box.Standby()
	if !l.overLocked() && (l.ttlStandsLocked() || !l.state.Confirmed) {
		view.ExpiresAt = time.Now().Add(l.state.TTL).UTC()
	}
	return view
}

// Box returns the lease's present sandbox, or nil if it has none.
func (l *Lease) Box() *instance.Instance {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.box
}
