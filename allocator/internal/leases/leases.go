// Package leases finds, reads, lists and releases the leases that have been granted.
//
// A lease's record in Consul says which node has it, and that node knows its present state. Where the two
// disagree, this package completes the grant or records the loss.
package leases

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// readTimeout is how long a list waits for a node before it shows the records instead.
const readTimeout = 3 * time.Second

var idPattern = regexp.MustCompile(`^[a-z0-9]{1,64}$`)

var (
	// ErrResumed says that a lease without a slot has been placed, changed or ended by another call.
	ErrResumed     = errors.New("the lease is no longer paused")
	errPlacedAgain = errors.New("the lease has just moved to another slot; try again")
)

// Absent is the error for a lease that has no node, because it has ended, is paused or is moving. It wraps the
// error that calls on such a lease get.
type Absent struct{ Lease api.Lease }

func (e Absent) Error() string { return e.Unwrap().Error() }
func (e Absent) Unwrap() error { return e.Lease.Err() }

// AbsentPhase returns the lease of an Absent error, and its phase. For any other error the phase is empty.
func AbsentPhase(err error) (api.Lease, lifecycle.Phase) {
	if absent, ok := errors.AsType[Absent](err); ok {
		return absent.Lease, lifecycle.OfRecord(absent.Lease, false, false)
	}
	return api.Lease{}, ""
}

// noSuchLease reads the same for another tenant's lease as for none.
func noSuchLease(id string) error {
	return api.Errorf(api.CodeNotFound, "there is no lease %.80q; it never existed, or it ended long ago", id)
}

// Locator finds leases. It has no state of its own.
type Locator struct {
	Fleet  *fleet.Fleet
	Ledger *ledger.Ledger
	Log    hclog.Logger
}

// Route returns where a lease's calls go. It asks Consul only if no node answers for the lease.
func (l *Locator) Route(ctx context.Context, tenant, id string) (fleet.Target, error) {
	target, usable := l.Fleet.Route(id)
	if !usable {
		return l.Locate(ctx, tenant, id)
	}
	if target.Tenant != tenant {
		return fleet.Target{}, noSuchLease(id)
	}
	return target, nil
}

// Locate is Route by way of the lease's record, for when a node has disowned the lease or was lost.
// The node that it returns has just shown that it knows the lease.
func (l *Locator) Locate(ctx context.Context, tenant, id string) (fleet.Target, error) {
	for {
		record, err := l.Record(ctx, tenant, id)
		if err != nil {
			return fleet.Target{}, err
		}
		if target, _, err := l.Read(ctx, record); !errors.Is(err, errPlacedAgain) {
			return target, err
		}
	}
}

// Record reads the record of a tenant's lease. One that has been paused past its limit is ended first.
func (l *Locator) Record(ctx context.Context, tenant, id string) (ledger.Lease, error) {
	if !idPattern.MatchString(id) {
		return ledger.Lease{}, noSuchLease(id)
	}
	record, err := l.Ledger.Leases.Get(ctx, id)
	if errors.Is(err, ledger.ErrNotFound) || err == nil && record.Tenant != tenant {
		return ledger.Lease{}, noSuchLease(id)
	}
	if err == nil && record.Overdue() {
		if err = l.Ledger.Leases.EndPaused(ctx, record, api.ReasonExpired); err == nil {
			return l.Ledger.Leases.Get(ctx, id)
		}
	}
	return record, err
}

// CheckWaiting returns ErrResumed unless a lease still waits for a slot as it did when its record was read.
func (l *Locator) CheckWaiting(ctx context.Context, before ledger.Lease) error {
	now, err := l.Ledger.Leases.Get(ctx, before.Lease.ID)
	if err == nil && (!now.Phase().Unplaced() || now.Epoch != before.Epoch || now.Amended != before.Amended) {
		return ErrResumed
	}
	return err
}

// Read returns a lease's node, and the lease as that node sees it. If it has no node, the error is Absent.
func (l *Locator) Read(ctx context.Context, record ledger.Lease) (fleet.Target, api.Lease, error) {
	if !record.Phase().Placed() {
		return fleet.Target{}, api.Lease{}, Absent{record.Lease}
	}
	n, found, err := l.readOn(ctx, []ledger.Lease{record})
	if err != nil {
		return fleet.Target{}, api.Lease{}, err
	}
	if !lifecycle.Of(found[0]).Placed() {
		return fleet.Target{}, api.Lease{}, Absent{found[0]}
	}
	return fleet.Target{Route: routeOf(record), Node: n}, found[0], nil
}

