package core

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// A lease whose slot was stopped is moving: it has no node, as in a pause, but its TTL runs and its
// holder need not know. These are the calls on such a lease.

// Moving returns the lease, if err says that it waits for a call to place it again.
func Moving(err error) (api.Lease, bool) {
	gone, ok := errors.AsType[Absent](err)
	return gone.Lease, ok && (gone.Lease.Moving() || gone.Lease.State == api.StateFailed)
}

// Wake places a moving lease. A nil error means that it is worth looking for again. With no room for
// MoveWait the error is no_capacity; a lease that no slot of its pool could take then ends as drained.
func (a *Allocator) Wake(ctx context.Context, tenant, id string) error {
	return a.wake(ctx, tenant, id, a.config.MoveWait)
}

func (a *Allocator) wake(ctx context.Context, tenant, id string, wait time.Duration) error {
	arrived := time.Now()
	deadline := arrived.Add(wait)
	leave, err := a.enterResume(ctx, tenant, id)
	if err != nil {
		return err
	}
	defer leave()
	record, err := a.record(ctx, tenant, id)
	if err != nil || !record.Phase().InTransit() {
		return err
	}
	if !record.Request.FixedTTL { // it must not run out during the call, and starts again after
		if err := a.ledger.Leases.Prolong(ctx, id, wait); err != nil {
			return err
		}
		defer func() { _ = a.ledger.Leases.Prolong(context.WithoutCancel(ctx), id, 0) }() // else it only lasts longer
	}
	for {
		o, err := a.resumption(ctx, record, api.ResumeRequest{})
		if o.arrived, o.deadline = arrived, deadline; err == nil {
			if _, err = a.place(ctx, o); err == nil {
				return nil
			}
		}
		if api.CodeOf(err) == api.CodeNoCapacity { // the slots that came during the wait may be of another shape
			if misfit := a.checkFit(ctx, o); misfit != nil {
				err = misfit
			}
		}
		var lookup error
		if record, lookup = a.record(ctx, tenant, id); lookup != nil || !record.Phase().InTransit() {
			return lookup
		}
		if record.Epoch != o.paused.Epoch || record.Amended != o.paused.Amended {
			continue
		}
		refusal, ok := errors.AsType[*api.Error](err)
		switch {
		case !ok:
			return err
		case refusal.Retryable:
			return api.Errorf(refusal.Code, "Nomad stopped the slot of lease %s, which waits for another: %v", id, err)
		case wait == 0:
			return api.Errorf(api.CodeNoCapacity, "lease %s waits for a slot: %v", id, err)
		case refusal.Fault == api.FaultPlatform || time.Now().After(deadline):
			return a.ledger.Leases.EndMoving(ctx, record, fmt.Sprintf("Nomad stopped its slot, and no other can take it: %v", err))
		}
		// While Nomad replaces slots, those that would fit can be missing for a while.
		if err := clock.Sleep(ctx, 4*a.config.RetryEvery); err != nil {
			return err
		}
	}
}

// awake reads a tenant's lease, after placing it if it has a sandbox that is moving.
func (a *Allocator) awake(ctx context.Context, tenant, id string) (ledger.Lease, error) {
	record, err := a.record(ctx, tenant, id)
	if err != nil || !record.Lease.Moving() {
		return record, err
	}
	if err := a.Wake(ctx, tenant, id); err != nil {
		return record, err
	}
	return a.record(ctx, tenant, id)
}

// RenewMoving starts the TTL of a moving lease again, and places it if a slot is free.
func (a *Allocator) RenewMoving(ctx context.Context, tenant, id string, request api.RenewRequest) (api.Lease, error) {
	record, err := a.record(ctx, tenant, id)
	if err == nil {
		err = a.ledger.Leases.RenewMoving(ctx, id, request)
	}
	if err != nil {
		return api.Lease{}, err
	}
	// Renewals have short timeouts, and a large sandbox would never get to the end of its restore.
	if record.Lease.Moving() && !a.resuming(tenant, id) {
		if err := a.wake(context.WithoutCancel(ctx), tenant, id, 0); err != nil {
			a.log.Debug("a renewed lease still has no slot", "lease", id, "error", err)
		}
	}
	if record, err = a.record(ctx, tenant, id); err != nil || record.Phase().InTransit() {
		return record.Lease, err
	}
	return a.present(ctx, record)
}

// PauseMoving makes the pause of a moving lease its holder's own.
func (a *Allocator) PauseMoving(ctx context.Context, tenant, id string, request api.PauseRequest) (api.Lease, error) {
	if _, err := a.record(ctx, tenant, id); err != nil {
		return api.Lease{}, err
	}
	if err := a.ledger.Leases.PauseMoving(ctx, id, request); err != nil {
		return api.Lease{}, err
	}
	record, err := a.record(ctx, tenant, id)
	if err == nil && record.Lease.State != api.StatePaused {
		err = record.Lease.Err()
	}
	return record.Lease, err
}

// abandonMove ends a moving lease that must not go on elsewhere, and returns the error of its calls.
func (a *Allocator) abandonMove(ctx context.Context, tenant, id, detail string) error {
	record, err := a.record(ctx, tenant, id)
	if err == nil {
		err = a.ledger.Leases.EndMoving(ctx, record, detail)
	}
	if err == nil {
		_, err = a.Locate(ctx, tenant, id)
	}
	return err
}

// resumeKey is no idempotency key, since those have no NUL.
func resumeKey(tenant, id string) ledger.Key { return ledger.Key{Tenant: tenant, Text: "\x00" + id} }

// enterResume lets one call at a time place a lease.
func (a *Allocator) enterResume(ctx context.Context, tenant, id string) (leave func(), err error) {
	return a.flights.enter(ctx, &order{key: resumeKey(tenant, id)})
}

func (a *Allocator) resuming(tenant, id string) bool {
	a.flights.mu.Lock()
	defer a.flights.mu.Unlock()
	_, busy := a.flights.active[resumeKey(tenant, id)]
	return busy
}
