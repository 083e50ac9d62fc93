// Package driver is a Paddock node: it runs Nomad's tasks, offers the slots among them to allocators,
// and owns the leases on those slots. All that it knows is on its disk, so that it can be killed at
// any moment and go on with the same sandboxes.
//
// A Node has no lock. It opens, connects and closes these parts, each of which owns its state:
//
//	taskTable   Nomad's tasks, each a slotTask or a job
//	slots       each slot's phase, and from that the node's offer and its demand for spares
//	holds       the grants that are not yet confirmed
//	leasetable  the leases that the node answers for; package lease has each one's own state
//	offers      what each watching allocator has yet to be sent
//	cluster     the node's registration and pools' names in Consul, and the check of its store
//	spares      new sandboxes; package instance watches over each one
//
// # Lock order
//
// Locks are taken from left to right:
//
//	holds.Table ─────────────────────► leasetable.Table ─► offers.Feed, workers.Group
//	holds.Table, slots.Closures,
//	cluster.Presence ────────────────► slots.Table ──────► offers.Feed, spares.Pool, meter.Meter,
//	                                                       runtimes.Set, cluster.StoreCheck
//
// Only slots.Closures and cluster.Presence are held across I/O, and no lease needs either. A lease may hold its own
// locks across I/O, so none of these is held while a lease's is taken, except during recovery.
package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/gofrs/flock"
	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/cluster"
	"github.com/paddock-rl/paddock/driver/internal/cpu"
	"github.com/paddock-rl/paddock/driver/internal/gpu"
	"github.com/paddock-rl/paddock/driver/internal/grader"
	"github.com/paddock-rl/paddock/driver/internal/holds"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/leasetable"
	"github.com/paddock-rl/paddock/driver/internal/meter"
	"github.com/paddock-rl/paddock/driver/internal/metrics"
	"github.com/paddock-rl/paddock/driver/internal/offers"
	"github.com/paddock-rl/paddock/driver/internal/runtimes"
	"github.com/paddock-rl/paddock/driver/internal/slots"
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/driver/internal/volumes"
	"github.com/paddock-rl/paddock/driver/internal/workers"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/snapshot"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/trajectory"
	"github.com/paddock-rl/paddock/internal/usage"
)

// Node is safe for concurrent use.
type Node struct {
	id       string
	cfg      Config
	log      hclog.Logger
	openedAt time.Time
	workers  *workers.Group
	// closers undo Open, last first.
	closers []func() error

	ledger     *ledger.Ledger
	blobs      *store.Store
	storeCheck *cluster.StoreCheck
	images     *image.Cache
	prefetches chan string // digests of templates
	snapshots  *snapshots.Cache
	volumes    volumes.Store
	disk       diskGauge

	runtimes *runtimes.Set
	gpus     *gpu.Host
	cpu      *cpu.Monitor
	spares   *spares.Pool

	tasks     taskTable
	taskHost  *taskHost
	slots     *slots.Table
	closures  *slots.Closures
	holds     *holds.Table
	leases    *leasetable.Table
	leaseHost *lease.Host
	feed      offers.Feed
	presence  *cluster.Presence
}

// Open locks the state directory, takes over what an earlier driver left, and serves allocators.
func Open(cfg Config, logger hclog.Logger) (*Node, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	networks, err := newNetworks(cfg, logger)
	if err != nil {
		return nil, err
	}
	n := &Node{
		cfg: cfg.withDefaults(), log: logger, openedAt: time.Now(), workers: workers.New(), disk: diskGauge{dir: cfg.StateDir},
		prefetches: make(chan string, prefetchBacklog), tasks: taskTable{entries: map[string]taskEntry{}},
	}
	counts := metrics.New(runtimes.GVisor, runtimes.QEMU)
	for _, step := range []func() error{
		n.openState,
		func() error { return n.openStorage(counts) },
		func() error { return n.openSpares(networks.root()) },
		func() error { return n.openLeaseHost(counts) },
		func() error { return n.openTables(networks) },
		n.recover, n.serveMetrics, n.serveAllocators,
	} {
		if err := step(); err != nil {
			return nil, errors.Join(err, n.Close())
		}
	}
	ctx := n.workers.Ctx
	n.workers.Go(n.patrol)
	n.workers.Go(func() { n.cpu.Run(ctx, n.feed.Wake) })
	n.workers.Go(func() { n.storeCheck.Run(ctx) })
	n.workers.Go(n.prefetchTemplates)
	n.workers.Go(func() { n.leaseHost.Spool.Run(ctx) })
	n.workers.Go(n.runMeter)
	n.workers.Go(n.retireBuilds)
	n.workers.Go(n.followRuntimes)
	return n, nil
}

func (n *Node) onClose(f func()) {
	n.closers = append(n.closers, func() error {
		f()
		return nil
	})
}

func (n *Node) dir(name string) string { return filepath.Join(n.cfg.StateDir, name) }

