package e2b

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/steps"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

const (
	// A build's record is written when its log has grown, and else as a sign of life.
	reportEvery    = time.Second
	heartbeatEvery = 10 * time.Second
	abandonedAfter = time.Minute
	// shutdownGrace is how long an allocator that shuts down tries to record that its builds have failed.
	shutdownGrace = 2 * time.Second

	allocatorStopped = "the allocator that ran the build has stopped; build again, and the finished steps come from the cache"
)

// buildJob follows a native build for a client that is not connected, and keeps its record up to date.
type buildJob struct {
	records *ledger.E2B
	logger  hclog.Logger
	files   *buildFiles
	client  *api.Client
	record  ledger.E2BBuild
	request api.TemplateRequest
	steps   []steps.Step
	// uploads has the digest of each step's files, by their hash.
	uploads map[string]string
	log     *buildLog
}

func (j *buildJob) run(running context.Context) {
	reporting, stop := context.WithCancel(running)
	var reporter sync.WaitGroup
	reporter.Go(func() { j.keepReporting(reporting) })
	digest, err := j.build(running)
	stop()
	reporter.Wait()

	j.record.Status, j.record.Digest, j.record.Log = statusReady, digest, j.log.finish()
	if err != nil {
		j.record.Status, j.record.Failure = statusError, j.log.explain(err)
		if running.Err() != nil {
			j.record.Failure.Text = allocatorStopped
		}
	}
	j.recordOutcome(running)
}

func (j *buildJob) build(ctx context.Context) (digest string, err error) {
	if len(j.uploads) > 0 {
		if j.request.Dockerfile.Context, err = j.files.storeContext(ctx, j.record.Tenant, j.steps, j.uploads); err != nil {
			return "", err
		}
	}
	built, err := j.client.BuildTemplate(ctx, j.request, j.log)
	if err != nil {
		return "", err
	}
	return built.Digest, pointAt(ctx, j.client, built, j.record.Names[1:])
}

func (j *buildJob) keepReporting(ctx context.Context) {
	for reported := time.Now(); clock.Sleep(ctx, reportEvery) == nil; {
		record := j.record
		record.Log = j.log.lines()
		if len(record.Log) == len(j.record.Log) && time.Since(reported) < heartbeatEvery {
			continue
		}
		if _, err := j.records.SetBuild(ctx, statusBuilding, record); err == nil {
			j.record, reported = record, time.Now()
		}
	}
}

// recordOutcome writes the outcome. It gives up when clients would take the build for abandoned anyway.
func (j *buildJob) recordOutcome(running context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(running), abandonedAfter)
	defer cancel()
	defer context.AfterFunc(running, func() { time.AfterFunc(shutdownGrace, cancel) })()
	for {
		_, err := j.records.SetBuild(ctx, statusBuilding, j.record)
		if err == nil {
			return
		}
		if clock.Sleep(ctx, reportEvery) != nil {
			j.logger.Warn("cannot record how an E2B build ended", "template", j.request.Name, "error", err)
			return
		}
	}
}

// maxBuilds bounds the builds that one allocator follows. Few of them run at once.
const maxBuilds = 1024

// jobGroup counts the running build jobs, so that there are no more than maxBuilds and close can wait for them.
type jobGroup struct {
	// ctx ends at close.
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	// mu also keeps a job from being added while ctx is being cancelled.
	mu    sync.Mutex
	count int
}

func newJobGroup() *jobGroup {
	ctx, cancel := context.WithCancel(context.Background())
	return &jobGroup{ctx: ctx, cancel: cancel}
}

// add must be followed by done, unless it fails.
func (g *jobGroup) add() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ctx.Err() != nil {
		return api.Errorf(api.CodeUnavailable, "the allocator is shutting down; try again")
	}
	if g.count == maxBuilds {
		return api.Errorf(api.CodeNoCapacity, "this allocator has %d builds under way, which is the limit", maxBuilds)
	}
	g.count++
	g.running.Add(1)
	return nil
}

func (g *jobGroup) done() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.count--
	g.running.Done()
}

func (g *jobGroup) close() {
	g.mu.Lock()
	g.cancel()
	g.mu.Unlock()
	g.running.Wait()
}
