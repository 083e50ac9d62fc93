package core

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/trajectory"
)

const (
	// DefaultKeepTrajectories is how long trajectories outlast the day on which their leases began.
	DefaultKeepTrajectories = 14 * 24 * time.Hour

	expireEvery = time.Hour
	// noteBacklog is how many records of forks may wait for the store.
	noteBacklog = 4096
)

func (a *Allocator) archive() (trajectory.Archive, error) {
	if a.config.Templates.Store == nil {
		return trajectory.Archive{}, api.Errorf(api.CodeUnsatisfiable, "this allocator has no --store, and so no trajectories")
	}
	return trajectory.Archive{Store: a.config.Templates.Store}, nil
}

func noSuchTrajectory(id string) error {
	return api.Errorf(api.CodeNotFound, "there is no trajectory of lease %.80q; it never existed, was not recorded, or is past its retention", id)
}

// Trajectory writes a lease's records as JSON Lines, those that its node has yet to send included.
func (a *Allocator) Trajectory(ctx context.Context, w io.Writer, tenant, id string) error {
	archive, err := a.archive()
	if err != nil {
		return err
	}
	if err = archive.Copy(ctx, w, tenant, id, a.unsent(ctx, tenant, id)); errors.Is(err, trajectory.ErrNotFound) {
		return noSuchTrajectory(id)
	}
	return err
}

// unsent asks the lease's last node. If that cannot be done the trajectory stops short, which shows in its last record.
func (a *Allocator) unsent(ctx context.Context, tenant, id string) map[uint64]string {
	target, _ := a.fleet.route(id)
	m := target.member
	if m == nil {
		record, err := a.record(ctx, tenant, id)
		if m = a.fleet.member(record.NodeID); err != nil || m == nil {
			return nil
		}
	}
	call, cancel := m.brief(ctx)
	defer cancel()
	stays, err := m.client.Unsent(call, nodeapi.Route{ID: id, Tenant: tenant})
	if err != nil {
		a.log.Debug("cannot ask a node for a trajectory", "lease", id, "error", err)
	}
	return stays
}

// Annotate adds a valid annotation to a lease's trajectory, durably. A repeat of key, unless that is empty, replaces it.
func (a *Allocator) Annotate(ctx context.Context, tenant, key, id string, annotation api.Annotation) error {
	archive, err := a.archive()
	if err != nil {
		return err
	}
	name := api.NewID()
	if key != "" {
		name = fmt.Sprintf("%.10x", sha256.Sum256([]byte(key)))
	}
	record := api.Record{Tenant: tenant, Lease: id, Kind: api.KindAnnotation, Annotation: &annotation}
	return archive.Annotate(ctx, name, record, func() error {
		if target, ok := a.fleet.route(id); ok && target.Tenant == tenant {
			return nil
		}
		_, err := a.record(ctx, tenant, id)
		return err
	})
}

// noteChildren adds a fork's children to their parent's trajectory, without waiting for the store.
func (a *Allocator) noteChildren(tenant, parent, snapshot string, group api.Group) {
	record := api.Record{Tenant: tenant, Lease: parent, Kind: api.KindChildren, Snapshot: snapshot}
	for _, child := range group.Leases {
		record.Children = append(record.Children, child.ID)
	}
	select {
	case a.notes <- record:
	default:
		a.droppedNotes.Add(1)
	}
}

func (a *Allocator) sendNotes(ctx context.Context) {
	archive, noStore := a.archive()
	for {
		select {
		case <-ctx.Done():
			return
		case record := <-a.notes:
			if noStore != nil {
				continue
			}
			if err := archive.Note(ctx, record.Snapshot, record); err != nil {
				a.droppedNotes.Add(1)
				a.log.Warn("a fork's children are missing from a trajectory", "lease", record.Lease, "error", err)
			}
		}
	}
}

// DroppedRecords counts the records that this allocator could not add to trajectories.
func (a *Allocator) DroppedRecords() int64 { return a.droppedNotes.Load() }

// expireTrajectories is a duty of the elected allocator.
func (a *Allocator) expireTrajectories(ctx context.Context) {
	archive, err := a.archive()
	if err != nil {
		return
	}
	for ; ctx.Err() == nil; _ = clock.Sleep(ctx, expireEvery) {
		if err := archive.Expire(ctx, time.Now().Add(-a.config.KeepTrajectories)); err != nil && ctx.Err() == nil {
			a.log.Warn("cannot remove old trajectories", "error", err)
		}
	}
}
