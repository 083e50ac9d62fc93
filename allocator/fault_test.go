package allocator_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/ledger"
)

type interceptor = func(step string, w http.ResponseWriter, r *http.Request, next http.Handler)

// deregister removes a node's Consul service, as the loss of its Consul agent does.
func (c *cluster) deregister(nodeID string) {
	client, err := consul.NewClient(&consul.Config{Address: c.consul.Addr})
	require.NoError(c.t, err)
	require.NoError(c.t, client.Agent().ServiceDeregister("paddock-node-"+nodeID))
}

// interceptedLedger shows intercept each write to Consul: the step "commit" if it has a key, else "write".
func (c *cluster) interceptedLedger(intercept interceptor) *ledger.Ledger {
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: c.consul.Addr})
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		switch {
		case !bytes.Contains(body, []byte(`"cas"`)):
			proxy.ServeHTTP(w, r)
		case bytes.Contains(body, []byte("paddock/keys/")):
			intercept("commit", w, r, proxy)
		default:
			intercept("write", w, r, proxy)
		}
	}))
	c.t.Cleanup(server.Close)
	l, err := ledger.Open(ledger.Config{Address: server.URL})
	require.NoError(c.t, err)
	return l
}

// A dead allocator is one of whose calls, from some point on, none arrives.
func TestAllocatorDiesBetweenAnyTwoSteps(t *testing.T) {
	c := newCluster(t)
	nodes := []*simNode{c.addNode("n1", 1), c.addNode("n2", 1)}
	survivor := c.addAllocator(allocator.Config{})
	for path, count := range map[string]int{"/v1/leases": 1, "/v1/lease-groups": 2} {
		body := map[int]string{1: `{}`, 2: `{"count":2}`}[count]
		for _, after := range []string{"hold", "ready", "write", "commit", "confirm"} {
			for _, settleFirst := range []bool{true, false} {
				if after == "write" && count == 1 {
					continue // Only a group writes before its commit.
				}
				key := fmt.Sprint(path, after, settleFirst)
				var dead atomic.Bool
				var arriving sync.Mutex
				die := func(step string, w http.ResponseWriter, r *http.Request, next http.Handler) {
					arriving.Lock()
					defer arriving.Unlock()
					if !dead.Load() && step != after {
						next.ServeHTTP(w, r)
						return
					}
					if !dead.Swap(true) {
						next.ServeHTTP(httptest.NewRecorder(), r)
					}
					panic(http.ErrAbortHandler)
				}
				for _, n := range nodes {
					n.change(func() { n.intercept = die })
				}
				victim := c.addAllocator(allocator.Config{Ledger: c.interceptedLedger(die)})
				victim.pool()
				done := victim.withKey(key).start("POST", path, body)
				eventually(t, dead.Load)
				victim.Close()
				<-done
				for _, n := range nodes {
					n.change(func() { n.intercept = nil })
				}

				want := 0
				if after == "commit" || after == "confirm" {
					want = count
				}
				if settleFirst || want == 0 {
					nodes[0].settle()
					nodes[1].settle()
					require.Equal(t, 2-want, nodes[0].free()+nodes[1].free(), key)
				}
				before := survivor.list("")
				require.Len(t, before, want, key)
				require.Equal(t, 201, survivor.withKey(key).do("POST", path, body).status, key)
				leases := survivor.list("")
				require.Len(t, leases, count, key)
				require.Subset(t, idsOf(leases), idsOf(before), key)
				for _, lease := range leases {
					require.Equal(t, 200, survivor.exec(lease.ID).status, key)
					survivor.release(lease.ID)
				}
				require.Equal(t, 2, nodes[0].free()+nodes[1].free(), key)
			}
		}
	}
}

func TestCommitWithUnknownOutcomeIsSettled(t *testing.T) {
	c := newCluster(t)
	n := c.addNode("n1", 4)
	for i, arrives := range []bool{true, false} {
		var struck atomic.Bool
		a := c.addAllocator(allocator.Config{Ledger: c.interceptedLedger(func(step string, w http.ResponseWriter, r *http.Request, next http.Handler) {
			if step != "commit" || struck.Swap(true) {
				next.ServeHTTP(w, r)
				return
			}
			if arrives {
				next.ServeHTTP(httptest.NewRecorder(), r)
			}
			panic(http.ErrAbortHandler)
		})})
		require.Equal(t, 200, a.exec(a.withKey(fmt.Sprint(i)).lease(``).ID).status)
		require.Len(t, a.list(""), i+1)
		require.Equal(t, 3-i, n.free())
	}
}

