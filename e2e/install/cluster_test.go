package install_test

import (
	"crypto/rand"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

// cluster has the machines of the Vagrantfile.
type cluster struct {
	*site
	server, gpu *machine
	cpus        []*machine
	admin       shell
	api         *api.Client
	nomad       caller
}

func newCluster(t *testing.T) *cluster {
	s := newSite(t)
	c := &cluster{site: s, server: s.add(t, "server"), cpus: []*machine{s.add(t, "cpu-1"), s.add(t, "cpu-2")}, gpu: s.add(t, "gpu-1")}
	c.admin = c.server.admin()
	require.NoError(t, c.server.provision(t, "server", "--name", "server", "--store", s.store,
		"--node", "cpu-1", "--node", "cpu-2", "--node=gpu-1", "--tenant", "red"))

	var machines errgroup.Group
	for _, m := range c.cpus {
		// The test's own HTTPS server has a private address.
		machines.Go(func() error { return m.provision(t, "cpu", "--join", c.server.joinFile(m.Name), "--allow-private") })
	}
	machines.Go(func() error { return c.gpu.provision(t, "gpu", "--join", c.server.joinFile("gpu-1")) })
	root := smallRoot(t)
	require.NoError(t, machines.Wait())

	addr := c.admin.variable(t, "PADDOCK_ADDR")
	require.True(t, strings.HasPrefix(addr, "https://"), addr)
	var err error
	c.api, err = api.NewClient(api.Config{Addr: addr, Token: c.admin.variable(t, "PADDOCK_TOKEN"), HTTPClient: c.server.caller(t, "", "").HTTP})
	require.NoError(t, err)
	c.nomad = c.server.caller(t, c.admin.variable(t, "NOMAD_ADDR"), c.admin.variable(t, "NOMAD_TOKEN"))
	eventually(t, func() error { return c.server.caller(t, addr, "").get(t, "/healthz", nil) })
	c.admin.must(t, "paddock", "template", "build", "base", "--image", "rootfs:"+root)
	eventually(t, func() error {
		nodes := c.nodes(t)
		for _, n := range nodes {
			if driver := n.Drivers["paddock"]; n.Status != nomad.NodeStatusReady || driver == nil || !driver.Healthy {
				return fmt.Errorf("%s is %s, with the driver %+v", n.Name, n.Status, driver)
			}
		}
		return expect(len(nodes) == 3, "%d nodes have joined", len(nodes))
	})
	return c
}

// smallRoot copies a shell and a few programs from the base root, all of which would be slow to import.
func smallRoot(t *testing.T) string {
	base, err := toolchain.BaseRoot(t.Context())
	require.NoError(t, err)
	root := t.TempDir()
	require.NoError(t, os.Chmod(root, 0o755))
	out, err := exec.CommandContext(t.Context(), "sh", "-ec", `cd "$1"
		programs=$(printf '/bin/%s ' sh cat curl mkdir rm sleep)
		for file in $programs $(chroot . ldd $programs | grep -o '/[^ :]* ' | sort -u) /etc/passwd; do
			mkdir -p "$2${file%/*}"
			chroot . cat "$file" >"$2$file"
			chmod 755 "$2$file"
		done
		mkdir -m 1777 "$2/tmp" "$2/root"`, "sh", base, root).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return root
}

func (c *cluster) nodes(t *testing.T) map[string]nomad.NodeListStub {
	t.Helper()
	var list []nomad.NodeListStub
	require.NoError(t, c.nomad.get(t, "/v1/nodes", &list))
	nodes := map[string]nomad.NodeListStub{}
	for _, n := range list {
		nodes[n.Name] = n
	}
	return nodes
}

func (c *cluster) awaitPool(t *testing.T, name string, ready func(api.Pool) bool) {
	t.Helper()
	eventually(t, func() error {
		pools, err := c.api.Pools(t.Context())
		found := slices.ContainsFunc(pools, func(p api.Pool) bool { return p.Name == name && ready(p) })
		return errors.Join(err, expect(found, "the pools are %+v", pools))
	})
}

func (c *cluster) sh(t *testing.T, lease, command string) string {
	t.Helper()
	result, err := c.api.Exec(t.Context(), lease, api.ExecRequest{Program: api.Program{Command: command}})
	require.NoError(t, err)
	require.Equal(t, new(0), result.ExitCode, result.Stderr)
	return result.Stdout
}

func TestOneServerAndThreeNodes(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	c.admin.must(t, "nomad", "job", "run", "-detach", "jobs/pool.nomad.hcl")
	c.awaitPool(t, "py", func(p api.Pool) bool { return p.Warm > 0 })

	t.Run("no machine has a way out", func(t *testing.T) {
		for _, m := range c.machines {
			routes, err := m.try(t, "ip", "route")
			require.NoError(t, err)
			require.Regexp(t, "^"+regexp.QuoteMeta(c.Prefix.String())+" [^\n]*\n$", routes)
		}
	})
	t.Run("a rollout over TLS", c.testRollout)
	t.Run("a secret from Vault", c.testSecret)
	t.Run("a second run changes no token", func(t *testing.T) {
		before, tenant := c.server.tokensOf(t, "cpu-1"), readFile(t, c.tenant().envFile)
		require.NoError(t, c.server.provision(t, "server", "--name", "server", "--store", c.store, "--node", "cpu-1"))
		require.Equal(t, before, c.server.tokensOf(t, "cpu-1"))
		require.Equal(t, tenant, readFile(t, c.tenant().envFile))
		require.NoError(t, c.cpus[0].provision(t, "cpu", "--join", c.server.joinFile("cpu-1"), "--allow-private"))
	})
	t.Run("snapshots and a pause", c.testSnapshots)
	t.Run("a tenant's pool grows from nothing and shrinks to it", c.testScaling)
	t.Run("a drain moves a lease", c.testDrain)
	t.Run("pools stay off the GPU node", func(t *testing.T) {
		require.Equal(t, "gpu", c.nodes(t)["gpu-1"].NodeClass)
		var allocs []nomad.AllocationListStub
		require.NoError(t, c.nomad.get(t, "/v1/allocations?namespace=*", &allocs))
		require.Greater(t, len(allocs), 2)
		for _, alloc := range allocs {
			require.Contains(t, []string{"cpu-1", "cpu-2"}, alloc.NodeName)
		}
	})
	t.Run("the scheduler oversubscribes and preempts", func(t *testing.T) {
		var reply nomad.SchedulerConfigurationResponse
		require.NoError(t, c.nomad.get(t, "/v1/operator/scheduler/configuration", &reply))
		require.True(t, reply.SchedulerConfig.MemoryOversubscriptionEnabled)
		require.True(t, reply.SchedulerConfig.PreemptionConfig.ServiceSchedulerEnabled)
	})
	t.Run("nothing of ours was denied", func(t *testing.T) {
		for _, m := range c.machines {
			for name, text := range m.logs() {
				assert.NotRegexp(t, `(?i)(paddock|allocator)[^\n]*permission denied|blocked by ACLs`, afterBootstrap(m, name, text), "%s on %s", name, m.Name)
			}
		}
	})
	t.Run("anonymous callers", c.testAnonymous)
	t.Run("a node's tokens", c.testNodeTokens)
	t.Run("an allocator's tokens", c.testAllocatorTokens)
	t.Run("a tenant's token", c.testTenantToken)
	t.Run("a revoked machine", c.testRevoke)
}

// afterBootstrap leaves out the log of the first server's Consul, which starts before its token exists.
func afterBootstrap(m *machine, name, text string) string {
	if m.Name == "server" && name == "paddock-consul.log" {
		return ""
	}
	return text
}

func (c *cluster) testRollout(t *testing.T) {
	tasks, results := filepath.Join(t.TempDir(), "tasks.jsonl"), filepath.Join(t.TempDir(), "results.jsonl")
	require.NoError(t, os.WriteFile(tasks, []byte(`
		{"id": "right", "steps": ["echo 4 >/tmp/answer"], "verify": "[ $(cat /tmp/answer) = 4 ]"}
		{"id": "wrong", "steps": ["echo 5 >/tmp/answer"], "verify": "[ $(cat /tmp/answer) = 4 ]"}`), 0o600))
	c.admin.must(t, "paddock", "rollout", tasks, "--pool", "py", "--parallel", "2", "--samples", "2", "--out", results)
	var rewards []string
	for line := range strings.Lines(string(readFile(t, results))) {
		var result struct {
			ID, Status string
			Reward     float64
		}
		require.NoError(t, json.Unmarshal([]byte(line), &result))
		rewards = append(rewards, fmt.Sprint(result.ID, " ", result.Status, " ", result.Reward))
	}
	require.ElementsMatch(t, []string{"right ok 1", "right ok 1", "wrong ok 0", "wrong ok 0"}, rewards)

	_, err := c.admin.try(t, "env", "-u", "PADDOCK_CA_FILE", "paddock", "pool", "list")
	require.ErrorContains(t, err, "unknown authority")
}

func (c *cluster) testSecret(t *testing.T) {
	value := rand.Text()
	upstream := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header.Get("Authorization") == "Bearer "+value)
	}))
	require.NoError(t, upstream.Listener.Close())
	var err error
	upstream.Listener, err = new(net.ListenConfig).Listen(t.Context(), "tcp", c.HostAddr.String()+":0")
	require.NoError(t, err)
	upstream.StartTLS()
	defer upstream.Close()
	caFile := filepath.Join(t.TempDir(), "ca.pem")
	require.NoError(t, os.WriteFile(caFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: upstream.Certificate().Raw}), 0o600))
	// That certificate has this name, which the job's resolve leads to the server above.
	host := fmt.Sprintf("example.com:%d", upstream.Listener.Addr().(*net.TCPAddr).Port)

	c.admin.must(t, "vault", "kv", "put", "secret/default/online/api", "token="+value)
	c.admin.must(t, "nomad", "job", "run", "-detach", "-var=slots=1", "-var=api_host="+host, "-var=ca_file="+caFile,
		fmt.Sprintf(`-var=resolve=["example.com=%s"]`, c.HostAddr), "jobs/pool-egress.nomad.hcl")
	c.awaitPool(t, "online", func(p api.Pool) bool { return p.Warm > 0 })
	lease, err := c.api.CreateLease(t.Context(), api.LeaseRequest{Pool: "online"})
	require.NoError(t, err)
	require.NotContains(t, c.sh(t, lease.ID, "echo $API_TOKEN"), value)
	require.Equal(t, "true", c.sh(t, lease.ID, `curl -sS -H "Authorization: Bearer $API_TOKEN" https://`+host))
	require.NoError(t, c.api.Release(t.Context(), lease.ID))
}

