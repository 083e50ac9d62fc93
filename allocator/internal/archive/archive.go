// Package archive serves what nodes record in the store about leases: their trajectories and their usage.
package archive

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/trajectory"
	"github.com/paddock-rl/paddock/internal/usage"
)

const (
	expireEvery = time.Hour
	// noteBacklog is how many records of forks may wait for the store.
	noteBacklog = 4096
	// sumsAtOnce keeps sums, which can read a great deal, from taking the cores that leases need.
	sumsAtOnce = 2
)

// Trajectories reads trajectories, and adds the records that come from allocators. Its owner must call Run.
type Trajectories struct {
	// Dropped counts the records that this allocator could not add.
	Dropped prometheus.Counter

	stored trajectory.Archive
	fleet  *fleet.Fleet
	leases *leases.Locator
	log    hclog.Logger
	// notes has the records that wait to be added.
	notes chan api.Record
}

// NewTrajectories returns the trajectories in blobs, which may be nil.
func NewTrajectories(blobs *store.Store, nodes *fleet.Fleet, locator *leases.Locator, logger hclog.Logger) *Trajectories {
	return &Trajectories{
		stored: trajectory.Archive{Store: blobs}, fleet: nodes, leases: locator, log: logger, notes: make(chan api.Record, noteBacklog),
		Dropped: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "paddock_trajectory_dropped_records_total", Help: "Records of trajectories that this process could not keep.",
		}),
	}
}

func errNoStore() error {
	return api.Errorf(api.CodeUnsatisfiable, "this allocator has no --store, and so no trajectories")
}

// Copy writes a lease's records as JSON Lines, those that its node has yet to send included.
func (t *Trajectories) Copy(ctx context.Context, w io.Writer, tenant, id string) error {
	if t.stored.Store == nil {
		return errNoStore()
	}
	err := t.stored.Copy(ctx, w, tenant, id, t.unsent(ctx, tenant, id))
	if errors.Is(err, trajectory.ErrNotFound) {
		return api.Errorf(api.CodeNotFound, "there is no trajectory of lease %.80q; it never existed, was not recorded, or is past its retention", id)
	}
	return err
}

// unsent asks the lease's last node. If that cannot be done the trajectory stops short, which shows in its last record.
func (t *Trajectories) unsent(ctx context.Context, tenant, id string) map[uint64]string {
	target, _ := t.fleet.Route(id)
	n := target.Node
	if n == nil {
		record, err := t.leases.Record(ctx, tenant, id)
		n = t.fleet.Node(record.NodeID)
		if err != nil || n == nil {
			return nil
		}
	}
	call, cancel := n.BindShort(ctx)
	defer cancel()
	byEpoch, err := n.Client.Unsent(call, nodeapi.Route{ID: id, Tenant: tenant})
	if err != nil {
		t.log.Debug("cannot ask a node for a trajectory", "lease", id, "error", err)
	}
	return byEpoch
}

// Annotate adds a valid annotation to a lease's trajectory, durably. A repeat of key, unless that is empty, replaces it.
func (t *Trajectories) Annotate(ctx context.Context, tenant, key, id string, annotation api.Annotation) error {
	if t.stored.Store == nil {
		return errNoStore()
	}
	name := api.NewID()
	if key != "" {
		name = fmt.Sprintf("%.10x", sha256.Sum256([]byte(key)))
	}
	record := api.Record{Tenant: tenant, Lease: id, Kind: api.KindAnnotation, Annotation: &annotation}
	return t.stored.Annotate(ctx, name, record, func() error {
		if target, _ := t.fleet.Route(id); target.Tenant == tenant {
			return nil
		}
		_, err := t.leases.Record(ctx, tenant, id)
		return err
	})
}

// NoteChildren adds a fork's children to their parent's trajectory, without waiting for the store.
func (t *Trajectories) NoteChildren(tenant, parent, snapshot string, group api.Group) {
	if t.stored.Store == nil {
		return
	}
	record := api.Record{Tenant: tenant, Lease: parent, Kind: api.KindChildren, Snapshot: snapshot}
	for _, child := range group.Leases {
		record.Children = append(record.Children, child.ID)
	}
	select {
	case t.notes <- record:
	default:
		t.Dropped.Inc()
	}
}

// Run stores the records of NoteChildren until ctx is done.
func (t *Trajectories) Run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case record := <-t.notes:
			if err := t.stored.Note(ctx, record.Snapshot, record); err != nil {
				t.Dropped.Inc()
				t.log.Warn("a fork's children are missing from a trajectory", "lease", record.Lease, "error", err)
			}
		}
	}
}

// Usage sums what leases have used.
type Usage struct {
	stored usage.Archive
	// summing has an entry for each sum that is under way.
	summing chan struct{}
}

// NewUsage returns the usage in blobs, which may be nil.
func NewUsage(blobs *store.Store) *Usage {
	return &Usage{stored: usage.Archive{Store: blobs}, summing: make(chan struct{}, sumsAtOnce)}
}

// Sum answers a valid query that names its tenant.
func (u *Usage) Sum(ctx context.Context, query api.UsageQuery) (api.UsageReport, error) {
	if u.stored.Store == nil {
		return api.UsageReport{}, api.Errorf(api.CodeUnsatisfiable, "this allocator has no --store, and so knows of no usage")
	}
	select {
	case u.summing <- struct{}{}:
		defer func() { <-u.summing }()
	case <-ctx.Done():
		return api.UsageReport{}, ctx.Err()
	}
	return u.stored.Sum(ctx, query)
}

// Expire removes old trajectories and usage from blobs, now and hourly until ctx is done. It is a duty of the elected allocator.
func Expire(ctx context.Context, blobs *store.Store, keepTrajectories, keepUsage time.Duration, logger hclog.Logger) {
	for blobs != nil && ctx.Err() == nil {
		if err := (trajectory.Archive{Store: blobs}).Expire(ctx, time.Now().Add(-keepTrajectories)); err != nil && ctx.Err() == nil {
			logger.Warn("cannot remove old trajectories", "error", err)
		}
		if err := (usage.Archive{Store: blobs}).Expire(ctx, time.Now().Add(-keepUsage)); err != nil && ctx.Err() == nil {
			logger.Warn("cannot remove old usage", "error", err)
		}
		_ = clock.Sleep(ctx, expireEvery)
	}
}