func (n *Node) openState() error {
	for _, dir := range []string{n.dir("tasks"), n.dir("leases")} {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return fmt.Errorf("state_dir: %w", err)
		}
	}
	lock := flock.New(n.dir("lock"))
	locked, err := lock.TryLock()
	if err != nil {
		return fmt.Errorf("state_dir: %w", err)
	}
	if !locked {
		return fmt.Errorf("state_dir %s is in use by another driver", n.cfg.StateDir)
	}
	n.closers = append(n.closers, lock.Unlock)
	n.disk.measure()
	n.id, err = identify(n.dir("node.json"))
	return err
}

// openStorage calls neither Consul nor the store, so that the node can serve its leases while they are down.
func (n *Node) openStorage(counts *metrics.Node) (err error) {
	if n.volumes, err = volumes.Open(n.cfg.VolumeDir, n.id); err != nil {
		return err
	}
	if n.ledger, err = ledger.Open(ledger.Config(n.cfg.Consul)); err != nil {
		return fmt.Errorf("consul: %w", err)
	}
	n.ledger = n.ledger.Counting(counts.Ended)
	options := []store.Option{store.Lazy()}
	if n.cfg.StoreKey != "" {
		vault, err := n.cfg.Vault.Client()
		if err != nil {
			return fmt.Errorf("store: %w", err)
		}
		options = append(options, store.Encrypted(vault, n.cfg.StoreKey))
	}
	if n.blobs, err = store.Open(n.workers.Ctx, n.cfg.Store, options...); err != nil {
		return fmt.Errorf("store: %w", err)
	}
	n.closers = append(n.closers, n.blobs.Close)
	compare := func(ctx context.Context) error { return n.ledger.Store.Check(ctx, n.blobs, n.cfg.Store) }
	n.storeCheck = cluster.NewStoreCheck(compare, n.feed.Wake, n.log)

	if n.images, err = image.OpenCache(n.dir("cache"), n.blobs, n.cfg.cacheBytes(), n.log); err != nil {
		return err
	}
	n.closers = append(n.closers, n.images.Close)
	files, err := snapshot.OpenCache(n.dir("snapshots"), n.blobs, n.cfg.cacheBytes()/4, n.log)
	if err != nil {
		return err
	}
	n.snapshots = snapshots.Open(files, n.ledger, n.id, n.log)
	n.onClose(n.snapshots.Close)
	return nil
}

func (n *Node) openSpares(trustedRoot []byte) (err error) {
	n.runtimes, err = runtimes.Open(runtimes.Config{
		Sentry: n.cfg.Sentry, Runsc: n.cfg.Runsc, Agent: n.cfg.Agent, Platform: n.cfg.GVisorPlatform,
		QEMU: n.cfg.QEMU, ProgramDir: n.cfg.RuntimeDir, StateDir: n.cfg.StateDir, Logger: n.log,
	})
	if err != nil {
		return err
	}
	n.closers = append(n.closers, n.runtimes.Close)
	if n.cpu, err = cpu.NewMonitor(); err != nil {
		return err
	}
	n.gpus = gpu.NewHost(n.cfg.NvidiaCLI, n.dir("nvidia"))
	n.spares, err = spares.Open(spares.Config{
		Runtimes: n.runtimes, Snapshots: n.snapshots, Cache: n.images, GPUs: n.gpus, Root: trustedRoot, Logger: n.log,
		Dir: n.dir("starts"), SnapshotBytes: n.cfg.cacheBytes() / 4, Changed: n.feed.Wake,
		Failed:   func(origin instance.Origin, err error) { n.slots.SpareFailed(origin, err) },
		Instance: instance.Config{AgentTimeout: time.Duration(n.cfg.WatchdogSeconds) * time.Second, CPU: n.cpu},
	})
	if err == nil {
		n.onClose(n.spares.Close)
	}
	return err
}

func (n *Node) openLeaseHost(counts *metrics.Node) (err error) {
	n.leaseHost = &lease.Host{
		Dir: n.dir("leases"), Spares: n.spares, Snapshots: n.snapshots, Moves: lease.NewMoveQueue(), Logger: n.log, Metrics: counts,
		Network: func(slot string) *egress.Pool { return n.slots.Network(slot) }, DiskLow: n.disk.low, Changed: n.leaseChanged,
		Grader: grader.New(grader.Config{Spares: n.spares, MemoryMB: n.cfg.GradingMemoryMB, DiskLow: n.disk.low, Logger: n.log}),
	}
	if !n.cfg.DisableTrajectories {
		n.leaseHost.Spool, err = trajectory.OpenSpool(trajectory.SpoolConfig{
			Dir: n.dir("trajectories"), Archive: trajectory.Archive{Store: n.blobs}, Logger: n.log,
			CheckStore: n.storeCheck.Require, PlacementBytes: int64(n.cfg.TrajectoryMB) << 20,
		})
		if err != nil {
			return fmt.Errorf("state_dir: %w", err)
		}
		n.onClose(n.leaseHost.Spool.Close)
	}
	n.leaseHost.Meter, err = meter.Open(meter.Config{
		Dir: n.dir("usage"), Node: n.id, Archive: usage.Archive{Store: n.blobs}, Logger: n.log, CheckStore: n.storeCheck.Require,
	})
	if err != nil {
		return fmt.Errorf("state_dir: %w", err)
	}
	return nil
}

