// Package driver is a Paddock node: it runs Nomad's tasks, offers the slots among them to allocators,
// and owns the leases on those slots. All that it knows is on its disk, so that it can be killed at
// any moment and go on with the same sandboxes.
package driver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"
	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/driver/internal/cpu"
	"github.com/paddock-rl/paddock/driver/internal/gpu"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/metrics"
	"github.com/paddock-rl/paddock/driver/internal/runtimes"
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/snapshot"
	"github.com/paddock-rl/paddock/internal/store"
)

// ErrRetry marks an error of Start that may pass, so that Nomad should try again.
var ErrRetry = errors.New("not for now")

// Node is safe for concurrent use.
type Node struct {
	id          string
	cfg         Config
	log         hclog.Logger
	openedAt    time.Time
	ledger      *ledger.Ledger
	runtimes    *runtimes.Set
	blobs       *store.Store
	shelf       *snapshots.Cache
	volumeStore string
	cache       *image.Cache
	// wanted queues the digests of templates to prefetch.
	wanted  chan string
	network egress.Options
	stock   *spares.Pool
	gpus    *gpu.Host
	cpu     *cpu.Monitor
	host    *lease.Host
	events  events
	// freeDisk is the latest reading of the free bytes in the state directory.
	freeDisk atomic.Int64

	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup
	// closers undo Open, last first.
	closers []func() error
	// claiming orders the claims and releases of pool names, which are calls to Consul.
	claiming sync.Mutex

	// mu is taken before a lease's or the stock's own mutex, never after.
	mu     sync.Mutex
	tasks  map[string]*entry
	slots  map[string]*slot
	holds  map[string]*hold
	leases map[string]*tenancy
	// digests maps the names of the templates that slots keep warm.
	digests  map[templateName]string
	watchers map[*watcher]struct{}
	seq      int64
	closures []closure
	// cached is the list of cached templates as allocators know it. It is replaced, never changed.
	cached []string
	store  storeCheck
	// open is false until recovery is over, and again once Close has begun.
	open bool
}

// Open locks the state directory, takes over what an earlier driver left, and serves allocators.
func Open(cfg Config, logger hclog.Logger) (*Node, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	n := &Node{
		cfg: cfg.withDefaults(), log: logger, openedAt: time.Now(), wanted: make(chan string, prefetchBacklog), cached: []string{},
		tasks: map[string]*entry{}, slots: map[string]*slot{}, holds: map[string]*hold{},
		leases: map[string]*tenancy{}, digests: map[templateName]string{}, watchers: map[*watcher]struct{}{},
	}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	for _, step := range []func() error{n.openState, n.loadClosures, n.openNetwork, n.openVolumes, n.openStock, n.openMeter, n.recover, n.serveMetrics, n.join} {
		if err := step(); err != nil {
			return nil, errors.Join(err, n.Close())
		}
	}
	n.workers.Go(n.patrol)
	n.workers.Go(func() { n.cpu.Run(n.ctx, n.offerChanged) })
	n.workers.Go(n.watchStore)
	n.workers.Go(n.fetchAhead)
	n.workers.Go(func() { n.host.Spool.Run(n.ctx) })
	n.workers.Go(n.runMeter)
	n.workers.Go(n.retireBuilds)
	n.workers.Go(n.followRuntimes)
	return n, nil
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
	n.measureDisk()
	n.id, err = identify(n.dir("node.json"))
	return err
}

func (n *Node) openStock() (err error) {
	if n.ledger, err = ledger.Open(ledger.Config(n.cfg.Consul)); err != nil {
		return fmt.Errorf("consul: %w", err)
	}
	counts := metrics.New(runtimes.GVisor, runtimes.QEMU)
	n.ledger = n.ledger.Counting(counts.Ended)
	blobs, err := n.openStore()
	if err != nil {
		return fmt.Errorf("store: %w", err)
	}
	n.blobs, n.closers = blobs, append(n.closers, blobs.Close)
	n.store.changed = make(chan struct{})
	cacheBytes := int64(n.cfg.CacheMB) << 20
	cache, err := image.OpenCache(n.dir("cache"), blobs, cacheBytes, n.log)
	if err != nil {
		return err
	}
	n.cache, n.closers = cache, append(n.closers, func() error { cache.Close(); return nil })
	n.runtimes, err = runtimes.Open(runtimes.Config{
		Sentry: n.cfg.Sentry, Runsc: n.cfg.Runsc, Agent: n.cfg.Agent, Platform: n.cfg.GVisorPlatform,
		QEMU: n.cfg.QEMU, ProgramDir: n.cfg.RuntimeDir, StateDir: n.cfg.StateDir, Logger: n.log,
	})
	if err != nil {
		return err
	}
	n.closers = append(n.closers, n.runtimes.Close)
	saved, err := snapshot.OpenCache(n.dir("snapshots"), blobs, cacheBytes/4, n.log)
	if err != nil {
		return err
	}
	n.shelf = snapshots.Open(saved, n.ledger, n.id, n.log)
	n.closers = append(n.closers, func() error { n.shelf.Close(); return nil })

	if n.cpu, err = cpu.NewMonitor(); err != nil {
		return err
	}
	n.gpus = gpu.NewHost(n.cfg.NvidiaCLI, n.dir("nvidia"))
	n.stock, err = spares.Open(spares.Config{
		Runtimes: n.runtimes, Snapshots: n.shelf, Cache: cache, GPUs: n.gpus, Root: n.root(), Logger: n.log,
		Dir: n.dir("starts"), SnapshotBytes: cacheBytes / 4, Changed: n.offerChanged, Failed: n.spareFailed,
		Instance: instance.Config{AgentTimeout: time.Duration(n.cfg.WatchdogSeconds) * time.Second, CPU: n.cpu},
	})
	if err != nil {
		return err
	}
	n.closers = append(n.closers, func() error { n.stock.Close(); return nil })
	n.host = &lease.Host{
		Dir: n.dir("leases"), Spares: n.stock, Snapshots: n.shelf, Moves: lease.NewMoveQueue(), Logger: n.log,
		Network: n.networkOf, DiskLow: n.diskLow, Changed: n.leaseChanged, Metrics: counts,
	}
	if err := n.openSpool(blobs); err != nil {
		return err
	}
	n.closers = append(n.closers, n.detach)
	return nil
}

// openStore makes no call, so that the node can serve its leases while the store is down.
func (n *Node) openStore() (*store.Store, error) {
	options := []store.Option{store.Lazy()}
	if n.cfg.StoreKey != "" {
		vault, err := n.cfg.Vault.Client()
		if err != nil {
			return nil, err
		}
		options = append(options, store.Encrypted(vault, n.cfg.StoreKey))
	}
	return store.Open(n.ctx, n.cfg.Store, options...)
}

// Close stops serving. Tasks and leases keep their sandboxes, for the next Open.
func (n *Node) Close() error {
	n.mu.Lock()
	n.open = false
	n.cancel()
	n.mu.Unlock()
	var errs []error
	for len(n.closers) > 0 {
		last := len(n.closers) - 1
		errs = append(errs, n.closers[last]())
		n.closers = n.closers[:last]
	}
	return errors.Join(errs...)
}

// spawnLocked runs f as one of the node's workers, unless the node is closing.
func (n *Node) spawnLocked(f func()) {
	if n.ctx.Err() == nil {
		n.workers.Go(f)
	}
}

// Purge kills every sandbox under the state directory, which no driver may be using.
func Purge(ctx context.Context, cfg Config) error {
	return runtimes.Purge(ctx, cfg.StateDir)
}
