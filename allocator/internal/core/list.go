package core

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
)

const (
	// fanOut bounds the calls to nodes that one request makes at once.
	fanOut = 32
	// readTimeout is how long a list waits for a node before it shows the records instead.
	readTimeout = 3 * time.Second
)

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
func (a *Allocator) List(ctx context.Context, tenant string, filter Filter) (api.LeaseList, error) {
	list := api.LeaseList{Leases: []api.Lease{}}
	var batch []ledger.Lease
	flush := func() {
		for _, lease := range a.current(ctx, batch) {
			if slices.Contains(filter.States, lease.State) {
				list.Leases = append(list.Leases, lease)
			}
		}
		batch = batch[:0]
	}
	// A node may have ended a lease whose record is still live, so those are read for any state.
	within := ledger.Range{Live: true, Ended: slices.Contains(filter.States, api.StateEnded), After: filter.After, Reverse: filter.NewestFirst}
	for record, err := range a.ledger.Leases.List(ctx, within) {
		if err != nil {
			return api.LeaseList{}, err
		}
		if !matches(record, tenant, filter.Labels) {
			continue
		}
		// Reading one past the limit shows whether there is another page.
		if batch = append(batch, record); len(batch) > filter.Limit {
			if flush(); len(list.Leases) > filter.Limit {
				break
			}
		}
	}
	if flush(); len(list.Leases) > filter.Limit {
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

// current returns the leases of records as their nodes see them, or as recorded where a node does not answer.
func (a *Allocator) current(ctx context.Context, records []ledger.Lease) []api.Lease {
	leases := make([]api.Lease, len(records))
	places := map[string][]int{}
	for i, record := range records {
		if leases[i] = record.Lease; record.Phase().Placed() {
			places[record.NodeID] = append(places[record.NodeID], i)
		}
	}
	var reads errgroup.Group
	reads.SetLimit(fanOut)
	for _, indexes := range places {
		reads.Go(func() error {
			onNode := make([]ledger.Lease, len(indexes))
			for j, i := range indexes {
				onNode[j] = records[i]
			}
			call, cancel := context.WithTimeout(ctx, readTimeout)
			defer cancel()
			_, live, err := a.readOn(call, onNode)
			for j, lease := range live {
				leases[indexes[j]] = lease
			}
			return err
		})
	}
	if err := reads.Wait(); err != nil {
		a.log.Debug("showing records in place of live leases", "error", err)
	}
	return leases
}

// Release ends every lease of a tenant that has all of labels. If some cannot be ended, it ends the rest and fails.
func (a *Allocator) Release(ctx context.Context, tenant string, labels map[string]string) error {
	if len(labels) == 0 {
		return api.Errorf(api.CodeInvalid, "give at least one label=key=value; without one this would release every lease")
	}
	var records []ledger.Lease
	for record, err := range a.ledger.Leases.List(ctx, ledger.Range{Live: true}) {
		if err != nil {
			return err
		}
		if matches(record, tenant, labels) {
			records = append(records, record)
		}
	}
	return a.releaseAll(ctx, records)
}

func (a *Allocator) releaseAll(ctx context.Context, records []ledger.Lease) error {
	var releases errgroup.Group
	releases.SetLimit(fanOut)
	for _, record := range records {
		releases.Go(func() error {
			if err := a.release(ctx, record); err != nil {
				// Whatever the node said, the caller's request was sound and can be repeated.
				return api.Errorf(api.CodeUnavailable, "release lease %s: %v", record.Lease.ID, err)
			}
			return nil
		})
	}
	return releases.Wait()
}

func (a *Allocator) release(ctx context.Context, record ledger.Lease) error {
	target, err := a.locate(ctx, record)
	if gone, ok := errors.AsType[Absent](err); ok && gone.Lease.State == api.StateEnded {
		return nil
	} else if ok {
		// Whether that ended it or a resume came first, the record says what is left to do.
		if err := a.ledger.Leases.EndPaused(ctx, record, api.ReasonReleased); err != nil {
			return err
		}
		return a.ReleasePaused(ctx, record.Tenant, record.Lease.ID)
	}
	if err != nil {
		return err
	}
	call, cancel := target.Bind(ctx)
	defer cancel()
	if err := target.Node().Release(call, target.Route); err != nil {
		return err
	}
	a.Released(target)
	return nil
}
