package devcluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

// PoolJob is the id of the Nomad job that runs the pool "default".
const PoolJob = api.DefaultPool

const (
	baseTemplate = "base"
	tenant       = "default"
	// warmTimeout is how long the pool may go without one more slot becoming warm.
	warmTimeout = 3 * time.Minute
	// failingWarmTimeout is the same, for a pool that has given a reason.
	failingWarmTimeout = 30 * time.Second
)

// importBase puts the base root into the store, unless an earlier cluster did and it has not been collected.
func (c *Cluster) importBase(ctx context.Context) error {
	root, err := toolchain.BaseRoot(ctx)
	if err != nil {
		return err
	}
	blobs, err := store.Open(ctx, c.dir.join(storeDir))
	if err != nil {
		return err
	}
	defer blobs.Close()
	if c.dir.state.BaseRoot == root {
		// Saving it again shows that its layers are there.
		if m, err := image.Load(ctx, blobs, c.dir.state.BaseDigest); err == nil {
			if _, err := m.Save(ctx, blobs); err == nil {
				return nil
			}
		}
	}
	c.log.Printf("Importing the template %s", baseTemplate)
	digest, err := image.ImportDir(ctx, blobs, root, image.Manifest{Env: toolchain.BaseEnv})
	if err != nil {
		return fmt.Errorf("import the template %s: %w", baseTemplate, err)
	}
	c.dir.state.BaseRoot, c.dir.state.BaseDigest = root, digest
	return c.dir.save()
}

// nameBase leaves the name alone if the user has built a template of their own under it.
func (c *Cluster) nameBase(ctx context.Context) error {
	records, err := ledger.Open(ledger.Config{Address: c.ConsulAddr})
	if err != nil {
		return err
	}
	record, err := records.Templates.Get(ctx, tenant, baseTemplate)
	if record.RequestDigest != "" || err != nil && !errors.Is(err, ledger.ErrNotFound) {
		return err
	}
	return records.Templates.SetDigest(ctx, tenant, baseTemplate, c.dir.state.BaseDigest)
}

// startPool runs the pool "default", and waits until all its slots are warm.
func (c *Cluster) startPool(ctx context.Context) error {
	c.log.Printf("Warming the pool %s", api.DefaultPool)
	if _, _, err := c.nomad.Jobs().Register(poolJob(c.config.Slots), new(nomad.WriteOptions).WithContext(ctx)); err != nil {
		return fmt.Errorf("run the pool's job: %w", err)
	}
	for warm := 0; warm < c.config.Slots; {
		began := time.Now()
		checked := began
		err := poll(ctx, warmTimeout, func(ctx context.Context) error {
			now, err := c.warmSlots(ctx)
			if now > warm {
				warm = now
				return nil
			}
			if time.Since(checked) > time.Second {
				checked = time.Now()
				err = errors.Join(err, c.checkPool(ctx, time.Since(began) > failingWarmTimeout))
			}
			return cmp.Or(err, fmt.Errorf("%d of %d slots are warm", warm, c.config.Slots))
		})
		if err != nil {
			return fmt.Errorf("warm the pool: %w\n%s", err, c.Nodes[0].Tail())
		}
	}
	return nil
}

func (c *Cluster) warmSlots(ctx context.Context) (int, error) {
	var list api.PoolList
	if err := call(ctx, http.MethodGet, c.Addr+"/v1/pools", c.Token, nil, &list); err != nil {
		return 0, err
	}
	for _, pool := range list.Pools {
		if pool.Name == api.DefaultPool {
			return pool.Warm, nil
		}
	}
	return 0, nil
}

// checkPool returns a final error if the pool can no longer become warm, or, once it has stalled,
// if a slot has told Nomad why it is not.
func (c *Cluster) checkPool(ctx context.Context, stalled bool) error {
	select {
	case p := <-c.deaths:
		return final{errors.New(p.Name + " died")}
	default:
	}
	allocs, _, err := c.nomad.Jobs().Allocations(PoolJob, false, new(nomad.QueryOptions).WithContext(ctx))
	if err != nil {
		return err
	}
	for _, alloc := range allocs {
		for _, task := range alloc.TaskStates {
			for _, event := range task.Events {
				failed := task.Failed && (event.Type == nomad.TaskDriverFailure || event.FailsTask)
				if failed || stalled && strings.Contains(event.DisplayMessage, "not warm") {
					return final{fmt.Errorf("a slot on %s failed: %s", alloc.NodeName, event.DisplayMessage)}
				}
			}
		}
	}
	return nil
}

// poolJob is jobs/pool.nomad.hcl, less Vault and scaling, with its slots dealt evenly to the nodes.
func poolJob(slots int) *nomad.Job {
	return &nomad.Job{
		ID:   new(PoolJob),
		Type: new(nomad.JobTypeService),
		TaskGroups: []*nomad.TaskGroup{{
			Name:        new("slots"),
			Constraints: []*nomad.Constraint{nomad.NewConstraint("${node.class}", "=", api.ClassCPU)},
			Count:       new(slots),
			Spreads:     []*nomad.Spread{{Attribute: "${node.unique.name}", Weight: new(int8(100))}},
			Update:      &nomad.UpdateStrategy{MaxParallel: new(0)},
			Migrate:     &nomad.MigrateStrategy{MaxParallel: new(4), MinHealthyTime: new(time.Second)},
			Disconnect:  &nomad.DisconnectStrategy{LostAfter: new(time.Hour), Replace: new(false)},
			Tasks: []*nomad.Task{{
				Name:        "sandbox",
				Driver:      driverName,
				KillTimeout: new(5 * time.Minute),
				Config:      object{"pool": api.DefaultPool, "template": baseTemplate, "vcpus": 2},
				Resources:   &nomad.Resources{CPU: new(100), MemoryMB: new(256), MemoryMaxMB: new(1024)},
			}},
		}},
	}
}
