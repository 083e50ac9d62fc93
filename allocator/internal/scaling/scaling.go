// Package scaling sizes the pools whose Nomad job has a scaling block. Sizer decides; the rest finds the
// jobs, carries the decisions out through Nomad and the nodes, and tells the other allocators through Consul.
package scaling

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/hashicorp/go-hclog"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

const (
	// callTimeout bounds a call to Nomad or Consul. A scale must be long over when its closure lapses.
	callTimeout = 10 * time.Second
	// surveyEvery is the least pause between two lists of the jobs, and surveyWait the longest wait for a change.
	surveyEvery = 500 * time.Millisecond
	surveyWait  = 10 * time.Second
)

// Fleet is the nodes and the queues of all allocators.
type Fleet interface {
	Load(pool string) Load
	// CloseSlots sends a closure to each node of its pool that is named in allocs, with that node's
	// allocations. It returns those that are empty, and an error if a node did not answer.
	CloseSlots(ctx context.Context, closure nodeapi.Closure, allocs map[string][]string) (empty map[string]bool, err error)
}

// Config is what Run needs.
type Config struct {
	Nomad  *nomad.Client
	Ledger *ledger.Ledger
	Fleet  Fleet
	Logger hclog.Logger
}

type jobKey struct{ namespace, id string }

// surveyed is a job as it was last read.
type surveyed struct {
	index uint64
	pools map[string]spec
}

type supervisor struct {
	Config
	jobs        map[jobKey]surveyed
	controllers map[poolKey]*controller
}

// Run sizes the pools until ctx is done. It is safe for two to overlap.
func Run(ctx context.Context, config Config) {
	s := &supervisor{Config: config, controllers: map[poolKey]*controller{}}
	defer func() {
		for _, c := range s.controllers {
			c.stop()
		}
	}()
	var index uint64
	for failing := false; ctx.Err() == nil; {
		var err error
		if index, err = s.survey(ctx, index); err == nil {
			err = s.assign(ctx)
		}
		if err != nil && !failing && ctx.Err() == nil {
			s.Logger.Warn("cannot look for elastic pools; trying again", "error", err)
		}
		failing = err != nil
		_ = clock.Sleep(ctx, surveyEvery)
	}
}

// survey waits a while for the list of jobs to change from after, and reads the jobs that have.
func (s *supervisor) survey(ctx context.Context, after uint64) (index uint64, err error) {
	list, cancel := context.WithTimeout(ctx, surveyWait+callTimeout)
	defer cancel()
	query := &nomad.QueryOptions{Namespace: nomad.AllNamespacesNamespace, WaitIndex: after, WaitTime: surveyWait}
	stubs, meta, err := s.Nomad.Jobs().List(query.WithContext(list))
	if err != nil {
		return 0, refusal("list the jobs", "list-jobs", err)
	}
	jobs := map[jobKey]surveyed{}
	for _, stub := range stubs {
		if stub.Type != nomad.JobTypeService || stub.Stop {
			continue
		}
		key := jobKey{stub.Namespace, stub.ID}
		jobs[key] = s.jobs[key]
		if jobs[key].index == stub.JobModifyIndex {
			continue
		}
		job, err := readJob(ctx, s.Nomad, key)
		if hasStatus(err, http.StatusForbidden) { // one namespace must not hold up the others
			s.Logger.Warn("cannot tell whether a job is an elastic pool", "namespace", key.namespace, "job", key.id, "error", err)
			job = new(nomad.Job)
		} else if err != nil {
			return 0, err
		}
		pools := specsOf(job)
		for name := range pools {
			if err := api.CheckName("pool", name); err != nil {
				s.Logger.Warn("cannot size a pool unless its job spells out its name", "namespace", key.namespace, "job", key.id, "error", err)
				delete(pools, name)
			}
		}
		jobs[key] = surveyed{index: stub.JobModifyIndex, pools: pools}
	}
	s.jobs = jobs
	return meta.LastIndex, nil
}

// assign gives each elastic pool a controller, and removes the controllers and records of all others.
func (s *supervisor) assign(ctx context.Context) error {
	wanted := map[poolKey]uint64{}
	for _, job := range s.jobs {
		for _, pool := range job.pools {
			wanted[keyOf(pool.record)] = job.index
		}
	}
	for key, c := range s.controllers {
		if wanted[key] == 0 {
			c.stop()
			delete(s.controllers, key)
		}
	}
	records, _, err := s.Ledger.Pools.ListElastic(ctx, 0)
	for _, record := range records {
		if wanted[keyOf(record)] == 0 {
			s.Logger.Info("no longer sizing a pool", "pool", record.Name)
			err = errors.Join(err, s.Ledger.Pools.RemoveElastic(ctx, record))
		}
	}
	for key, index := range wanted {
		if s.controllers[key] == nil {
			s.controllers[key] = startController(ctx, s.Config, key)
		}
		s.controllers[key].listed.Store(index)
	}
	return err
}

func readJob(ctx context.Context, client *nomad.Client, key jobKey) (*nomad.Job, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	job, _, err := client.Jobs().Info(key.id, (&nomad.QueryOptions{Namespace: key.namespace}).WithContext(ctx))
	return job, refusal("read the job", "read-job", err)
}

func hasStatus(err error, status int) bool {
	reply, ok := errors.AsType[nomad.UnexpectedResponseError](err)
	return ok && reply.StatusCode() == status
}

// refusal explains an error of Nomad's, if there is one.
func refusal(doing, capability string, err error) error {
	switch {
	case err == nil:
		return nil
	case hasStatus(err, http.StatusForbidden):
		return fmt.Errorf("the allocator's Nomad token needs %s to %s: %w", capability, doing, err)
	}
	return fmt.Errorf("cannot %s in Nomad: %w", doing, err)
}
