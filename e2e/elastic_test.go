package e2e_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	nomad "github.com/hashicorp/nomad/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

const elasticJob = `
job %[1]q {
  group "slots" {
    count = 0
    scaling {
      min = 0
      max = 4
      policy { shrink_delay = %q }
    }
    update { max_parallel = 0 }
    task "task" {
      driver = "paddock"
      config {
        pool = %[1]q
      }
      resources { memory = %[3]d }
    }
  }
}`

// awaitSize waits until Nomad has been asked for that many slots, and has them.
func (c *cluster) awaitSize(t *testing.T, name string, slots int) {
	t.Helper()
	eventually(t, func(t *assert.CollectT) {
		pool := c.pool(t, name)
		require.NotNil(t, pool.Scaling)
		require.Equal(t, [2]int{slots, slots}, [2]int{pool.Scaling.Desired, pool.Slots}, "desired, slots")
	})
}

func TestElasticPoolGrowsFromZeroAndShrinksAroundItsLeases(t *testing.T) {
	c, ctx, name := shared(t), t.Context(), "elastic"
	c.runJob(t, name, fmt.Sprintf(elasticJob, name, "1s", 256))
	c.awaitSize(t, name, 0)
	require.Equal(t, 256, c.pool(t, name).Shape.MemoryMB)

	// The first allocator is the elected one, so it has to learn of this one's waiters.
	process, addr, err := c.StartAllocator(ctx)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, process.Kill(syscall.SIGTERM)) })
	other, err := c.clientOf(addr)
	require.NoError(t, err)
	request := api.LeaseRequest{Pool: name, WaitSeconds: new(patience.Seconds())}
	_, err = other.CreateGroup(ctx, api.GroupRequest{LeaseRequest: request, Count: 5})
	require.Contains(t, refusal(t, err, api.CodeUnsatisfiable).Message, "4 slots at most")
	group, err := other.CreateGroup(ctx, api.GroupRequest{LeaseRequest: request, Count: 3})
	require.NoError(t, err)
	c.awaitSize(t, name, 3)
	shape := c.pool(t, name).Shape

	// Each lease gets the lowest index that is free, so the last is on the highest.
	low, middle, high := group.Leases[0], sandbox{group.Leases[1], c.API}, sandbox{group.Leases[2], c.API}
	client := c.nomadAPI(t)
	logOf := func(t require.TestingT, index int) string {
		allocs, _, err := client.Jobs().Allocations(name, false, nil) // the newest come first
		require.NoError(t, err)
		i := slices.IndexFunc(allocs, func(a *nomad.AllocationListStub) bool { return a.Name == fmt.Sprintf("%s.slots[%d]", name, index) })
		require.NotEqual(t, -1, i)
		return allocation{c: c, client: client, id: allocs[i].ID}.stdout(t)
	}
	eventually(t, func(t *assert.CollectT) { require.Contains(t, logOf(t, 2), high.ID) })
	high.sh(t, "sleep 999 >/dev/null 2>&1 & echo $! > /tmp/pid")
	require.NoError(t, c.API.Release(ctx, low.ID))
	require.NoError(t, c.API.Release(ctx, middle.ID))

	// One slot would do, but the lease is on the last. The one between them closes, and opens on demand.
	eventually(t, func(t *assert.CollectT) { require.Regexp(t, `(?s)left: released.*Closed`, logOf(t, 1)) })
	group, err = c.API.CreateGroup(ctx, api.GroupRequest{LeaseRequest: request, Count: 2})
	require.NoError(t, err)
	c.awaitSize(t, name, 3)

	high.sh(t, "kill -0 $(cat /tmp/pid)")

	// The highest slot goes, and the lease under it notices nothing.
	require.NoError(t, c.API.Release(ctx, high.ID))
	require.NoError(t, c.API.Release(ctx, group.Leases[0].ID))
	middle = sandbox{group.Leases[1], c.API}
	c.awaitSize(t, name, 2)
	middle.sh(t, "true")
	eventually(t, func(t *assert.CollectT) { require.Contains(t, logOf(t, 1), middle.ID) })
	require.Empty(t, middle.view(t).Disturbed)

	require.NoError(t, c.API.Release(ctx, middle.ID))
	c.awaitSize(t, name, 0)
	require.Equal(t, shape, c.pool(t, name).Shape, "the job and its nodes agree")

	// Even a caller that never waits gets the pool to grow.
	request.WaitSeconds = new(0.0)
	eventually(t, func(t *assert.CollectT) {
		lease, err := other.CreateLease(ctx, request)
		require.NoError(t, err)
		require.NoError(t, c.API.Release(ctx, lease.ID))
	})

	c.must(t, "nomad", "job", "stop", "-detach", name)
	eventually(t, func(t *assert.CollectT) { require.Zero(t, c.pool(t, name)) })
}

