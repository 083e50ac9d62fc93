package driver_test

import (
	"bytes"
	"context"
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// rig is a node and an allocator in this process, where the race detector sees them, on real Consul
// and gVisor. Its template is an empty root.
type rig struct {
	config driver.Config
	node   *driver.Node
	ledger *ledger.Ledger
	consul *toolchaintest.Server
	digest string
	// direct calls the node as an allocator does, and api calls the allocator.
	direct *nodeapi.Client
	api    *api.Client
	// once is api with no repeats.
	once *api.Client
}

func newRig(t *testing.T, changes ...func(*allocator.Config)) *rig {
	ctx, dir := t.Context(), t.TempDir()
	nodeCerts, allocatorCerts, err := nodeapi.WriteCerts(filepath.Join(dir, "certs"))
	require.NoError(t, err)
	consul := toolchaintest.Consul(t)
	r := &rig{consul: consul, config: driver.Config{
		StateDir: filepath.Join(dir, "state"), Store: filepath.Join(dir, "store"), Spares: 1,
		Listen: "127.0.0.1:" + strconv.Itoa(toolchaintest.Ports(t, 1)), TLS: driver.TLSConfig(nodeCerts),
		Sentry: toolchaintest.Binary(t, "paddock-sentry"), Agent: filepath.Join(toolchaintest.Binaries(t, "paddock-guest"), "paddock-guest"),
		Consul: driver.ConsulConfig{Address: consul.Addr},
	}}

	blobs, err := store.Open(ctx, r.config.Store)
	require.NoError(t, err)
	r.digest, err = image.ImportTar(ctx, blobs, bytes.NewReader(make([]byte, 1024)), image.Manifest{})
	require.NoError(t, err)
	require.NoError(t, blobs.Close())
	r.ledger, err = ledger.Open(ledger.Config(r.config.Consul))
	require.NoError(t, err)
	require.NoError(t, r.ledger.Templates.SetDigest(ctx, api.DefaultTenant, "base", r.digest))

	r.node, err = driver.Open(r.config, hclog.NewNullLogger())
	require.NoError(t, err)
	t.Cleanup(func() {
		if r.node != nil {
			assert.NoError(t, r.node.Close())
		}
		assert.NoError(t, driver.Purge(context.Background(), r.config))
	})

	nodeTLS, err := allocatorCerts.Client()
	require.NoError(t, err)
	r.direct = nodeapi.NewClient(r.config.Listen, nodeTLS)
	t.Cleanup(r.direct.Close)
	token := "pdk_" + strings.Repeat("0", 40)
	config := allocator.DefaultConfig()
	config.Ledger, config.NodeTLS, config.Token = r.ledger, nodeTLS, token
	for _, change := range changes {
		change(&config)
	}
	a, err := allocator.New(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(a.Close)
	server := httptest.NewServer(a)
	t.Cleanup(server.Close)
	r.api, err = api.NewClient(api.Config{Addr: server.URL, Token: token})
	require.NoError(t, err)
	r.once, err = api.NewClient(api.Config{Addr: server.URL, Token: token, RetryFor: -1})
	require.NoError(t, err)
	return r
}

func (r *rig) restart(t *testing.T) {
	t.Helper()
	require.NoError(t, r.node.Close())
	var err error
	r.node, err = driver.Open(r.config, hclog.NewNullLogger())
	require.NoError(t, err)
}

func slotSpec(t *testing.T, index int) driver.TaskSpec {
	dir := t.TempDir()
	require.NoError(t, os.MkdirAll(filepath.Join(dir, "alloc", "logs"), 0o755))
	return driver.TaskSpec{
		ID: fmt.Sprintf("alloc%d/slot/0", index), Name: "slot", AllocDir: dir, JobID: "job", Namespace: "default", NodeName: "node",
		Env: map[string]string{"NOMAD_ALLOC_INDEX": strconv.Itoa(index)}, CPUMHz: 100, MemoryMB: 128,
		Config: driver.TaskConfig{Pool: api.DefaultPool},
	}
}

// addSlots gives an empty pool slots, and returns the ids of their tasks.
func (r *rig) addSlots(t *testing.T, count int, changes ...func(*driver.TaskSpec)) []string {
	tasks := r.startSlots(t, count, changes...)
	r.awaitLeased(t, count, 0)
	return tasks
}

// startSlots does not wait for the slots to be offered, since a call that waits may take one at once.
func (r *rig) startSlots(t *testing.T, count int, changes ...func(*driver.TaskSpec)) (tasks []string) {
	for i := range count {
		spec := slotSpec(t, i)
		spec.ID += "/" + api.NewID()
		for _, change := range changes {
			change(&spec)
		}
		_, err := r.node.Start(t.Context(), spec)
		require.NoError(t, err)
		tasks = append(tasks, spec.ID)
	}
	return tasks
}

// stop does to tasks, all at once, what Nomad does.
func (r *rig) stop(t *testing.T, grace time.Duration, tasks ...string) {
	var stops sync.WaitGroup
	for _, id := range tasks {
		task, _ := r.node.Task(id)
		stops.Go(func() {
			assert.NoError(t, task.Stop(t.Context(), syscall.SIGTERM, grace))
			assert.NoError(t, r.node.Destroy(t.Context(), id))
		})
	}
	stops.Wait()
}

func (r *rig) view(t require.TestingT, id string) api.Lease {
	view, err := r.api.Lease(context.Background(), id)
	require.NoError(t, err)
	return view
}

func (r *rig) awaitLeased(t *testing.T, slots, leased int) {
	t.Helper()
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		pools, err := r.api.Pools(context.Background())
		require.NoError(t, err)
		require.Len(t, pools, 1)
		require.Equal(t, [2]int{slots, leased}, [2]int{pools[0].Slots, pools[0].Leased})
	}, 2*time.Minute, 20*time.Millisecond)
}
