package e2b

import (
	"context"
	"sync"
	"time"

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
	// partingTime is how long an allocator that shuts down tries to say so.
	partingTime = 2 * time.Second

	allocatorStopped = "the allocator that ran the build has stopped; build again, and the finished steps come from the cache"
)

// job follows a native build for a client that is not connected, and keeps its record up to date.
type job struct {
	front   *Front
	client  *api.Client
	record  ledger.E2BBuild
	request api.TemplateRequest
	steps   []steps.Step
	// uploads has the digest of each step's files, by their hash.
	uploads map[string]string
	log     *buildLog
}

func (j *job) run(life context.Context) {
	reporting, stop := context.WithCancel(life)
	var reporter sync.WaitGroup
	reporter.Go(func() { j.keepReporting(reporting) })
	digest, err := j.build(life)
	stop()
	reporter.Wait()

	j.record.Status, j.record.Digest, j.record.Log = statusReady, digest, j.log.finish()
	if err != nil {
		j.record.Status, j.record.Failure = statusError, j.log.explain(err)
		if life.Err() != nil {
			j.record.Failure.Text = allocatorStopped
		}
	}
	j.conclude(life)
}

func (j *job) build(ctx context.Context) (digest string, err error) {
	if len(j.uploads) > 0 {
		if j.request.Dockerfile.Context, err = j.front.storeContext(ctx, j.record.Tenant, j.steps, j.uploads); err != nil {
			return "", err
		}
	}
	built, err := j.client.BuildTemplate(ctx, j.request, j.log)
	if err != nil {
		return "", err
	}
	return built.Digest, pointAt(ctx, j.client, built, j.record.Names[1:])
}

func (j *job) keepReporting(ctx context.Context) {
	for reported := time.Now(); clock.Sleep(ctx, reportEvery) == nil; {
		record := j.record
		if record.Log = j.log.lines(); len(record.Log) == len(j.record.Log) && time.Since(reported) < heartbeatEvery {
			continue
		}
		if _, err := j.front.config.Ledger.E2B.SetBuild(ctx, statusBuilding, record); err == nil {
			j.record, reported = record, time.Now()
		}
	}
}

// conclude writes the outcome. It gives up when clients would take the build for abandoned anyway.
func (j *job) conclude(life context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(life), abandonedAfter)
	defer cancel()
	defer context.AfterFunc(life, func() { time.AfterFunc(partingTime, cancel) })()
	for {
		_, err := j.front.config.Ledger.E2B.SetBuild(ctx, statusBuilding, j.record)
		if err == nil {
			return
		}
		if clock.Sleep(ctx, reportEvery) != nil {
			j.front.config.Logger.Warn("cannot record how an E2B build ended", "template", j.request.Name, "error", err)
			return
		}
	}
}