func TestElasticPoolGrowsByNeedAndWhileItsSlotDrains(t *testing.T) {
	c, ctx, name := shared(t), t.Context(), "draining"
	c.runJob(t, name, strings.Replace(fmt.Sprintf(elasticJob, name, "1h", 256), "config {", `kill_timeout = "10m"
      constraint {
        attribute = "${node.class}"
        operator  = "!="
        value     = "gpu"
      }
      config {
        vcpus = 3`, 1))
	c.awaitSize(t, name, 0)
	request := api.LeaseRequest{Needs: &api.PoolNeeds{VCPUs: 3, NodeClass: api.ClassCPU}, WaitSeconds: new(patience.Seconds())}
	first := c.lease(t, request)
	require.Equal(t, name, first.Pool)

	// A command keeps the slot from stopping, and so its replacement from starting.
	var running sync.WaitGroup
	running.Go(func() { c.API.Exec(ctx, first.ID, script("touch /began; sleep 999")) })
	first.sh(t, "until [ -e /began ]; do sleep 0.1; done")
	allocs, _, err := c.nomadAPI(t).Jobs().Allocations(name, false, nil)
	require.NoError(t, err)
	c.must(t, "nomad", "alloc", "stop", "-detach", allocs[0].ID)
	eventually(t, func(t *assert.CollectT) { require.Zero(t, c.pool(t, name).Leased) })
	second := c.lease(t, request)
	require.Equal(t, api.StateRunning, first.view(t).State)

	require.NoError(t, errors.Join(c.API.Release(ctx, first.ID), c.API.Release(ctx, second.ID)))
	running.Wait()
	c.must(t, "nomad", "job", "stop", "-detach", "-purge", name)
	eventually(t, func(t *assert.CollectT) { require.Zero(t, c.pool(t, name)) })
}

func TestElasticPoolSaysWhyNomadCannotPlaceASlot(t *testing.T) {
	c, name := shared(t), "toolarge"
	c.runJob(t, name, fmt.Sprintf(elasticJob, name, "1h", 1<<24))
	c.awaitSize(t, name, 0)
	const why = "Nomad cannot place 1 of 1 slots: memory exhausted on 1 node"
	eventually(t, func(collect *assert.CollectT) {
		_, err := c.API.CreateLease(t.Context(), api.LeaseRequest{Pool: name, WaitSeconds: new(0.1)})
		require.ErrorContains(collect, err, why)
		require.Equal(collect, api.CodeNoCapacity, api.CodeOf(err))

		request, err := http.NewRequest(http.MethodGet, c.Addr+"/metrics", nil)
		require.NoError(collect, err)
		request.Header.Set("Authorization", "Bearer "+c.Token)
		reply, err := http.DefaultClient.Do(request)
		require.NoError(collect, err)
		defer reply.Body.Close()
		metrics, _ := io.ReadAll(reply.Body)
		require.Regexp(collect, `paddock_pool_blocked\{pool="toolarge".*\} 1`, string(metrics))

		list, _ := c.command(t, "paddock", "pool", "list").Output()
		require.Contains(collect, string(list), why)
		require.Contains(collect, c.Allocator.Tail(), why)
	})

	c.must(t, "nomad", "job", "stop", "-detach", "-purge", name)
	eventually(t, func(t *assert.CollectT) { require.Zero(t, c.pool(t, name)) })
}

func TestElasticPoolWhoseSlotsFailSaysWhyAndShrinksAgain(t *testing.T) {
	c, name := shared(t), "failing"
	c.runJob(t, name, strings.Replace(fmt.Sprintf(elasticJob, name, "1s", 256), "config {", "config {\nvcpus = 5000\n", 1))
	c.awaitSize(t, name, 0)
	eventually(t, func(collect *assert.CollectT) {
		_, err := c.API.CreateLease(t.Context(), api.LeaseRequest{Pool: name, WaitSeconds: new(0.1)})
		require.Regexp(collect, "it cannot grow: a slot on node-1 failed: .*vcpus must be", err)
	})
	c.awaitSize(t, name, 0)

	c.must(t, "nomad", "job", "stop", "-detach", "-purge", name)
	eventually(t, func(t *assert.CollectT) { require.Zero(t, c.pool(t, name)) })
}