// testSnapshots has a node write each kind of record that it may.
func (c *cluster) testSnapshots(t *testing.T) {
	lease, err := c.api.CreateLease(t.Context(), api.LeaseRequest{Pool: "py"})
	require.NoError(t, err)
	c.sh(t, lease.ID, "echo kept >/tmp/note")
	c.admin.must(t, "paddock", "snapshot", "create", lease.ID, "--name", "noted")
	_, err = c.api.Pause(t.Context(), lease.ID, api.PauseRequest{})
	require.NoError(t, err)
	_, err = c.api.Resume(t.Context(), lease.ID, api.ResumeRequest{})
	require.NoError(t, err)
	require.Equal(t, "kept\n", c.sh(t, lease.ID, "cat /tmp/note"))
	require.NoError(t, c.api.DeleteSnapshot(t.Context(), "noted"))
	require.NoError(t, c.api.Release(t.Context(), lease.ID))
}

func (c *cluster) testScaling(t *testing.T) {
	c.admin.must(t, "paddock", "tenant", "create", "red", "--template", "base", "--max-leases", "4")
	token := strings.TrimSpace(c.admin.must(t, "paddock", "token", "create", "red"))
	job := strings.ReplaceAll(string(readFile(t, filepath.Join(c.checkout, "jobs/pool.nomad.hcl"))), `"py"`, `"red"`)
	job = regexp.MustCompile(`shrink_delay *= *"\w+"`).ReplaceAllString(job, `shrink_delay = "1s"`)
	file := filepath.Join(t.TempDir(), "red.nomad.hcl")
	require.NoError(t, os.WriteFile(file, []byte(job), 0o600))
	red := c.tenant()
	red.must(t, "nomad", "job", "run", "-detach", "-var=slots=0", file)

	eventually(t, func() error {
		pools := red.must(t, "env", "PADDOCK_TOKEN="+token, "paddock", "pool", "list")
		return expect(strings.Contains(pools, "\nred "), "the tenant's pools are:\n%s", pools)
	})
	require.Equal(t, "hello\n", red.must(t, "env", "PADDOCK_TOKEN="+token, "paddock", "run", "--wait", "3m", "--", "sh", "-c", "echo hello"))
	eventually(t, func() error {
		var job nomad.Job
		require.NoError(t, c.nomad.get(t, "/v1/job/red?namespace=red", &job))
		return expect(*job.TaskGroups[0].Count == 0, "the pool has %d slots", *job.TaskGroups[0].Count)
	})
}

func (c *cluster) testDrain(t *testing.T) {
	lease, err := c.api.CreateLease(t.Context(), api.LeaseRequest{Pool: "py"})
	require.NoError(t, err)
	c.sh(t, lease.ID, "echo kept >/tmp/note")
	c.admin.must(t, "nomad", "node", "drain", "-enable", "-yes", "-detach", c.nodes(t)[lease.Node].ID)
	eventually(t, func() error {
		require.Equal(t, "kept\n", c.sh(t, lease.ID, "cat /tmp/note"))
		now, err := c.api.Lease(t.Context(), lease.ID)
		return errors.Join(err, expect(now.Node != "" && now.Node != lease.Node, "the lease is on %q", now.Node))
	})
	require.NoError(t, c.api.Release(t.Context(), lease.ID))
}
