// Package snapshots finds, lists and deletes the snapshots that nodes have recorded in Consul.
package snapshots

import (
	"context"
	"errors"
	"fmt"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Snapshots is the snapshots of every tenant.
type Snapshots struct{ Records *ledger.Snapshots }

// Get returns a tenant's snapshot by its id or name.
func (s *Snapshots) Get(ctx context.Context, tenant, ref string) (nodeapi.Snapshot, error) {
	found, err := s.Records.Find(ctx, tenant, ref)
	if errors.Is(err, ledger.ErrNotFound) {
		err = api.NoSuchSnapshot(ref)
	}
	return found, err
}

// OfLease returns a snapshot that a lease's record refers to, also if callers cannot see it. It returns nil for no id.
func (s *Snapshots) OfLease(ctx context.Context, id string) (*nodeapi.Snapshot, error) {
	if id == "" {
		return nil, nil
	}
	record, err := s.Records.Get(ctx, id)
	if errors.Is(err, ledger.ErrNotFound) {
		message := fmt.Sprintf("the lease cannot be resumed: Consul has lost the record of its snapshot %s", id)
		return nil, &api.Error{Code: api.CodeUnsatisfiable, Message: message, Fault: api.FaultPlatform}
	}
	return &record.Snapshot, err
}

// List returns a page of a tenant's snapshots in the order of their creation: all, or those of one lease.
func (s *Snapshots) List(ctx context.Context, tenant, lease, after string, limit int) (api.SnapshotList, error) {
	list := api.SnapshotList{Snapshots: []api.Snapshot{}}
	for record, err := range s.Records.List(ctx, after) {
		if err != nil {
			return api.SnapshotList{}, err
		}
		if record.Tenant != tenant || !record.Visible() || lease != "" && record.Snapshot.Lease != lease {
			continue
		}
		if len(list.Snapshots) == limit {
			list.Next = list.Snapshots[limit-1].ID
			break
		}
		list.Snapshots = append(list.Snapshots, record.Snapshot.Snapshot)
	}
	return list, nil
}

// Delete hides a snapshot from callers. Leases that started from it can still reset to it.
func (s *Snapshots) Delete(ctx context.Context, tenant, ref string) error {
	found, err := s.Records.Find(ctx, tenant, ref)
	if err == nil {
		err = s.Records.Delete(ctx, found.ID)
	}
	if errors.Is(err, ledger.ErrNotFound) {
		return nil
	}
	return err
}
