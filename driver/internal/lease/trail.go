package lease

import (
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Record adds to the lease's trajectory, which begins when the lease is confirmed. It may be called with any lock held.
func (l *Lease) Record(record api.Record) { l.trail.Load().Add(record) }

// Recorded says whether Record keeps anything.
func (l *Lease) Recorded() bool { return l.trail.Load() != nil }

// openingOf returns the first record of the stay that req asks for.
func openingOf(req nodeapi.HoldRequest, s state) *api.Start {
	opening := &api.Start{
		Request: req.Request, TemplateDigest: req.TemplateDigest, Step: s.View.Step,
		Node: s.View.Node, Shape: s.Origin.PublicShape(),
	}
	if req.Start != nil {
		opening.Snapshot, opening.Parent = req.Start.ID, req.Start.Lease
	}
	return opening
}

// openTrailLocked begins the trajectory of a lease that is confirmed, or goes on with it.
func (l *Lease) openTrailLocked() {
	l.trail.Store(l.host.Spool.Log(l.Tenant, l.ID, l.Epoch))
	if opening := l.state.Opening; opening != nil {
		opening.Egress, l.state.Opening = l.state.View.Egress, nil
		if l.Record(api.Record{Kind: api.KindStart, Start: opening}); l.state.View.State != api.StateRunning {
			l.recordStateLocked()
		}
	}
}

func (l *Lease) recordStateLocked() {
	view := l.state.View
	l.Record(api.Record{Kind: api.KindState, Usage: l.used, State: &api.StateChange{
		State: view.State, Reason: view.Reason, Fault: view.Fault, Detail: view.Detail, Disturbed: view.Disturbed,
	}})
}
