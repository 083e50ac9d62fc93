package scaling_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	nomad "github.com/hashicorp/nomad/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/scaling"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

const serverConfig = `
data_dir                    = %q
bind_addr                   = "127.0.0.1"
disable_update_check        = true
disable_anonymous_signature = true
advertise { http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }
ports { http = %d, rpc = %d, serf = %d }
server { enabled = true, bootstrap_expect = 1 }
acl { enabled = true }
consul { address = %q, auto_advertise = false, server_auto_join = false, client_auto_join = false }
`

// startNomad starts a server with ACLs and no client. It returns a way to call it with a token, and its root token.
func startNomad(t *testing.T, consul string) (clientOf func(token string) *nomad.Client, root string) {
	path, err := toolchain.FromEnv().Get(t.Context(), "nomad")
	require.NoError(t, err)
	dir, port := t.TempDir(), toolchaintest.Ports(t, 3)
	config := filepath.Join(dir, "nomad.hcl")
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, serverConfig, dir, port, port+1, port+2, consul), 0o600))
	cmd := exec.CommandContext(t.Context(), path, "agent", "-config", config)
	cmd.Env, cmd.SysProcAttr = []string{"CHECKPOINT_DISABLE=1", "PATH=" + os.Getenv("PATH")}, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	clientOf = func(token string) *nomad.Client {
		client, err := nomad.NewClient(&nomad.Config{Address: fmt.Sprint("http://127.0.0.1:", port), SecretID: token})
		require.NoError(t, err)
		return client
	}
	eventually(t, func(t *assert.CollectT) {
		token, _, err := clientOf("").ACLTokens().Bootstrap(nil)
		require.NoError(t, err)
		root = token.SecretID
	})
	return clientOf, root
}

func eventually(t *testing.T, check func(*assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, check, 2*time.Minute, 50*time.Millisecond)
}

// fleet has no node. It calls beforeScale, once, between a controller's reading of a job and its scaling.
type fleet struct {
	waiting     atomic.Int64
	beforeScale atomic.Pointer[func()]
}

func (f *fleet) Load(string) scaling.Load { return scaling.Load{Waiting: int(f.waiting.Load())} }

func (f *fleet) CloseSlots(context.Context, nodeapi.Closure, map[string][]string) (map[string]bool, error) {
	if call := f.beforeScale.Swap(nil); call != nil {
		(*call)()
	}
	return nil, nil
}

const poolJob = `
job %q {
  namespace = %q
  constraint {
    attribute = "${node.class}"
    value     = "gpu"
  }
  group "slots" {
    count = 0
    scaling {
      min = 0
      max = 50
      %s
    }
    update { max_parallel = 0 }
    task "sandbox" {
      driver = "paddock"
      config {
        pool  = "py"
        vcpus = 4
      }
      resources {
        memory     = 256
        memory_max = 512
        device "nvidia/gpu" { count = 2 }
      }
    }
  }
}`

func TestPoolsAreFoundAndScaledWithTheLeastPrivilege(t *testing.T) {
	ctx, consul := t.Context(), toolchaintest.Consul(t)
	records, err := ledger.Open(ledger.Config{Address: consul.Addr})
	require.NoError(t, err)
	clientOf, rootToken := startNomad(t, consul.Addr)
	root := clientOf(rootToken)
	_, err = root.Namespaces().Register(&nomad.Namespace{Name: "team"}, nil)
	require.NoError(t, err)
	allow := func(capabilities string) {
		_, err := root.ACLPolicies().Upsert(&nomad.ACLPolicy{Name: "sizer", Rules: `namespace "*" { capabilities = [` + capabilities + `] }`}, nil)
		require.NoError(t, err)
	}
	allow(`"list-jobs", "read-job"`)
	token, _, err := root.ACLTokens().Create(&nomad.ACLToken{Type: "client", Policies: []string{"sizer"}}, nil)
	require.NoError(t, err)

	f := new(fleet)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		scaling.Run(ctx, scaling.Config{Nomad: clientOf(token.SecretID), Ledger: records, Fleet: f, Logger: hclog.New(&hclog.LoggerOptions{Output: t.Output()})})
	})
	run := func(id, namespace, block string) {
		job, err := root.Jobs().ParseHCL(fmt.Sprintf(poolJob, id, namespace, block), true)
		if assert.NoError(t, err) {
			_, _, err = root.Jobs().Register(job, &nomad.WriteOptions{Namespace: namespace})
			assert.NoError(t, err)
		}
	}
	await := func(tenant string, desired int, blocked string) (pool ledger.Elastic) {
		t.Helper()
		eventually(t, func(t *assert.CollectT) {
			pools, _, err := records.Pools.ListElastic(ctx, 0)
			require.NoError(t, err)
			require.Len(t, pools, 1)
			pool = pools[0]
			require.Equal(t, []any{tenant, desired}, []any{pool.Tenant, pool.Scaling.Desired})
			require.Regexp(t, blocked, pool.Scaling.Blocked)
		})
		return pool
	}

	run("job", "team", "")
	require.Equal(t, ledger.Elastic{
		Version: ledger.Version, Tenant: "team", Name: "py", Job: "job", Template: "base", NodeClass: "gpu", GPUs: 2,
		Shape: api.Shape{Runtime: "gvisor", VCPUs: 4, MemoryMB: 512, DiskMB: 4096, Processes: 256}, Scaling: api.PoolScaling{Max: 50},
	}, await("team", 0, "^$"))
	require.ErrorIs(t, records.Pools.Claim(ctx, "py", "default", "rival", "node"), ledger.ErrPoolTaken, "a pool with no slot keeps its name")
	run("rival", "default", "")

	f.waiting.Store(3)
	await("team", 0, "needs scale-job")

	// An operator's change that comes between the reading and the scaling stands.
	edit := func() {
		allow(`"list-jobs", "read-job", "scale-job"`)
		run("job", "team", "policy { wram = 1 }")
	}
	f.beforeScale.Store(&edit)
	await("team", 0, `policy .* is invalid: there is no setting "wram"`)

	run("job", "team", `policy { shrink_delay = "1s" }`)
	await("team", 3, "^Nomad cannot place 3 of 3 slots: no node is ready")
	f.waiting.Store(0)
	await("team", 0, "^$")
	rival, _, err := root.Jobs().Info("rival", nil)
	require.NoError(t, err)
	require.Zero(t, *rival.Version, "a job that does not have the name is left alone")

	_, _, err = root.Jobs().Deregister("job", false, &nomad.WriteOptions{Namespace: "team"})
	require.NoError(t, err)
	await("default", 0, "^$")
	claims, err := records.Pools.List(ctx)
	require.NoError(t, err)
	require.Equal(t, "default", claims[0].Namespace, "the last tenant no longer has the name")
	run("rival", "default", "enabled = false")
	eventually(t, func(t *assert.CollectT) {
		pools, _, err := records.Pools.ListElastic(ctx, 0)
		require.NoError(t, err)
		require.Empty(t, pools)
	})
}
