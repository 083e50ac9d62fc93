package lease

import (
	"sync/atomic"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/meter"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/trajectory"
	"github.com/paddock-rl/paddock/internal/usage"
)

// recorder keeps the trajectory and the usage of one placement. Both begin when the lease is confirmed, and until
// then nothing is kept. It may be called with any lock held.
type recorder struct {
	spool   *trajectory.Spool
	meter   *meter.Meter
	subject usage.Subject

	trajectory atomic.Pointer[trajectory.Log]
	account    atomic.Pointer[meter.Account]
}

func (r *recorder) add(record api.Record) { r.trajectory.Load().Add(record) }

func (r *recorder) openTrajectory() {
	r.trajectory.Store(r.spool.Log(r.subject.Tenant, r.subject.Lease, r.subject.Epoch))
}

// begin is for a lease that has just been confirmed. isNew says that it adds to its tenant's count of leases.
func (r *recorder) begin(s storedState, inst *instance.Instance, isNew bool) {
	r.account.Store(r.meter.Begin(r.subject, isNew, readingOf(inst)))
	r.openTrajectory()
	if s.Opening != nil {
		opening := *s.Opening
		opening.Egress = s.View.Egress
		r.add(api.Record{Kind: api.KindStart, Start: &opening})
	}
	if s.View.State != api.StateRunning {
		r.transition(s.View, nil, nil)
	}
}

// resumeAccount goes on counting for an earlier driver's lease, whose sandbox is inst if it still has one.
func (r *recorder) resumeAccount(inst *instance.Instance) {
	if inst != nil && inst.Err() != nil { // nobody knows when it died
		inst = nil
	}
	r.account.Store(r.meter.Resume(r.subject, readingOf(inst)))
}

// transition records that the lease has become view, and has gone from one sandbox to the next. Either may be nil.
func (r *recorder) transition(view api.Lease, old, next *instance.Instance) {
	var used *api.Consumption
	if lifecycle.Of(view).Placed() {
		r.account.Load().Swap(readingOf(old), readingOf(next))
	} else {
		used = new(r.account.Load().End(readingOf(old)))
	}
	if next == nil {
		r.add(api.Record{Kind: api.KindState, Usage: used, State: &api.StateChange{
			State: view.State, Reason: view.Reason, Fault: view.Fault, Detail: view.Detail, Disturbed: view.Disturbed,
		}})
	}
}

func readingOf(inst *instance.Instance) meter.Reading {
	if inst == nil {
		return meter.Reading{}
	}
	gauge := inst.Gauge()
	return meter.Reading{Sandbox: inst.ID, CPU: gauge.CPU(), Slept: gauge.Slept, MemoryBytes: gauge.MemoryBytes, Asleep: gauge.Asleep}
}
