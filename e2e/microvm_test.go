package e2e_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// Emulation makes every process dear, so these tests start few, and share a cluster and a pool.

const (
	vmPool, vmSlots = "vm", 3
	// onLinux looks for a file that gVisor's kernel does not have.
	onLinux = "test -e /proc/interrupts"
)

func inVM(req api.LeaseRequest) api.LeaseRequest {
	req.Pool = vmPool
	return req
}

// microVMs lists the QEMU processes that a driver has started.
func microVMs(driver int) []int {
	return slices.DeleteFunc(descendants(driver), func(pid int) bool {
		return !strings.Contains(procText(pid, "comm"), "qemu")
	})
}

// awaitBooted is awaitIdle for a pool that may first have to make a disk, and boot under emulation on a busy host.
func (c *cluster) awaitBooted(t *testing.T, pool string, slots int) {
	t.Helper()
	require.EventuallyWithT(t, func(t *assert.CollectT) { require.Equal(t, slots, c.pool(t, pool).Warm) }, 5*patience, 250*time.Millisecond)
}

func TestMicroVMs(t *testing.T) {
	t.Parallel()
	toolchaintest.QEMU(t)
	toolchaintest.Kernel(t)
	c, ctx := private(t, devcluster.Config{Slots: 1, Spares: 1}), t.Context()
	require.NoError(t, c.NoMicroVMs)
	driver := pluginPID(t, c)
	eventually(t, func(t *assert.CollectT) { require.Empty(t, microVMs(driver), "QEMU runs for more than its check") })

	c.runJobFile(t, "pool-microvm.nomad.hcl", vmPool, "-detach", "-var", fmt.Sprint("slots=", vmSlots))
	c.awaitBooted(t, vmPool, vmSlots)
	require.Equal(t, "qemu", c.pool(t, vmPool).Runtime)
	require.GreaterOrEqual(t, len(microVMs(driver)), vmSlots)

	t.Run("the node names its accelerator", func(t *testing.T) {
		nodes := c.nomadAPI(t).Nodes()
		list, _, err := nodes.List(nil)
		require.NoError(t, err)
		node, _, err := nodes.Info(list[0].ID, nil)
		require.NoError(t, err)
		const key = "driver.paddock.runtime.qemu"
		require.Equal(t, "true", node.Attributes[key])
		require.Regexp(t, `\d+\.\d+`, node.Attributes[key+".version"])
		accelerator := node.Attributes[key+".accelerator"]
		require.Contains(t, []string{"kvm", "emulation"}, accelerator)
		require.Equal(t, accelerator == "emulation", strings.Contains(node.Drivers["paddock"].HealthDescription, "no security boundary"))
	})

	t.Run("lease and reset, beside a gVisor pool of the same template", func(t *testing.T) {
		s, other := c.lease(t, inVM(api.LeaseRequest{})), c.lease(t, api.LeaseRequest{})
		require.Equal(t, s.TemplateDigest, other.TemplateDigest)
		const kind = onLinux + " && echo vm || echo gvisor"
		for range 2 {
			s.write(t, "/mine", "text")
			require.Equal(t, "textvm\n", s.sh(t, "cat /mine; "+kind))
			require.Equal(t, "gvisor\n", other.sh(t, "test ! -e /mine && { "+kind+"; }"))
			s.reset(t)
			other.reset(t)
			s.sh(t, "test ! -e /mine")
		}
	})

	t.Run("a snapshot is refused by the other runtime", func(t *testing.T) {
		vm, gvisor := c.lease(t, inVM(api.LeaseRequest{})), c.lease(t, api.LeaseRequest{})
		for _, pair := range [][2]sandbox{{vm, gvisor}, {gvisor, vm}} {
			from, into := pair[0], pair[1]
			snapshot := from.snapshot(t, api.SnapshotRequest{Async: true})
			_, leaseErr := c.API.CreateLease(ctx, api.LeaseRequest{Pool: into.Pool, Snapshot: snapshot.ID})
			_, resetErr := c.API.Reset(ctx, into.ID, api.ResetRequest{Snapshot: snapshot.ID})
			for _, err := range []error{leaseErr, resetErr} {
				message := refusal(t, err, api.CodeUnsatisfiable).Message
				require.Contains(t, message, "qemu")
				require.Contains(t, message, "gvisor")
			}
		}
	})

	t.Run("fork and pause", func(t *testing.T) {
		s := c.lease(t, inVM(api.LeaseRequest{}))
		running := s.begin(t, "long")
		children := s.fork(t, 2)
		random := map[string]bool{}
		for _, child := range children {
			random[child.sh(t, "test -e /began -a ! -e /child && : >/child && head -c 16 /dev/urandom | base64")] = true
		}
		require.Len(t, random, len(children))
		for _, child := range children {
			require.NoError(t, c.API.Release(ctx, child.ID))
		}

		s.pause(t)
		_, err := running()
		refusal(t, err, api.CodeConflict)
		require.Zero(t, c.pool(t, vmPool).Leased)
		_, err = c.API.Resume(ctx, s.ID, api.ResumeRequest{Pool: api.DefaultPool})
		refusal(t, err, api.CodeUnsatisfiable)
		s.resume(t)
		s.sh(t, "test ! -e /child && : >/go")
		result, err := c.API.ExecResult(ctx, s.ID, "long")
		require.NoError(t, err)
		require.Equal(t, "before\nafter\n", result.Stdout)
		require.Empty(t, s.view(t).Disturbed)
	})

	t.Run("grades", func(t *testing.T) { gradeInMicroVMs(t, c) })

	t.Run("a port wakes a lease from standby", func(t *testing.T) {
		s := c.lease(t, inVM(api.LeaseRequest{StandbyAfterSeconds: api.Seconds(0)}))
		s.sh(t, `perl -MSocket -e 'socket S, AF_INET, SOCK_STREAM, 0; bind S, sockaddr_in 8000, INADDR_LOOPBACK or die; listen S, 1; exit if fork;
			while (accept C, S) { 1 while <C> =~ /\S/; print C "HTTP/1.1 200 OK\r\n\r\nfrom the guest"; close C }' >/dev/null 2>&1`)
		eventually(t, func(t *assert.CollectT) { require.True(t, s.view(t).Standby) })
		status, body := c.call(t, http.MethodGet, "/v1/leases/"+s.ID+"/ports/8000/", "")
		require.Equal(t, []any{http.StatusOK, "from the guest"}, []any{status, body})
	})

	t.Run("a kernel panic fails the lease with its reason", func(t *testing.T) {
		s := c.lease(t, inVM(api.LeaseRequest{}))
		_, err := c.API.Exec(ctx, s.ID, script("echo c >/proc/sysrq-trigger; sleep 900"))
		failure := refusal(t, err, api.CodeSandboxFailed)
		require.Equal(t, api.FaultGuest, failure.Fault)
		require.Contains(t, failure.Message, "panicked")
		s.reset(t)
		s.sh(t, ":")
	})

	t.Run("a volume passes between runtimes, and a lease outlives the driver", func(t *testing.T) {
		s := c.lease(t, inVM(mounting("work", false)))
		s.sh(t, "echo one >/data/log")
		running := s.begin(t, "long")
		require.NoError(t, syscall.Kill(driver, syscall.SIGKILL))
		s.sh(t, "echo two >>/data/log; : >/go")
		result, err := running()
		require.NoError(t, err)
		require.Equal(t, "before\nafter\n", result.Stdout)
		require.Empty(t, result.Disturbed)

		s.pause(t)
		s.resume(t)
		s.sh(t, "echo three >>/data/log")
		require.NoError(t, c.API.Release(ctx, s.ID))
		require.Equal(t, "one\ntwo\nthree\n", c.lease(t, mounting("work", true)).read(t, "/data/log"))
	})

	c.must(t, "nomad", "job", "stop", "-detach", "-purge", vmPool)

	t.Run("secret", func(t *testing.T) {
		const pool, path = "secrets", "secret/data/default/testmicrovms-secret/api"
		u := newUpstream(t)
		token := c.newSecret(t, path)
		c.runTask(t, "service", carelessTask+fmt.Sprintf("config {\npool = %q\nruntime = \"qemu\"\nvcpus = 1\n%s}", pool, u.blocks([3]string{"API_TOKEN", path, "token"})))
		c.awaitBooted(t, pool, 1)
		s := c.lease(t, api.LeaseRequest{Pool: pool})
		reply := s.sh(t, fmt.Sprintf("%s | tee /reply; curl -s %s; echo \" exit $?\"", u.bearer("API_TOKEN"), u.Plain))
		masked := "got [Bearer " + strings.Repeat("*", len(token)) + "]"
		require.Equal(t, fmt.Sprintf("%s exit %d\n", masked, curlNoSuchHost), reply)
		require.Equal(t, []string{"Bearer " + token}, u.take())

		// A snapshot has all of the guest's memory and disk. What must be found shows that the search sees into it.
		s.snapshot(t, api.SnapshotRequest{Async: true})
		found := newSearch(token, masked, egress.Placeholder("API_TOKEN"))
		found.tree(t, "snapshot", c.Nodes[0].StateDir+"/snapshots")
		require.True(t, found.has("snapshot", masked) && found.has("snapshot", egress.Placeholder("API_TOKEN")))
		require.Empty(t, found.found[token])
	})

	t.Run("batch", func(t *testing.T) {
		a := c.runTask(t, "batch", `config {
  runtime = "qemu"
  vcpus   = 1
  command = "sh"
  args    = ["-c", "`+onLinux+` && cat /local/in && ! echo >/alloc/logs/x; exit 7"]
}
template {
  data        = "from the job"
  destination = "local/in"
}`)
		require.Equal(t, 7, a.exit(t).ExitCode, a.history(t))
		require.Equal(t, "from the job", a.stdout(t))
	})
}
