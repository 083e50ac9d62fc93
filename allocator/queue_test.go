package allocator_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

const patient = `{"wait_seconds":3600}`

func TestManyCallersFewSlotsTwoAllocators(t *testing.T) {
	c := newCluster(t)
	nodes := []*simNode{c.addNode("n1", 3), c.addNode("n2", 2)}
	fronts := []front{c.addAllocator(allocator.Config{}), c.addAllocator(allocator.Config{})}
	var held atomic.Int64
	var callers errgroup.Group
	for i := range 20 {
		callers.Go(func() error {
			// Two groups of four cannot be served at once, and each needs both nodes.
			count := []int{1, 1, 1, 4, 2}[i%5]
			r := fronts[i%2].withKey(fmt.Sprint(i)).do("POST", "/v1/lease-groups", fmt.Sprintf(`{"count":%d,"wait_seconds":3600}`, count))
			var group api.Group
			if json.Unmarshal([]byte(r.body), &group) != nil || len(group.Leases) != count {
				return fmt.Errorf("lease: %s", r.body)
			}
			if now := held.Add(int64(count)); now > 5 {
				return fmt.Errorf("%d holders of 5 slots", now)
			}
			for _, lease := range group.Leases {
				if r := fronts[(i+1)%2].exec(lease.ID); r.status != 200 {
					return fmt.Errorf("exec: %s", r.body)
				}
				held.Add(-1)
				if r := fronts[i%2].do("DELETE", "/v1/leases/"+lease.ID, ""); r.status != 204 {
					return fmt.Errorf("release: %s", r.body)
				}
			}
			return nil
		})
	}
	require.NoError(t, callers.Wait())
	require.Equal(t, 5, nodes[0].free()+nodes[1].free())
	require.Empty(t, fronts[0].list(""))
	require.Len(t, fronts[1].list("state=ended"), 36)
}

func TestCallersThatDoNotWaitFillThePoolOfANewAllocator(t *testing.T) {
	c := newCluster(t)
	c.addNode("n1", 10)
	c.addNode("n2", 10)
	a := c.addAllocator(allocator.Config{})
	var replies []<-chan reply
	for range 20 {
		replies = append(replies, a.start("POST", "/v1/leases", `{"wait_seconds":0}`))
	}
	for _, r := range replies {
		as[api.Lease](<-r, 201)
	}
}

func TestQueueIsFirstComeFirstServed(t *testing.T) {
	c := newCluster(t)
	n := c.addNode("n1", 2)
	a := c.addAllocator(allocator.Config{})
	held := a.group(`{"count":2}`).Leases

	ctx, hangUp := context.WithCancel(t.Context())
	a.withContext(ctx).start("POST", "/v1/leases", patient)
	a.awaitWaiting(1)
	group := a.start("POST", "/v1/lease-groups", `{"count":2,"wait_seconds":3600}`)
	a.awaitWaiting(2)
	var singles []<-chan reply
	for i := range 4 {
		singles = append(singles, a.start("POST", "/v1/leases", patient))
		a.awaitWaiting(3 + i)
	}
	hangUp()
	a.awaitWaiting(5)

	n.end(held[0].ID, api.ReasonExpired)
	a.do("POST", "/v1/leases", `{"wait_seconds":0.05}`).fails(api.CodeNoCapacity, "")
	require.Equal(t, 1, n.free(), "the free slot is kept for the group")
	a.release(held[1].ID)
	last := as[api.Group](<-group, 201).Leases[0]
	for _, single := range singles[:3] {
		a.release(last.ID)
		last = as[api.Lease](<-single, 201)
	}
	a.Drain()
	(<-singles[3]).fails(api.CodeUnavailable, "shutting down")
}

func TestGroupIsNotStarvedByAnotherAllocator(t *testing.T) {
	c := newCluster(t)
	c.addNode("n1", 2)
	a, b := c.addAllocator(allocator.Config{}), c.addAllocator(allocator.Config{})
	held := b.lease(``)
	group := a.start("POST", "/v1/lease-groups", `{"count":2,"wait_seconds":3600}`)
	eventually(t, func() bool {
		lease, err := b.Grants.Lease(t.Context(), api.DefaultTenant, "", api.LeaseRequest{WaitSeconds: api.Seconds(0)})
		if err == nil {
			b.do("DELETE", "/v1/leases/"+lease.ID, "")
		}
		return api.CodeOf(err) == api.CodeNoCapacity
	})

	// Its allocator's death ends the group's claim on the free slot.
	a.Close()
	(<-group).fails(api.CodeUnavailable, "")
	b.release(b.lease(patient).ID)

	group = c.addAllocator(allocator.Config{}).start("POST", "/v1/lease-groups", `{"count":2,"wait_seconds":3600}`)
	b.release(held.ID)
	as[api.Group](<-group, 201)
}

func TestRequestWaitsForAPoolThatHasNoSlotsYet(t *testing.T) {
	c := newCluster(t)
	require.NoError(t, c.ledger.Pools.Claim(t.Context(), "default", "default", "job", "n1"))
	a := c.addAllocator(allocator.Config{})
	a.do("POST", "/v1/leases", `{"wait_seconds":0}`).fails(api.CodeNoCapacity, "")
	waiting := a.start("POST", "/v1/leases", patient)
	a.awaitWaiting(1)
	c.addNode("n1", 1)
	require.Equal(t, baseDigest, as[api.Lease](<-waiting, 201).TemplateDigest)
}

func TestSlowTemplateHoldsUpNobodyElse(t *testing.T) {
	c := newCluster(t)
	n := c.addNode("n1", 3)
	var failing atomic.Bool
	n.change(func() {
		n.intercept = func(step string, w http.ResponseWriter, r *http.Request, next http.Handler) {
			n.mu.Lock()
			slow := n.holds[r.PathValue("grant")].TemplateDigest == bigDigest
			n.mu.Unlock()
			switch {
			case step != "ready" || !slow:
				next.ServeHTTP(w, r)
			case failing.Load():
				httpio.Fail(w, api.Errorf(api.CodeTemplateFailed, "its start command failed"))
			default:
				select {
				case <-r.Context().Done():
				case <-time.After(nodeapi.ReadyPoll):
					httpio.Reply(w, http.StatusOK, nodeapi.Hold{})
				}
			}
		}
	})
	a := c.addAllocator(allocator.Config{})
	const slow = `{"count":2,"template":"org/big:1.0"}`
	ctx, hangUp := context.WithCancel(t.Context())
	a.withContext(ctx).start("POST", "/v1/lease-groups", slow)
	eventually(t, func() bool { return n.free() == 1 })
	a.release(a.lease(``).ID)
	hangUp()
	eventually(t, func() bool { return n.free() == 3 })

	hasty := c.addAllocator(allocator.Config{LoadTimeout: 10 * time.Millisecond})
	hasty.do("POST", "/v1/lease-groups", slow).fails(api.CodeTemplateBuilding, "org/big:1.0")
	failing.Store(true)
	a.do("POST", "/v1/lease-groups", slow).fails(api.CodeTemplateFailed, "start command")
	require.Equal(t, 3, n.free())
	require.Empty(t, a.list(""))
}
