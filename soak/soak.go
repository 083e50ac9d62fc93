// Package soak runs rollouts on three nodes and two allocators while it breaks the cluster, and
// checks what Paddock promises of faults. `make soak` is a long run, and e2e/faults a short one.
package soak

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/clock"
	"github.com/paddock-rl/paddock/devcluster"
)

const (
	nodes        = 3
	slotsPerNode = 5
	diskMB       = 1024
	// drainEvery is in rounds. A driver keeps a move's buffers for a minute or more, which would hide its floor.
	drainEvery = 5
	// retain is how long ended leases stay in Consul, which a run must wait out.
	retain = 15 * time.Second
	// patience bounds every wait for something that must happen. It is no measure of speed.
	patience = 3 * time.Minute
)

// Config describes a run.
type Config struct {
	// Dir gets the cluster, its logs and the rollouts' results.
	Dir string
	// BinDir is that of devcluster.Config.
	BinDir string
	// Seed decides the tasks, and the faults' order, victims and lengths.
	Seed uint64
	// Episodes is the least number to run. They go on until a round of faults has ended.
	Episodes int
	// Parallel is how many run at once: 9 if 0.
	Parallel int
	// Log gets a line for each fault, and the progress.
	Log io.Writer
}

type run struct {
	Config
	log     *log.Logger
	began   time.Time
	cluster *devcluster.Cluster
	nomad   *nomad.Client
	// allocators[0], and the driver and client of the first node, are never killed: their memory is watched.
	// allocators[1] started first, and so begins as the elected one.
	allocators []*devcluster.Process
	recorder   *recorder
	client     *api.Client
	upstream   *upstream
	// canaries has a lease for each node, by its name. Only the goroutine that runs the rounds writes it.
	canaries map[string]*canary
	slotLogs map[slotID]string

	mu     sync.Mutex
	report Report
	cuts   []cut
}

// Run returns an error if the run could not be carried out. What it found wrong is in the report,
// which also comes with an error.
func Run(ctx context.Context, config Config) (_ *Report, err error) {
	config.Parallel = cmp.Or(config.Parallel, 9)
	if config.Episodes < 1 || config.Parallel < 1 {
		return nil, errors.New("the numbers of episodes, in all and at once, must be at least 1")
	}
	r := &run{
		Config: config, log: log.New(cmp.Or(config.Log, io.Discard), "", 0), began: time.Now(),
		canaries: map[string]*canary{}, slotLogs: map[slotID]string{}, report: Report{Seed: config.Seed, Faults: map[string]int{}},
	}
	r.say("Starting a cluster in %s, with the seed %d", r.Dir, r.Seed)
	r.cluster, err = devcluster.Start(ctx, devcluster.Config{
		Dir: filepath.Join(r.Dir, "cluster"), BinDir: r.BinDir, Nodes: nodes, Slots: -1, Isolate: true, DiskMB: diskMB,
		AllocatorArgs: []string{"--retain", retain.String()},
	})
	if err != nil {
		return nil, err
	}
	host := &footprint{cluster: r.cluster}
	err = errors.Join(r.exercise(ctx, host), r.cluster.Stop())
	if err == nil {
		if left := await(ctx, host.checkGone); left != nil {
			r.fail("after the cluster stopped: %v", left)
		}
	}
	r.report.Took = time.Since(r.began)
	return &r.report, err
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
	if err := r.tendCanaries(ctx); err != nil {
		return err
	}
	if err := r.work(ctx); err != nil {
		return err
	}
	if err := r.releaseCanaries(ctx); err != nil {
		return err
	}
	r.say("Checking the history, and for leftovers")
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
	if r.client, err = api.NewClient(api.Config{Addr: r.cluster.Addr, Token: r.cluster.Token, HTTPClient: r.recorder.client()}); err != nil {
		return err
	}
	r.nomad, err = nomad.NewClient(&nomad.Config{Address: r.cluster.NomadAddr, HttpClient: directClient})
	return err
}

// work runs rounds of faults until there have been enough episodes, and episodes until the last round is over.
func (r *run) work(ctx context.Context) error {
	began := time.Now()
	group, ctx := errgroup.WithContext(ctx)
	faulty, calm := context.WithCancel(ctx)
	defer calm()
	group.Go(func() error { return r.rollOut(ctx, faulty, rand.New(rand.NewPCG(r.Seed, 1))) })
	group.Go(func() error { return r.watchMemory(faulty) })
	group.Go(func() error {
		defer calm()
		random := rand.New(rand.NewPCG(r.Seed, 2))
		for i := 0; ; i++ {
			if err := r.round(ctx, random, i%drainEvery == 0); err != nil || r.episodes() >= r.Episodes {
				return err
			}
		}
	})
	err := group.Wait()
	r.report.Worked = time.Since(began)
	r.report.SecretCalls = int(r.upstream.served.Load())
	r.checkNulls()
	return err
}

func (r *run) say(format string, args ...any) {
	r.log.Printf("%s %6.1fs  %s", time.Now().Format(time.TimeOnly), time.Since(r.began).Seconds(), fmt.Sprintf(format, args...))
}

// note changes the report.
func (r *run) note(change func(*Report)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.report)
}

// fail records a broken promise. The run goes on.
func (r *run) fail(format string, args ...any) {
	problem := fmt.Sprintf(format, args...)
	r.say("WRONG: %s", problem)
	r.note(func(report *Report) { report.Problems = append(report.Problems, problem) })
}

// await repeats check until it passes, and returns its last error once patience has run out.
func await(ctx context.Context, check func(context.Context) error) error {
	for deadline := time.Now().Add(patience); ; {
		err := check(ctx)
		if err == nil || time.Now().After(deadline) {
			return err
		}
		if err := clock.Sleep(ctx, 250*time.Millisecond); err != nil {
			return err
		}
	}
}