func TestGrantIsAllOrNone(t *testing.T) {
	c := newCluster(t)
	n1, n2 := c.addNode("n1", 1), c.addNode("n2", 1)
	a := c.addAllocator(allocator.Config{})
	a.pool()
	once := func(at string, do func()) {
		do = sync.OnceFunc(do)
		n2.change(func() {
			n2.intercept = func(step string, w http.ResponseWriter, r *http.Request, next http.Handler) {
				if step == at {
					do()
				}
				next.ServeHTTP(w, r)
			}
		})
	}
	for _, step := range []string{"hold", "ready", "confirm"} {
		ctx, hangUp := context.WithCancel(t.Context())
		once(step, hangUp)
		_, err := a.Grants.Group(ctx, api.DefaultTenant, "", api.GroupRequest{Count: 2})
		require.ErrorIs(t, err, context.Canceled, step)
		require.Equal(t, 2, n1.free()+n2.free(), step)
		require.Empty(t, a.list(""), step)
	}
	for _, step := range []string{"ready", "confirm"} {
		once(step, func() { n2.change(func() { clear(n2.holds) }) }) // as after a restart
		group := a.withKey(step).group(`{"count":2}`)
		require.Equal(t, group, a.withKey(step).group(`{"count":2}`))
		require.ElementsMatch(t, idsOf(group.Leases), idsOf(a.list("state=running")))
		a.release(group.Leases[0].ID)
		a.release(group.Leases[1].ID)
	}
}

func TestANodesFailureIsNotCalledAFullPool(t *testing.T) {
	for _, at := range []string{"hold", "ready"} {
		t.Run(at, func(t *testing.T) {
			c := newCluster(t)
			n := c.addNode("n1", 1)
			a := c.addAllocator(allocator.Config{})
			a.pool()
			n.change(func() {
				n.intercept = func(step string, w http.ResponseWriter, r *http.Request, next http.Handler) {
					if step == at {
						next = httpio.Handler(func(http.ResponseWriter, *http.Request) error {
							return api.Errorf(api.CodeUnavailable, "the guest did not boot")
						})
					}
					next.ServeHTTP(w, r)
				}
			})
			_, err := a.Grants.Lease(t.Context(), api.DefaultTenant, "", api.LeaseRequest{WaitSeconds: api.Seconds(0)})
			require.ErrorContains(t, err, "the guest did not boot")
		})
	}
}

func TestLeasesWorkWhileConsulIsDown(t *testing.T) {
	c := newCluster(t)
	c.addNode("n1", 2)
	a, b := c.addAllocator(allocator.Config{}), c.addAllocator(allocator.Config{})
	leases := a.group(`{"count":2}`).Leases
	eventually(t, func() bool { return b.pool().Leased == 2 })

	c.consul.Stop()
	for _, f := range []front{a, b} {
		require.Equal(t, 200, f.exec(leases[0].ID).status)
		f.release(leases[1].ID)
		require.Equal(t, api.ReasonReleased, f.get(leases[1].ID).Reason)
	}
	a.do("POST", "/v1/leases", ``).fails(api.CodeUnavailable, "Consul")
	a.exec("neverwas").fails(api.CodeUnavailable, "Consul")
	late := c.addAllocator(allocator.Config{})
	late.do("POST", "/v1/leases", ``).fails(api.CodeUnavailable, "Consul")

	c.consul.Start()
	require.Equal(t, 200, a.exec(late.lease(``).ID).status)
}

