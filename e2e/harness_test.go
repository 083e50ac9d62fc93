package e2e_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/apitest"
	"github.com/paddock-rl/paddock/internal/devcluster"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

const (
	// patience bounds every wait for something that must happen. It is no measure of speed.
	patience    = 2 * time.Minute
	sharedSlots = 5
)

// cluster is a running cluster with a client for it.
type cluster struct {
	*devcluster.Cluster
	API *api.Client
	// Bin holds paddock, paddock-guest, paddock-init and nomad-driver-paddock.
	Bin string

	breaches breaches
}

// breaches collects the requests and replies that the OpenAPI document does not allow.
type breaches struct {
	mu    sync.Mutex
	found []string
}

func (b *breaches) Errorf(format string, args ...any) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.found = append(b.found, fmt.Sprintf(format, args...))
}

func (b *breaches) take() (found []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	found, b.found = b.found, nil
	return found
}

var common struct {
	once    sync.Once
	cluster *cluster
	err     error
}

func TestMain(m *testing.M) {
	code := m.Run()
	if common.cluster != nil {
		if err := common.cluster.remove(); err != nil {
			fmt.Fprintln(os.Stderr, "stopping the shared cluster:", err)
			code = 1
		}
	}
	os.Exit(code)
}

// shared returns the cluster that most tests use, one after another. A test leaves it as it found it:
// every part running, and no lease or job of its own.
func shared(t *testing.T) *cluster {
	t.Helper()
	bin := binaries(t)
	common.once.Do(func() { common.cluster, common.err = start(devcluster.Config{BinDir: bin, Slots: sharedSlots}) })
	require.NoError(t, common.err)
	common.cluster.explainFailure(t)
	return common.cluster
}

// private starts a cluster for this test alone, which can therefore be parallel.
func private(t *testing.T, config devcluster.Config) *cluster {
	t.Helper()
	config.BinDir = binaries(t)
	c, err := start(config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, c.remove()) })
	c.explainFailure(t)
	return c
}

func binaries(t *testing.T) string {
	t.Helper()
	return toolchaintest.Binaries(t, "paddock", "paddock-guest", "paddock-init", "paddock-sentry", "nomad-driver-paddock")
}

func start(config devcluster.Config) (_ *cluster, err error) {
	if config.Dir, err = os.MkdirTemp("", "paddock-e2e-"); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	c := &cluster{Bin: config.BinDir}
	if c.Cluster, err = devcluster.Start(ctx, config); err != nil {
		return nil, errors.Join(err, os.RemoveAll(config.Dir))
	}
	if c.API, err = c.clientOf(c.Addr); err != nil {
		return nil, errors.Join(err, c.remove())
	}
	return c, nil
}

func (c *cluster) clientOf(addr string) (*api.Client, error) {
	return api.NewClient(api.Config{Addr: addr, Token: c.Token, HTTPClient: &http.Client{Transport: apitest.Transport(&c.breaches, nil)}})
}

func (c *cluster) remove() error {
	if err := c.Stop(); err != nil {
		return err
	}
	return os.RemoveAll(c.Dir)
}

func (c *cluster) explainFailure(t *testing.T) {
	t.Cleanup(func() {
		assert.Empty(t, c.breaches.take(), "calls that break api/openapi.yaml")
		if t.Failed() {
			t.Logf("the allocator's log ends:\n%s\nthe first node's log ends:\n%s", c.Allocator.Tail(), c.Nodes[0].Tail())
		}
	})
}

// command prepares a program from the cluster's PATH (paddock, nomad, consul, vault) with its environment.
func (c *cluster) command(t *testing.T, name string, args ...string) *exec.Cmd {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	t.Cleanup(cancel)
	env := c.Env()
	for _, entry := range env {
		if dirs, ok := strings.CutPrefix(entry, "PATH="); ok {
			for _, dir := range filepath.SplitList(dirs) {
				if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil && !filepath.IsAbs(name) {
					name = path
				}
			}
		}
	}
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Env = append(os.Environ(), env...)
	return cmd
}