// Current returns the leases of records as their nodes see them, or as recorded where a node does not answer.
func (l *Locator) Current(ctx context.Context, records []ledger.Lease) []api.Lease {
	found := make([]api.Lease, len(records))
	byNode := map[string][]int{}
	for i, record := range records {
		found[i] = record.Lease
		if record.Phase().Placed() {
			byNode[record.NodeID] = append(byNode[record.NodeID], i)
		}
	}
	var reads errgroup.Group
	reads.SetLimit(fleet.FanOut)
	for _, indexes := range byNode {
		reads.Go(func() error {
			onNode := make([]ledger.Lease, len(indexes))
			for j, i := range indexes {
				onNode[j] = records[i]
			}
			call, cancel := context.WithTimeout(ctx, readTimeout)
			defer cancel()
			_, live, err := l.readOn(call, onNode)
			for j, lease := range live {
				found[indexes[j]] = lease
			}
			return err
		})
	}
	if err := reads.Wait(); err != nil {
		l.Log.Debug("showing records in place of live leases", "error", err)
	}
	return found
}

// readOn returns the present state of live records that share a node, in their order.
// The node is nil if it is lost, and then none of the leases is placed.
func (l *Locator) readOn(ctx context.Context, records []ledger.Lease) (*fleet.Node, []api.Lease, error) {
	n, err := l.Fleet.Find(ctx, records[0].NodeID)
	if err != nil {
		return nil, nil, err
	}
	known := map[string]api.Lease{}
	if n != nil {
		if known, err = ask(ctx, n, records); err != nil {
			return nil, nil, err
		}
	}
	found := make([]api.Lease, len(records))
	for i, record := range records {
		lease, ok := known[record.Lease.ID]
		switch {
		case ok:
		case n == nil:
			lease, err = l.lose(ctx, record, "its node stopped answering")
		default:
			// Its allocator may have died between commit and confirm.
			var confirmed []api.Lease
			if confirmed, err = l.Confirm(ctx, n, records[i:i+1]); err == nil {
				lease = confirmed[0]
			}
		}
		if err != nil {
			return nil, nil, err
		}
		found[i] = lease
	}
	return n, found, nil
}

func ask(ctx context.Context, n *fleet.Node, records []ledger.Lease) (map[string]api.Lease, error) {
	call, cancel := n.BindShort(ctx)
	defer cancel()
	found, err := n.Client.Read(call, RoutesOf(records))
	return byID(found), err
}

// Confirm confirms the grant of records on their node, and returns their leases in order.
// Those for which the node has neither a hold nor a lease are ended: nothing can bring them about.
func (l *Locator) Confirm(ctx context.Context, n *fleet.Node, records []ledger.Lease) ([]api.Lease, error) {
	call, cancel := n.BindShort(ctx)
	defer cancel()
	confirmed, err := n.Client.Confirm(call, records[0].Placement())
	if err != nil && api.CodeOf(err) != api.CodeNotFound {
		return nil, err
	}
	known := byID(confirmed)
	if slices.ContainsFunc(records, func(r ledger.Lease) bool { return known[r.Lease.ID].ID == "" }) {
		if known, err = ask(ctx, n, records); err != nil {
			return nil, err
		}
	}
	found := make([]api.Lease, len(records))
	for i, record := range records {
		lease, ok := known[record.Lease.ID]
		if !ok {
			if lease, err = l.lose(ctx, record, "its node no longer has it"); err != nil {
				return nil, err
			}
		} else if lifecycle.Of(lease).Placed() {
			l.Fleet.Note(fleet.Target{Route: routeOf(record), Node: n}, true)
		}
		found[i] = lease
	}
	return found, nil
}

// lose ends a lease as node_lost or rolls it back, unless it has left its node otherwise, and returns what became of it.
func (l *Locator) lose(ctx context.Context, record ledger.Lease, detail string) (api.Lease, error) {
	if err := l.Ledger.Leases.Lose(ctx, record, detail); err != nil {
		return api.Lease{}, err
	}
	final, err := l.Ledger.Leases.Get(ctx, record.Lease.ID)
	switch {
	case err != nil || !final.Phase().Placed():
		return final.Lease, err
	case final.Epoch == record.Epoch:
		return final.Lease, fmt.Errorf("lease %s is moving to another node; try again", record.Lease.ID)
	}
	return final.Lease, errPlacedAgain
}

func routeOf(record ledger.Lease) nodeapi.Route {
	return nodeapi.Route{ID: record.Lease.ID, Tenant: record.Tenant, Epoch: record.Epoch}
}

// RoutesOf returns how a node knows each of records.
func RoutesOf(records []ledger.Lease) []nodeapi.Route {
	routes := make([]nodeapi.Route, len(records))
	for i, record := range records {
		routes[i] = routeOf(record)
	}
	return routes
}

