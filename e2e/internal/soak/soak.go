// Package soak plays episodes of known reward on three busy nodes and two allocators while it breaks the cluster, and
// checks what Paddock promises of faults. `make soak` is a long run, and e2e/faults a short one.
package soak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

const (
	nodes  = 3
	diskMB = 4096
	// The seed has one stream of random numbers for the faults, and one for each episode.
	faultStream, episodeStreams = 0, 1
	// drainEvery is in rounds. A driver keeps a move's buffers for a minute or more, which would hide its floor.
	drainEvery = 5
	// retain is how long ended leases stay in Consul, which a run must wait out.
	retain = 15 * time.Second
	// waitLimit bounds every wait for something that must happen. It is no measure of speed.
	waitLimit = 3 * time.Minute
	maxPause  = 4 * time.Minute
)

// Config describes a run.
type Config struct {
	// Dir gets the cluster, its logs and the rollouts' results.
	Dir string
	// BinDir is that of devcluster.Config.
	BinDir string
	// Seed decides the episodes, and the faults' order, victims and lengths.
	Seed uint64
	// Episodes is the least number to play. They go on until a stage of faults has ended, and for at least one round.
	Episodes int
	// Parallel is the most that are played at once. Most of those are in a pause.
	Parallel int
	// LongestPause bounds the pauses between an episode's commands.
	LongestPause time.Duration
	// WatchdogSeconds is the nodes' watchdog_seconds.
	WatchdogSeconds int
	// Oversubscription is how many sandboxes want each core, on average. Leases that spin make up for what the episodes lack.
	Oversubscription int
	// SpinFor, unless 0, stops those leases early, for the sake of other work on the machine.
	SpinFor time.Duration
	// Calm is the time without faults after each stage.
	Calm time.Duration
	// Log gets a line for each fault, the progress, and all about each episode that goes wrong.
	Log io.Writer
}

func (c Config) check() error {
	switch {
	case c.Episodes < 1 || c.Parallel < 1:
		return errors.New("the numbers of episodes, in all and at once, must be at least 1")
	case c.WatchdogSeconds < 1:
		return errors.New("the watchdog must wait for at least a second")
	case c.LongestPause < 0 || c.LongestPause > maxPause:
		return fmt.Errorf("the longest pause must be from 0 to %s, or a rollout's lease would expire", maxPause)
	case c.Oversubscription < 0:
		return errors.New("the oversubscription must not be negative")
	default:
		return nil
	}
}

type run struct {
	Config
	journal *journal
	cluster *devcluster.Cluster
	nomad   *nomad.Client
	// allocators[0], and the driver and client of the first node, are never killed: their memory is watched.
	// allocators[1] started first, and so begins as the elected one.
	allocators []*devcluster.Process
	recorder   *recorder
	client     *api.Client
	upstream   *upstream
	materials  materials
	// started counts the episodes that have begun.
	started  atomic.Int64
	canaries *canaries
	slotLogs map[slotID]string
}

// Run returns an error if the run could not be carried out. What it found wrong is in the report,
// which also comes with an error.
func Run(ctx context.Context, config Config) (_ *Report, err error) {
	if err := config.check(); err != nil {
		return nil, err
	}
	r := &run{Config: config, journal: newJournal(config.Log, config.Seed), slotLogs: map[slotID]string{}}
	r.journal.say("Starting a cluster in %s, with the seed %d", r.Dir, r.Seed)
	r.cluster, err = devcluster.Start(ctx, devcluster.Config{
		Dir: filepath.Join(r.Dir, "cluster"), BinDir: r.BinDir, Nodes: nodes, Slots: -1, Isolate: true, DiskMB: diskMB,
		AllocatorArgs: []string{"--retain", retain.String()}, WatchdogSeconds: r.WatchdogSeconds,
	})
	if err != nil {
		return nil, err
	}
	host := &footprint{cluster: r.cluster}
	err = errors.Join(r.exercise(ctx, host), r.cluster.Stop())
	if err == nil {
		if left := await(ctx, host.checkGone); left != nil {
			r.journal.fail("after the cluster stopped: %v", left)
		}
	}
	r.journal.report.Took = time.Since(r.journal.began)
	return &r.journal.report, err
}

func (r *run) exercise(ctx context.Context, host *footprint) (err error) {
	if err := r.connect(ctx); err != nil {
		return err
	}
	if r.upstream, err = startUpstream(r.cluster.Host, filepath.Join(r.Dir, "upstream.pem")); err != nil {
		return err
	}
	defer r.upstream.server.Close()
	if err := r.startPool(ctx); err != nil {
		return err
	}
	if err := host.learn(); err != nil {
		return err
	}
	r.materials = materials{seed: r.Seed, longestPause: r.LongestPause, upstream: r.upstream.addr}
	if r.materials.work, err = r.measureWork(ctx); err != nil {
		return fmt.Errorf("measure the CPU: %w", err)
	}
	if err := r.canaries.renew(ctx); err != nil {
		return err
	}
	if err := r.work(ctx); err != nil {
		return err
	}
	if err := r.canaries.release(ctx); err != nil {
		return err
	}
	r.journal.say("Checking the history, and for leftovers")
	if err := r.checkLeases(); err != nil {
		return err
	}
	return r.checkLeftovers(ctx, host)
}

// connect starts the second allocator, and makes a client that uses both in turn.
func (r *run) connect(ctx context.Context) error {
	second, addr, err := r.cluster.StartAllocator(ctx)
	if err != nil {
		return err
	}
	r.allocators, r.recorder = []*devcluster.Process{second, r.cluster.Allocator}, newRecorder(r.cluster.Addr, addr)
	if r.client, err = r.newClient(r.recorder); err != nil {
		return err
	}
	r.canaries = &canaries{client: r.client, journal: r.journal, byNode: map[string]*canary{}}
	r.nomad, err = nomad.NewClient(&nomad.Config{Address: r.cluster.NomadAddr, HttpClient: directClient})
	return err
}

// work runs faults until enough episodes have begun, and episodes until the last fault is over.
func (r *run) work(ctx context.Context) error {
	began := time.Now()
	watching, stopWatching := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() { r.journal.showProgress(watching, began) })

	group, ctx := errgroup.WithContext(ctx)
	faulty, endFaults := context.WithCancel(ctx)
	defer endFaults()
	group.Go(func() error { return r.oversubscribe(ctx, faulty) })
	group.Go(func() error { return r.watchMemory(faulty) })
	group.Go(func() error {
		defer endFaults()
		return r.rounds(ctx)
	})
	err := group.Wait()
	stopWatching()
	watcher.Wait()

	r.journal.report.Worked = time.Since(began)
	r.journal.report.SecretCalls = int(r.upstream.served.Load())
	for _, problem := range r.journal.report.NullProblems() {
		r.journal.fail("%s", problem)
	}
	return err
}

// await repeats check until it passes, and returns its last error once waitLimit has passed.
func await(ctx context.Context, check func(context.Context) error) error {
	for deadline := time.Now().Add(waitLimit); ; {
		err := check(ctx)
		if err == nil || time.Now().After(deadline) {
			return err
		}
		if err := clock.Sleep(ctx, 250*time.Millisecond); err != nil {
			return err
		}
	}
}
