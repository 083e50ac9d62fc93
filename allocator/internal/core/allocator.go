// Package core places leases on the slots that nodes offer, and finds them again.
//
// An allocator has no state of its own: Consul has the records and the nodes have the slots, so any
// number can run. Errors meant for callers are of type *api.Error. Package httpapi serves all this.
package core

import (
	"cmp"
	"context"
	"crypto/tls"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// Config is what an Allocator needs. Periods that are zero take their defaults.
type Config struct {
	Ledger *ledger.Ledger
	// NodeTLS is what node.Certs.Client returns.
	NodeTLS *tls.Config
	Logger  hclog.Logger
	// Templates may be left empty. Names can then be leased, but nothing is built.
	Templates templates.Config
	// Nomad sizes the elastic pools. With nil, every pool keeps the count of its job.
	Nomad *nomad.Client

	// LostAfter is how long a node's Consul check and direct probes must both fail: 20 s.
	LostAfter time.Duration
	// ProbeEvery is the period of those probes: 1 s.
	ProbeEvery time.Duration
	// Retain is how long an ended lease stays readable, at least: 10 min.
	Retain time.Duration
	// KeepTrajectories is DefaultKeepTrajectories by default.
	KeepTrajectories time.Duration
	// KeepUsage is DefaultKeepUsage by default.
	KeepUsage time.Duration
	// SweepEvery is the period of the sweep: a tenth of Retain, and at most 1 min.
	SweepEvery time.Duration
	// RetryEvery is the pause before Consul or a node is tried again: 250 ms.
	RetryEvery time.Duration
	// LoadTimeout is how long a request waits for its sandboxes once it has slots: 10 min.
	LoadTimeout time.Duration
	// MoveWait is how long a call waits for a slot when Nomad has stopped its lease's: 1 min.
	MoveWait time.Duration
}

// callTimeout bounds the calls to a node that do not wait for anything.
const callTimeout = 10 * time.Second

// Allocator grants and finds leases. It is safe for concurrent use.
type Allocator struct {
	config    Config
	id        string
	ledger    *ledger.Ledger
	log       hclog.Logger
	fleet     *fleet
	flights   flights
	templates *templates.Catalog
	tenants   *tenants.Directory
	// gates has a *gate for each tenant that has had a quota on leases.
	gates sync.Map
	// notes has the records that wait to be added to trajectories.
	notes        chan api.Record
	droppedNotes atomic.Int64
	metrics      metrics
	// summing has an entry for each sum of usage that is under way.
	summing chan struct{}

	draining <-chan struct{}
	drain    context.CancelFunc
	stop     context.CancelFunc
	loops    sync.WaitGroup
}

// New starts an Allocator, which needs neither Consul nor any node to be up yet.
func New(config Config) *Allocator {
	config.LostAfter = cmp.Or(config.LostAfter, 20*time.Second)
	config.ProbeEvery = cmp.Or(config.ProbeEvery, time.Second)
	config.Retain = cmp.Or(config.Retain, 10*time.Minute)
	config.SweepEvery = cmp.Or(config.SweepEvery, min(config.Retain/10, time.Minute))
	config.KeepTrajectories = cmp.Or(config.KeepTrajectories, DefaultKeepTrajectories)
	config.KeepUsage = cmp.Or(config.KeepUsage, DefaultKeepUsage)
	config.RetryEvery = cmp.Or(config.RetryEvery, 250*time.Millisecond)
	config.LoadTimeout = cmp.Or(config.LoadTimeout, 10*time.Minute)
	config.MoveWait = cmp.Or(config.MoveWait, api.DefaultWait)
	if config.Logger == nil {
		config.Logger = hclog.NewNullLogger()
	}
	ctx, stop := context.WithCancel(context.Background())
	open, drain := context.WithCancel(ctx)
	a := &Allocator{
		config: config, id: api.NewID(), ledger: config.Ledger, log: config.Logger, fleet: newFleet(),
		draining: open.Done(), drain: drain, stop: stop, notes: make(chan api.Record, noteBacklog),
		metrics: newMetrics(), summing: make(chan struct{}, sumsAtOnce),
	}
	a.ledger = a.ledger.Counting(a.metrics.ended)
	a.tenants = tenants.New(a.ledger)
	a.loops.Go(func() { a.followTenants(ctx) })
	a.templates = templates.New(config.Templates, a.ledger, cluster{a}, a.log)
	for _, loop := range []func(context.Context){a.followNodes, a.followElastic, a.followTurns, a.announceTurns, a.noticeRepeats, a.campaign} {
		a.loops.Go(func() { loop(ctx) })
	}
	a.loops.Go(func() { a.patrol(ctx, false) })
	a.loops.Go(func() { a.sendNotes(ctx) })
	return a
}

// Drain sends the requests that wait for a slot to another allocator, now and from now on.
func (a *Allocator) Drain() { a.drain() }

// Close stops the Allocator and cuts the calls that it carries. Only the leases of its builds are affected.
func (a *Allocator) Close() {
	a.templates.Close() // It needs the nodes, to release those.
	a.stop()
	a.loops.Wait()
}

// repeat calls step until ctx is done, with a pause after each failure. It logs the first of a run of failures.
func (a *Allocator) repeat(ctx context.Context, doing string, step func() error) {
	for failing := false; ctx.Err() == nil; {
		err := step()
		if err != nil && !failing && ctx.Err() == nil {
			a.log.Warn("cannot "+doing+"; trying again", "error", err)
		}
		if failing = err != nil; failing {
			_ = clock.Sleep(ctx, a.config.RetryEvery)
		}
	}
}

// every calls step until ctx is done, with a pause before each call.
func (a *Allocator) every(ctx context.Context, period time.Duration, doing string, step func() error) {
	a.repeat(ctx, doing, func() error {
		if err := clock.Sleep(ctx, period); err != nil {
			return err
		}
		return step()
	})
}