func TestNodeIsLostOnlyWhenCheckAndProbesBothFail(t *testing.T) {
	c := newCluster(t)
	unlisted, unreachable, lost := c.addNode("unlisted", 1), c.addNode("unreachable", 1), c.addNode("lost", 1)
	beating, stopBeating := context.WithCancel(t.Context())
	var heart sync.WaitGroup
	defer heart.Wait()
	defer stopBeating()
	heart.Go(func() {
		for ; beating.Err() == nil; <-time.After(ledger.HeartbeatEvery / 10) {
			_ = c.ledger.Nodes.Heartbeat(beating, unreachable.id)
		}
	})
	config := allocator.Config{LostAfter: 500 * time.Millisecond}
	a, b := c.addAllocator(config), c.addAllocator(config)
	a.pool()
	on := map[string]string{}
	for _, lease := range a.group(`{"count":3}`).Leases {
		on[lease.Node] = lease.ID
	}

	// The node that is lost takes no new connection, but keeps one call hanging.
	entered := make(chan struct{}, 2)
	lost.change(func() {
		lost.guest = func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			conn, _, _ := http.NewResponseController(w).Hijack()
			t.Cleanup(func() { conn.Close() })
			entered <- struct{}{}
		}
	})
	path := "/v1/leases/" + on["lost"] + "/exec"
	hanging := []<-chan reply{a.start("POST", path, `{"command":"x"}`), b.start("POST", path, `{"command":"x"}`)}
	<-entered
	<-entered

	c.deregister(unlisted.id)
	unreachable.stop()
	require.True(t, a.exec(on["unreachable"]).fails(api.CodeUnavailable, "").Retryable)
	c.deregister(lost.id)
	lost.stop()
	for _, call := range hanging {
		require.Equal(t, api.FaultPlatform, (<-call).fails(api.CodeLeaseEnded, "node_lost").Fault)
	}
	require.Equal(t, api.ReasonNodeLost, b.get(on["lost"]).Reason)
	require.Len(t, a.list(""), 2)
	require.Equal(t, 200, a.exec(on["unlisted"]).status)
	unreachable.start()
	require.Equal(t, 200, a.exec(on["unreachable"]).status)

	eventually(t, func() bool {
		nodes, _, err := c.ledger.Nodes.List(t.Context(), 0)
		return err == nil && len(nodes) == 2
	})
	pools, err := c.ledger.Pools.List(t.Context())
	require.NoError(t, err)
	require.ElementsMatch(t, []string{"unlisted", "unreachable"}, pools[0].Nodes)

	lost.change(func() { clear(lost.leases) })
	lost.start()
	lost.register()
	require.Equal(t, "lost", a.lease(``).Node)
}

func TestNodeIsLostThoughTheElectedAllocatorDoesNothing(t *testing.T) {
	c := newCluster(t)
	n := c.addNode("n1", 1)
	leading, resign := context.WithCancel(t.Context())
	elected := make(chan struct{})
	var leader sync.WaitGroup
	defer leader.Wait()
	defer resign()
	leader.Go(func() { _ = c.ledger.Leader.Run(leading, func(context.Context) { close(elected) }) })
	<-elected
	a := c.addAllocator(allocator.Config{LostAfter: 500 * time.Millisecond})
	id := a.lease(``).ID

	c.deregister(n.id)
	n.stop()
	eventually(t, func() bool {
		record, err := c.ledger.Leases.Get(t.Context(), id)
		return err == nil && record.Lease.Reason == api.ReasonNodeLost
	})
}

func TestSuccessorSweepsEverything(t *testing.T) {
	c := newCluster(t)
	c.addNode("n1", 4)
	client, err := consul.NewClient(&consul.Config{Address: c.consul.Addr})
	require.NoError(t, err)
	first := c.addAllocator(allocator.Config{})
	eventually(t, func() bool {
		lock, _, err := client.KV().Get("paddock/leader", nil)
		return err == nil && lock != nil
	})
	a := c.addAllocator(allocator.Config{Retain: time.Nanosecond, SweepEvery: 20 * time.Millisecond})
	before, _, err := client.KV().Keys("paddock/", "", nil)
	require.NoError(t, err)

	ended := a.withKey("group").group(`{"count":3}`).Leases
	ended = append(ended, a.withKey("one").lease(``))
	for _, lease := range ended {
		a.release(lease.ID)
	}
	require.Len(t, a.list("state=ended"), 4)
	first.Close()
	eventually(t, func() bool {
		after, _, err := client.KV().Keys("paddock/", "", nil)
		return err == nil && fmt.Sprint(after) == fmt.Sprint(before)
	})
	require.Equal(t, api.StateRunning, a.withKey("one").lease(``).State)
}