func (n *Node) openTables(networks networks) (err error) {
	n.slots = slots.New(slots.Config{
		Spares: n.spares, ResetSpares: n.cfg.Spares, ShortOfDisk: n.disk.short, Unleased: n.leaseHost.Meter.SetUnleased, Changed: n.feed.Wake,
		Describe: func() nodeapi.Status {
			return nodeapi.Status{Builds: n.runtimes.Builds(), VolumeStore: n.volumes.ID, Saturated: n.cpu.Saturated()}
		},
		// A driver can come back without a runtime or with another store, and other nodes should then get the leases.
		CanRun: func(runtime string) bool {
			_, absent := n.runtimes.Get(runtime, "")
			_, foreign := n.storeCheck.Err()
			return absent == nil && foreign == nil
		},
	})
	records := cluster.Records{Ledger: n.ledger}
	n.leases = leasetable.New(records, &n.feed, n.workers, n.log)
	n.holds = holds.New(holds.Config{
		Slots: n.slots, Leases: n.leases, Workers: n.workers, NewLease: n.newLease, Settle: records.Settle, TTL: nodeapi.HoldTTL,
	})
	n.presence = &cluster.Presence{NodeID: n.id, Ledger: n.ledger, Slots: n.slots, Leases: n.leases, Log: n.log}
	n.taskHost = &taskHost{
		nodeClass: n.cfg.NodeClass, records: taskRecords(n.dir("tasks")), networks: networks,
		ledger: n.ledger, presence: n.presence, slots: n.slots, spares: n.spares, workers: n.workers, log: n.log,
	}
	n.onClose(n.detach)
	n.closures, err = slots.OpenClosures(n.dir("closures.json"), n.slots, n.log)
	return err
}

// newLease waits for the sandbox of a reserved slot, and makes one of req's leases on it.
func (n *Node) newLease(ctx context.Context, req nodeapi.HoldRequest, route nodeapi.Route, r slots.Reservation) (*lease.Lease, error) {
	n.leaseHost.Metrics.Took(metrics.ForLease, r.Warm)
	allow, err := r.Slot.Allow(req)
	if err := cmp.Or(context.Cause(ctx), err); err != nil {
		r.Claim.Cancel()
		return nil, err
	}
	for _, stale := range n.leases.Live() {
		if stale.ID == route.ID && stale.Epoch < route.Epoch {
			stale.End(api.ReasonNodeLost, "the lease has been placed again")
		}
	}
	inst, err := r.Claim.Wait(ctx, r.Slot.Weight)
	if err != nil {
		return nil, lease.StartError(err)
	}
	terms := lease.Terms{
		ID: route.ID, Tenant: route.Tenant, Epoch: route.Epoch, Grant: req.Grant, Group: req.Group,
		Slot: r.Slot.TaskID, Origin: r.Start, Weight: r.Slot.Weight, Env: maps.Clone(r.Slot.Env), Allow: allow,
	}
	maps.Copy(terms.Env, req.Request.Env)
	return lease.New(ctx, n.leaseHost, terms, req, r.Slot.NodeName, inst)
}

// leaseChanged passes a lease's transition on to the tables. The slot of one that has ended is free on return.
func (n *Node) leaseChanged(l *lease.Lease) {
	view := l.View() // if it is out of date by the time that it is used, another call follows
	n.slots.Follow(l, view)
	if view.State != api.StateRunning && view.State != api.StateFailed {
		n.leases.Ended(l)
	}
}

// Runtimes says what the node can run sandboxes with, and why not with the rest of what it is
// configured for. It waits, as long as ctx lets it, for each runtime's first check.
// changed is closed once the answer is out of date.
func (n *Node) Runtimes(ctx context.Context) (all []RuntimeStatus, changed <-chan struct{}) {
	select {
	case <-n.runtimes.Checked():
	case <-ctx.Done():
	}
	return n.runtimes.Statuses()
}

// StoreError says why the node refuses its store, or is nil. The channel is closed when that changes.
func (n *Node) StoreError() (changed <-chan struct{}, err error) { return n.storeCheck.Err() }

// Close stops serving. Tasks and leases keep their sandboxes, for the next Open.
func (n *Node) Close() error {
	if n.slots != nil {
		n.slots.SetActive(false)
	}
	n.workers.Stop()
	var errs []error
	for _, closer := range slices.Backward(n.closers) {
		errs = append(errs, closer())
	}
	n.closers = nil
	return errors.Join(errs...)
}

// Purge kills every sandbox under the state directory, which no driver may be using.
func Purge(ctx context.Context, cfg Config) error {
	return runtimes.Purge(ctx, cfg.StateDir)
}