// output is what a program printed, and how it ended.
type output struct {
	Stdout, Stderr string
	Code           int
}

// try runs a program to its end, whatever its exit code.
func (c *cluster) try(t *testing.T, name string, args ...string) output {
	t.Helper()
	return finish(t, c.command(t, name, args...))
}

func finish(t *testing.T, cmd *exec.Cmd) output {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		require.NoError(t, err)
	}
	return output{Stdout: stdout.String(), Stderr: stderr.String(), Code: cmd.ProcessState.ExitCode()}
}

// must runs a program that has to succeed, and returns its stdout.
func (c *cluster) must(t *testing.T, name string, args ...string) string {
	t.Helper()
	out := c.try(t, name, args...)
	require.Zero(t, out.Code, "%s %q:\n%s%s", name, args, out.Stdout, out.Stderr)
	return out.Stdout
}

// runJob registers a job from its text, and purges it when the test ends.
func (c *cluster) runJob(t *testing.T, id, spec string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "job.nomad.hcl")
	require.NoError(t, os.WriteFile(path, []byte(spec), 0o600))
	c.must(t, "nomad", "job", "run", "-detach", path)
	t.Cleanup(func() { c.try(t, "nomad", "job", "stop", "-detach", "-purge", id) })
}

// pool returns the named pool, or the zero Pool if the allocator does not list it.
func (c *cluster) pool(t require.TestingT, name string) api.Pool {
	pools, err := c.API.Pools(context.Background())
	require.NoError(t, err)
	for _, pool := range pools {
		if pool.Name == name {
			return pool
		}
	}
	return api.Pool{}
}

// awaitIdle waits until the pool has that many slots, all of them free and warm.
func (c *cluster) awaitIdle(t *testing.T, name string, slots int) {
	t.Helper()
	eventually(t, func(t *assert.CollectT) {
		pool := c.pool(t, name)
		require.Equal(t, [3]int{slots, slots, 0}, [3]int{pool.Slots, pool.Warm, pool.Leased}, "slots, warm, leased")
	})
}

// eventually repeats check until it passes.
func eventually(t *testing.T, check func(*assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, check, patience, 50*time.Millisecond)
}

// sandbox is a lease with the client that holds it.
type sandbox struct {
	api.Lease
	API *api.Client
}

// lease takes a lease, and releases it when the test ends.
func (c *cluster) lease(t *testing.T, req api.LeaseRequest) sandbox {
	t.Helper()
	lease, err := c.API.CreateLease(t.Context(), req)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, c.API.Release(context.Background(), lease.ID)) })
	return sandbox{Lease: lease, API: c.API}
}

func script(command string) api.ExecRequest {
	return api.ExecRequest{Program: api.Program{Command: command}}
}

// exec runs a command that has to give a result.
func (s sandbox) exec(t *testing.T, req api.ExecRequest) api.ExecResult {
	t.Helper()
	result, err := s.API.Exec(t.Context(), s.ID, req)
	require.NoError(t, err)
	return result
}

// sh runs a script that has to succeed, and returns its stdout.
func (s sandbox) sh(t *testing.T, command string) string {
	t.Helper()
	result := s.exec(t, script(command))
	require.Equal(t, new(0), result.ExitCode, "%s: %+v", command, result)
	return result.Stdout
}

// view reads the lease again.
func (s sandbox) view(t require.TestingT) api.Lease {
	lease, err := s.API.Lease(context.Background(), s.ID)
	require.NoError(t, err)
	return lease
}

func (s sandbox) reset(t *testing.T) api.Lease {
	t.Helper()
	lease, err := s.API.Reset(t.Context(), s.ID, api.ResetRequest{})
	require.NoError(t, err)
	return lease
}

// refusal returns the API's error in err, which must have that code.
func refusal(t *testing.T, err error, code api.Code) *api.Error {
	t.Helper()
	refused, ok := errors.AsType[*api.Error](err)
	require.True(t, ok, "wanted %s, got %v", code, err)
	require.Equal(t, code, refused.Code, refused.Message)
	return refused
}
