package core

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// errResumed says that the paused lease of an order has been resumed or ended by another call.
var errResumed = errors.New("the lease is no longer paused")

// Resume places a paused lease again, and so acknowledges a rollback. A lease that runs is returned as it is.
func (a *Allocator) Resume(ctx context.Context, tenant, key, id string, request api.ResumeRequest) (api.Lease, error) {
	arrived := time.Now()
	leave, err := a.enterResume(ctx, tenant, id)
	if err != nil {
		return api.Lease{}, err
	}
	defer leave()
	for first := true; ; first = false {
		record, err := a.record(ctx, tenant, id)
		if err != nil {
			return api.Lease{}, err
		}
		if !record.Phase().Unplaced() {
			return a.present(ctx, record)
		}
		if record.Lease.State == api.StateFailed { // it was moved, and needs a slot only for a reset
			return record.Lease, nil
		}
		// A rollback that came after this call was first made is one that the caller has yet to hear of.
		if !first || record.Lease.RolledBack != nil && key != "" && key == record.ResumeKey {
			return api.Lease{}, Absent{record.Lease}
		}
		record.ResumeKey = key
		o, err := a.resumption(ctx, record, request)
		if err != nil {
			return api.Lease{}, err
		}
		o.arrived, o.deadline = arrived, arrived.Add(api.Duration(request.WaitSeconds, api.DefaultWait))
		group, err := a.place(ctx, o)
		if err == nil {
			return group.Leases[0], group.Leases[0].Err()
		}
		if !errors.Is(a.stillPaused(ctx, o), errResumed) {
			return api.Lease{}, err
		}
	}
}

// present returns a lease that has a node as that node sees it.
func (a *Allocator) present(ctx context.Context, record ledger.Lease) (api.Lease, error) {
	lease := record.Lease
	if record.Phase().Placed() {
		_, leases, err := a.readOn(ctx, []ledger.Lease{record})
		if err != nil {
			return api.Lease{}, err
		}
		lease = leases[0]
	}
	if absent(lease) {
		return api.Lease{}, Absent{lease}
	}
	return lease, nil
}

// resumption returns the order that places a paused lease.
func (a *Allocator) resumption(ctx context.Context, record ledger.Lease, request api.ResumeRequest) (o *order, err error) {
	if record.Saved != nil {
		saved := *record.Saved
		if record.Saved, saved.Left = &saved, 0; record.Phase().InTransit() {
			saved.Left = max(time.Until(record.Lease.ExpiresAt), time.Millisecond)
		}
	}
	o = &order{
		request: record.Request, digest: record.Lease.TemplateDigest, count: 1, group: true,
		key: ledger.Key{Tenant: record.Tenant}, paused: &record,
	}
	o.request.Pool = cmp.Or(request.Pool, o.request.Pool)
	if o.start, err = a.snapshotOf(ctx, record.Start); err == nil && record.Saved != nil {
		o.resumeFrom, err = a.snapshotOf(ctx, record.Saved.Snapshot)
	}
	return o, err
}

// snapshotOf reads a snapshot that a lease refers to, hidden or not. It returns nil for no id.
func (a *Allocator) snapshotOf(ctx context.Context, id string) (*nodeapi.Snapshot, error) {
	if id == "" {
		return nil, nil
	}
	record, err := a.ledger.Snapshots.Get(ctx, id)
	if errors.Is(err, ledger.ErrNotFound) {
		message := fmt.Sprintf("the lease cannot be resumed: Consul has lost the record of its snapshot %s", id)
		return nil, &api.Error{Code: api.CodeUnsatisfiable, Message: message, Fault: api.FaultPlatform}
	}
	return &record.Snapshot, err
}

// stillPaused returns errResumed if the order is for a lease that no longer waits for it.
func (a *Allocator) stillPaused(ctx context.Context, o *order) error {
	if o.paused == nil {
		return nil
	}
	record, err := a.ledger.Leases.Get(ctx, o.paused.Lease.ID)
	if err == nil && (!record.Phase().Unplaced() || record.Epoch != o.paused.Epoch || record.Amended != o.paused.Amended) {
		return errResumed
	}
	return err
}

// placedAgain returns the record that a grant would give a paused lease.
func placedAgain(o *order, grant string) ledger.Lease {
	record := *o.paused
	record.Epoch, record.Resumed, record.Request = record.Epoch+1, grant, o.request
	view := &record.Lease
	view.State, view.Pool, view.RolledBack = api.StateRunning, o.request.Pool, nil
	view.Reason, view.Fault, view.Detail = "", "", ""
	return record
}

// ReleasePaused ends a lease that was found paused, also if it has been resumed since.
func (a *Allocator) ReleasePaused(ctx context.Context, tenant, id string) error {
	record, err := a.record(ctx, tenant, id)
	if err != nil {
		return err
	}
	return a.release(ctx, record)
}
