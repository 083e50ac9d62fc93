// Package resume serves the calls on leases that have no slot.
//
// A paused or rolled-back lease waits for its holder's resume. A lease whose slot Nomad stopped is in transit:
// its TTL runs, its holder need not know, and its next call wakes it on another slot.
package resume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/grants"
	"github.com/paddock-rl/paddock/allocator/internal/keylock"
	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/loop"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/lifecycle"
)

// Resumer places leases again. It is safe for concurrent use.
type Resumer struct {
	Ledger *ledger.Ledger
	Leases *leases.Locator
	Grants *grants.Granter
	Loop   loop.Runner
	// MoveWait is how long a call waits for a slot when Nomad has stopped its lease's.
	MoveWait time.Duration

	// placing lets one call at a time place a lease.
	placing keylock.Locks[leaseKey]
}

type leaseKey struct{ tenant, id string }

// Resume places a paused lease again, and so acknowledges a rollback. A lease that runs is returned as it is.
func (r *Resumer) Resume(ctx context.Context, tenant, key, id string, request api.ResumeRequest) (api.Lease, error) {
	arrived := time.Now()
	unlock, err := r.placing.Lock(ctx, leaseKey{tenant, id}, "")
	if err != nil {
		return api.Lease{}, err
	}
	defer unlock()
	for first := true; ; first = false {
		record, err := r.Leases.Record(ctx, tenant, id)
		switch phase := record.Phase(); {
		case err != nil:
			return api.Lease{}, err
		case !phase.Unplaced():
			_, lease, err := r.Leases.Read(ctx, record)
			return lease, err
		case phase == lifecycle.MovingFailed: // It needs a slot only for a reset.
			return record.Lease, nil
		case !first || phase == lifecycle.RolledBack && key != "" && key == record.ResumeKey:
			// A rollback that came after this call was first made is one that the caller has yet to hear of.
			return api.Lease{}, leases.Absent{Lease: record.Lease}
		}
		record.ResumeKey = key
		record.Request.Pool = cmp.Or(request.Pool, record.Request.Pool)
		lease, err := r.Grants.PlaceAgain(ctx, record, arrived, api.Duration(request.WaitSeconds, api.DefaultWait))
		if err == nil {
			return lease, lease.Err()
		}
		if !errors.Is(r.Leases.CheckWaiting(ctx, record), leases.ErrResumed) {
			return api.Lease{}, err
		}
	}
}

// Wake places a lease in transit. A nil error means that it is worth looking for again. With no room for
// MoveWait the error is no_capacity; a lease that no slot of its pool could take then ends as drained.
func (r *Resumer) Wake(ctx context.Context, tenant, id string) error {
	return r.wake(ctx, tenant, id, r.MoveWait)
}

func (r *Resumer) wake(ctx context.Context, tenant, id string, wait time.Duration) error {
	arrived := time.Now()
	unlock, err := r.placing.Lock(ctx, leaseKey{tenant, id}, "")
	if err != nil {
		return err
	}
	defer unlock()
	record, err := r.Leases.Record(ctx, tenant, id)
	if err != nil || !record.Phase().InTransit() {
		return err
	}
	if !record.Request.FixedTTL { // The TTL must not run out during the call, and starts again after it.
		if err := r.Ledger.Leases.Prolong(ctx, id, wait); err != nil {
			return err
		}
		defer func() { _ = r.Ledger.Leases.Prolong(context.WithoutCancel(ctx), id, 0) }() // Otherwise it only lasts longer.
	}
	for {
		tried := record
		_, failure := r.Grants.PlaceAgain(ctx, tried, arrived, wait)
		if failure == nil {
			return nil
		}
		if api.CodeOf(failure) == api.CodeNoCapacity { // The slots that came during the wait may be of another shape.
			failure = cmp.Or(r.Grants.CheckFit(ctx, tried), failure)
		}
		if record, err = r.Leases.Record(ctx, tenant, id); err != nil || !record.Phase().InTransit() {
			return err
		}
		if record.Epoch != tried.Epoch || record.Amended != tried.Amended {
			continue
		}
		refusal, ok := errors.AsType[*api.Error](failure)
		switch {
		case !ok:
			return failure
		case refusal.Retryable:
			return api.Errorf(refusal.Code, "Nomad stopped the slot of lease %s, which waits for another: %v", id, failure)
		case wait == 0:
			return api.Errorf(api.CodeNoCapacity, "lease %s waits for a slot: %v", id, failure)
		case refusal.Fault == api.FaultPlatform || time.Since(arrived) > wait:
			return r.Ledger.Leases.EndMoving(ctx, record, fmt.Sprintf("Nomad stopped its slot, and no other can take it: %v", failure))
		}
		// While Nomad replaces slots, those that would fit can be missing for a while.
		if err := clock.Sleep(ctx, 4*r.Loop.RetryEvery); err != nil {
			return err
		}
	}
}

// Fork forks a lease, after waking it if it is moving.
func (r *Resumer) Fork(ctx context.Context, tenant, key, id string, request api.ForkRequest) (api.Group, error) {
	return r.Grants.Fork(ctx, tenant, key, id, request, func() (ledger.Lease, error) {
		record, err := r.Leases.Record(ctx, tenant, id)
		if err != nil || record.Phase() != lifecycle.Moving {
			return record, err
		}
		if err := r.Wake(ctx, tenant, id); err != nil {
			return record, err
		}
		return r.Leases.Record(ctx, tenant, id)
	})
}

// RenewMoving starts the TTL of a lease in transit again, and places it if a slot is free.
func (r *Resumer) RenewMoving(ctx context.Context, tenant, id string, request api.RenewRequest) (api.Lease, error) {
	record, err := r.Leases.Record(ctx, tenant, id)
	if err == nil {
		err = r.Ledger.Leases.RenewMoving(ctx, id, request)
	}
	if err != nil {
		return api.Lease{}, err
	}
	if record.Phase() == lifecycle.Moving && !r.placing.Locked(leaseKey{tenant, id}) {
		// The restore outlives the call: renewals have short timeouts, within which a large sandbox would never be ready.
		if err := r.wake(context.WithoutCancel(ctx), tenant, id, 0); err != nil {
			r.Loop.Log.Debug("a renewed lease still has no slot", "lease", id, "error", err)
		}
	}
	if record, err = r.Leases.Record(ctx, tenant, id); err != nil || record.Phase().InTransit() {
		return record.Lease, err
	}
	_, lease, err := r.Leases.Read(ctx, record)
	return lease, err
}

// PauseMoving turns the move of a lease into a pause that its holder asked for.
func (r *Resumer) PauseMoving(ctx context.Context, tenant, id string, request api.PauseRequest) (api.Lease, error) {
	if _, err := r.Leases.Record(ctx, tenant, id); err != nil {
		return api.Lease{}, err
	}
	if err := r.Ledger.Leases.PauseMoving(ctx, id, request); err != nil {
		return api.Lease{}, err
	}
	record, err := r.Leases.Record(ctx, tenant, id)
	if err == nil && record.Lease.State != api.StatePaused {
		err = record.Lease.Err()
	}
	return record.Lease, err
}

// Abandon ends a lease in transit that must not go on elsewhere, and returns the error of its calls.
func (r *Resumer) Abandon(ctx context.Context, tenant, id, detail string) error {
	record, err := r.Leases.Record(ctx, tenant, id)
	if err == nil {
		err = r.Ledger.Leases.EndMoving(ctx, record, detail)
	}
	if err == nil {
		_, err = r.Leases.Locate(ctx, tenant, id)
	}
	return err
}
