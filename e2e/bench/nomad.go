package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-rl/paddock/internal/devcluster"
)

func writing(ctx context.Context) *nomad.WriteOptions {
	return new(nomad.WriteOptions).WithContext(ctx)
}

// runPool runs a pool of one slot that is the default pool's but for config, and waits until it is warm.
func (r *rig) runPool(ctx context.Context, name string, config map[string]any) (stop func() error, err error) {
	jobs := r.nomad.Jobs()
	job, _, err := jobs.Info(devcluster.PoolJob, new(nomad.QueryOptions).WithContext(ctx))
	if err != nil {
		return nil, fmt.Errorf("read the default pool's job: %w", err)
	}
	group := job.TaskGroups[0]
	job.ID, job.Name, group.Count = &name, &name, new(1)
	group.Tasks[0].Config["pool"] = name
	maps.Copy(group.Tasks[0].Config, config)
	if _, _, err := jobs.Register(job, writing(ctx)); err != nil {
		return nil, fmt.Errorf("run the pool %s: %w", name, err)
	}
	warm := func(slots int) error {
		return await(ctx, fmt.Sprintf("the pool %s to have %d warm slots", name, slots), func() (bool, error) {
			pool, err := r.pool(ctx, name)
			return pool.Slots == slots && pool.Warm == slots, err
		})
	}
	return func() error {
		if _, _, err := jobs.Deregister(name, true, writing(ctx)); err != nil {
			return fmt.Errorf("stop the pool %s: %w", name, err)
		}
		return warm(0)
	}, warm(1)
}

// growPool gives the default pool so many slots, and does not wait for them.
func (r *rig) growPool(ctx context.Context, slots int) error {
	_, _, err := r.nomad.Jobs().Scale(devcluster.PoolJob, "slots", &slots, "", false, nil, writing(ctx))
	return err
}

// batchJob runs argv in bare runsc as a batch job of its own, and returns when Nomad's servers know that it has succeeded.
func (r *rig) batchJob(ctx context.Context, argv ...string) (err error) {
	s, err := r.bare.prepare(argv)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(s.dir)) }()
	command := s.command("run", "--bundle="+s.dir, s.id()).Args
	task := nomad.NewTask("episode", "raw_exec").SetConfig("command", command[0]).SetConfig("args", command[1:])
	group := nomad.NewTaskGroup("episode", 1).AddTask(task)
	group.RestartPolicy = &nomad.RestartPolicy{Attempts: new(0), Mode: new("fail")}
	if _, _, err := r.nomad.Jobs().Register(nomad.NewBatchJob(s.id(), s.id(), "", 50).AddTaskGroup(group), writing(ctx)); err != nil {
		return fmt.Errorf("run a batch job: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for query := new(nomad.QueryOptions).WithContext(ctx); ; {
		allocs, meta, err := r.nomad.Jobs().Allocations(s.id(), false, query)
		if err != nil {
			return fmt.Errorf("follow a batch job: %w", err)
		}
		for _, alloc := range allocs {
			switch alloc.ClientStatus {
			case nomad.AllocClientStatusComplete:
				return nil
			case nomad.AllocClientStatusFailed:
				return fmt.Errorf("the batch job %s failed", s.id())
			}
		}
		query.WaitIndex = meta.LastIndex
	}
}
