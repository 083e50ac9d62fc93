package core

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

var leaseID = regexp.MustCompile(`^[a-z0-9]{1,64}$`)

var errPlacedAgain = errors.New("the lease has just moved to another slot; try again")

// Absent is the error for a lease that has no node, because it has ended, is paused or is moving. It wraps the
// error that calls on such a lease get.
type Absent struct{ Lease api.Lease }

func (e Absent) Error() string { return e.Unwrap().Error() }
func (e Absent) Unwrap() error { return e.Lease.Err() }

func absent(lease api.Lease) bool {
	return lease.State == api.StateEnded || lease.State == api.StatePaused || lease.State == api.StateFailed && lease.Node == ""
}

// noSuchLease reads the same for another tenant's lease as for none.
func noSuchLease(id string) error {
	return api.Errorf(api.CodeNotFound, "there is no lease %.80q; it never existed, or it ended long ago", id)
}

// Route returns where a lease's calls go. It asks Consul only if no node answers for the lease.
func (a *Allocator) Route(ctx context.Context, tenant, id string) (Target, error) {
	target, ok := a.fleet.route(id)
	if !ok || a.fleet.deserted(target) {
		return a.Locate(ctx, tenant, id)
	}
	if target.Tenant != tenant {
		return Target{}, noSuchLease(id)
	}
	return target, nil
}

// deserted says that a lease has left a node which no longer answers, as when that was drained and shut down.
func (f *fleet) deserted(target Target) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return !target.member.up && !target.member.live[target.ID]
}

// Locate is Route by way of the lease's record, for when a node has disowned the lease or was lost.
// The node that it returns has just shown that it knows the lease.
func (a *Allocator) Locate(ctx context.Context, tenant, id string) (Target, error) {
	for {
		record, err := a.record(ctx, tenant, id)
		if err != nil {
			return Target{}, err
		}
		if target, err := a.locate(ctx, record); !errors.Is(err, errPlacedAgain) {
			return target, err
		}
	}
}

// record reads a tenant's lease. One that has been paused past its limit is ended first.
func (a *Allocator) record(ctx context.Context, tenant, id string) (ledger.Lease, error) {
	if !leaseID.MatchString(id) {
		return ledger.Lease{}, noSuchLease(id)
	}
	record, err := a.ledger.Leases.Get(ctx, id)
	if errors.Is(err, ledger.ErrNotFound) || err == nil && record.Tenant != tenant {
		return ledger.Lease{}, noSuchLease(id)
	}
	if err == nil && record.Overdue() {
		if err = a.ledger.Leases.EndPaused(ctx, record, api.ReasonExpired); err == nil {
			return a.ledger.Leases.Get(ctx, id)
		}
	}
	return record, err
}

func (a *Allocator) locate(ctx context.Context, record ledger.Lease) (Target, error) {
	if !record.Phase().Placed() {
		return Target{}, Absent{record.Lease}
	}
	m, leases, err := a.readOn(ctx, []ledger.Lease{record})
	if err != nil {
		return Target{}, err
	}
	if absent(leases[0]) {
		return Target{}, Absent{leases[0]}
	}
	return Target{routeOf(record), m}, nil
}

// Released tells the allocator that a node has ended or paused a lease, so that its next count of slots shows it.
func (a *Allocator) Released(target Target) { a.fleet.note(target, false) }

// readOn returns the present state of live records that share a node, in their order.
// The member is nil if the node is lost, and then they are all absent.
func (a *Allocator) readOn(ctx context.Context, records []ledger.Lease) (*member, []api.Lease, error) {
	m, err := a.nodeOf(ctx, records[0].NodeID)
	if err != nil {
		return nil, nil, err
	}
	known := map[string]api.Lease{}
	if m != nil {
		if known, err = a.ask(ctx, m, records); err != nil {
			return nil, nil, err
		}
	}
	leases := make([]api.Lease, len(records))
	for i, record := range records {
		lease, ok := known[record.Lease.ID]
		switch {
		case ok:
		case m == nil:
			lease, err = a.lose(ctx, record, "its node stopped answering")
		default:
			// Its allocator may have died between commit and confirm.
			var confirmed []api.Lease
			if confirmed, err = a.confirmOn(ctx, m, records[i:i+1]); err == nil {
				lease = confirmed[0]
			}
		}
		if err != nil {
			return nil, nil, err
		}
		leases[i] = lease
	}
	return m, leases, nil
}

// nodeOf returns nil for a node that was declared lost.
func (a *Allocator) nodeOf(ctx context.Context, id string) (*member, error) {
	if m := a.fleet.member(id); m != nil {
		return m, nil
	}
	if lost, err := a.ledger.Nodes.Lost(ctx, id); lost || err != nil {
		return nil, err
	}
	a.fleet.catchUp(ctx)
	if m := a.fleet.member(id); m != nil {
		return m, nil
	}
	return nil, fmt.Errorf("this allocator has not yet heard of node %s; try again", id)
}

func (a *Allocator) ask(ctx context.Context, m *member, records []ledger.Lease) (map[string]api.Lease, error) {
	call, cancel := m.brief(ctx)
	defer cancel()
	leases, err := m.client.Read(call, routesOf(records))
	return byID(leases), err
}

// confirmOn confirms the grant of records on their node, and returns their leases in order.
// Those for which the node has neither a hold nor a lease are ended: nothing can bring them about.
func (a *Allocator) confirmOn(ctx context.Context, m *member, records []ledger.Lease) ([]api.Lease, error) {
	call, cancel := m.brief(ctx)
	defer cancel()
	confirmed, err := m.client.Confirm(call, records[0].Placement())
	if err != nil && api.CodeOf(err) != api.CodeNotFound {
		return nil, err
	}
	known := byID(confirmed)
	if slices.ContainsFunc(records, func(r ledger.Lease) bool { return known[r.Lease.ID].ID == "" }) {
		if known, err = a.ask(ctx, m, records); err != nil {
			return nil, err
		}
	}
	leases := make([]api.Lease, len(records))
	for i, record := range records {
		var ok bool
		if leases[i], ok = known[record.Lease.ID]; !ok {
			if leases[i], err = a.lose(ctx, record, "its node no longer has it"); err != nil {
				return nil, err
			}
		} else if !absent(leases[i]) {
			a.fleet.note(Target{routeOf(record), m}, true)
		}
	}
	return leases, nil
}

// lose ends a lease as node_lost or rolls it back, unless it has left its node otherwise, and returns what became of it.
func (a *Allocator) lose(ctx context.Context, record ledger.Lease, detail string) (api.Lease, error) {
	if err := a.ledger.Leases.Lose(ctx, record, detail); err != nil {
		return api.Lease{}, err
	}
	final, err := a.ledger.Leases.Get(ctx, record.Lease.ID)
	if err == nil && final.Phase().Placed() {
		if err = errPlacedAgain; final.Epoch == record.Epoch {
			err = fmt.Errorf("lease %s is moving to another node; try again", record.Lease.ID)
		}
	}
	return final.Lease, err
}

func routeOf(record ledger.Lease) nodeapi.Route {
	return nodeapi.Route{ID: record.Lease.ID, Tenant: record.Tenant, Epoch: record.Epoch}
}

func routesOf(records []ledger.Lease) []nodeapi.Route {
	routes := make([]nodeapi.Route, len(records))
	for i, record := range records {
		routes[i] = routeOf(record)
	}
	return routes
}

func byID(leases []api.Lease) map[string]api.Lease {
	index := make(map[string]api.Lease, len(leases))
	for _, lease := range leases {
		index[lease.ID] = lease
	}
	return index
}