func byID(found []api.Lease) map[string]api.Lease {
	index := make(map[string]api.Lease, len(found))
	for _, lease := range found {
		index[lease.ID] = lease
	}
	return index
}

// Filter selects a page of one tenant's leases.
type Filter struct {
	// Labels must all match.
	Labels map[string]string
	States []api.State
	// After is the Next of the page before.
	After string
	Limit int
	// NewestFirst reverses the order.
	NewestFirst bool
}

// List returns leases in the order of their creation.
func (l *Locator) List(ctx context.Context, tenant string, filter Filter) (api.LeaseList, error) {
	list := api.LeaseList{Leases: []api.Lease{}}
	var batch []ledger.Lease
	flush := func() {
		for _, lease := range l.Current(ctx, batch) {
			if slices.Contains(filter.States, lease.State) {
				list.Leases = append(list.Leases, lease)
			}
		}
		batch = batch[:0]
	}
	// A node may have ended a lease whose record is still live, so those are read for any state.
	within := ledger.Range{Live: true, Ended: slices.Contains(filter.States, api.StateEnded), After: filter.After, Reverse: filter.NewestFirst}
	for record, err := range l.Ledger.Leases.List(ctx, within) {
		if err != nil {
			return api.LeaseList{}, err
		}
		if matches(record, tenant, filter.Labels) {
			batch = append(batch, record)
		}
		// Reading one past the limit shows whether there is another page.
		if len(batch) > filter.Limit {
			flush()
		}
		if len(list.Leases) > filter.Limit {
			break
		}
	}
	flush()
	if len(list.Leases) > filter.Limit {
		list.Leases = list.Leases[:filter.Limit]
		list.Next = list.Leases[filter.Limit-1].ID
	}
	return list, nil
}

func matches(record ledger.Lease, tenant string, labels map[string]string) bool {
	for key, want := range labels {
		if value, ok := record.Lease.Labels[key]; !ok || value != want {
			return false
		}
	}
	return record.Tenant == tenant
}

// Live returns the live records for which keep is true.
func (l *Locator) Live(ctx context.Context, keep func(ledger.Lease) bool) ([]ledger.Lease, error) {
	var records []ledger.Lease
	for record, err := range l.Ledger.Leases.List(ctx, ledger.Range{Live: true}) {
		if err != nil {
			return nil, err
		}
		if keep(record) {
			records = append(records, record)
		}
	}
	return records, nil
}

// ReleaseLabelled ends every lease of a tenant that has all of labels.
func (l *Locator) ReleaseLabelled(ctx context.Context, tenant string, labels map[string]string) error {
	if len(labels) == 0 {
		return api.Errorf(api.CodeInvalid, "give at least one label=key=value; without one this would release every lease")
	}
	records, err := l.Live(ctx, func(record ledger.Lease) bool { return matches(record, tenant, labels) })
	if err != nil {
		return err
	}
	return l.ReleaseAll(ctx, records)
}

// ReleaseAll ends the leases of records. If some cannot be ended, it ends the rest and fails.
func (l *Locator) ReleaseAll(ctx context.Context, records []ledger.Lease) error {
	var releases errgroup.Group
	releases.SetLimit(fleet.FanOut)
	for _, record := range records {
		releases.Go(func() error {
			if err := l.release(ctx, record); err != nil {
				// Whatever the node said, the caller's request was sound and can be repeated.
				return api.Errorf(api.CodeUnavailable, "release lease %s: %v", record.Lease.ID, err)
			}
			return nil
		})
	}
	return releases.Wait()
}

// Release ends a lease, with or without a node.
func (l *Locator) Release(ctx context.Context, tenant, id string) error {
	record, err := l.Record(ctx, tenant, id)
	if err != nil {
		return err
	}
	return l.release(ctx, record)
}

func (l *Locator) release(ctx context.Context, record ledger.Lease) error {
	target, _, err := l.Read(ctx, record)
	switch _, phase := AbsentPhase(err); {
	case phase == lifecycle.Ended:
		return nil
	case phase.Unplaced():
		if err := l.Ledger.Leases.EndPaused(ctx, record, api.ReasonReleased); err != nil {
			return err
		}
		// Whether that ended it or a resume came first, the record says what is left to do.
		return l.Release(ctx, record.Tenant, record.Lease.ID)
	case err != nil:
		return err
	}
	call, cancel := target.Node.Bind(ctx)
	defer cancel()
	if err := target.Node.Client.Release(call, target.Route); err != nil {
		return err
	}
	l.Fleet.Note(target, false)
	return nil
}
