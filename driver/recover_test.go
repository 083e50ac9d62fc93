package driver_test

import (
	"encoding/pem"
	"errors"
	"io"
	"net/http/httptest"
	"os"
	"path/filepath"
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
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// sandboxRecords matches the files in which gVisor's runtime describes its sandboxes.
const sandboxRecords = "gvisor/*/sandboxes/*/record.json"

// unreadable puts a link to itself in the place of path. Not even root can open that.
func unreadable(t *testing.T, path string) (mend func()) {
	aside := filepath.Join(t.TempDir(), "aside")
	require.NoError(t, os.Rename(path, aside))
	require.NoError(t, os.Symlink(filepath.Base(path), path))
	return sync.OnceFunc(func() { assert.NoError(t, errors.Join(os.Remove(path), os.Rename(aside, path))) })
}

func (r *rig) stateFiles(t require.TestingT, pattern string) []string {
	paths, err := filepath.Glob(filepath.Join(r.config.StateDir, pattern))
	require.NoError(t, err)
	require.NotEmpty(t, paths, pattern)
	return paths
}

func (r *rig) shutDown(t *testing.T) {
	require.NoError(t, r.node.Close())
	r.node = nil
}

func (r *rig) startUp(t *testing.T, logger hclog.Logger) {
	var err error
	r.node, err = driver.Open(r.config, logger)
	require.NoError(t, err)
}

// requireSound waits for the node to serve a lease from rig.lease, with its file.
func (r *rig) requireSound(t *testing.T, id string) {
	t.Helper()
	body, err := r.api.ReadFile(t.Context(), id, "/file")
	require.NoError(t, err)
	defer body.Close()
	text, err := io.ReadAll(body)
	require.NoError(t, err)
	require.Equal(t, id, string(text))
}

// logHook is a log's output that calls a function for each line.
type logHook func(line string)

func (h logHook) Write(line []byte) (int, error) {
	h(string(line))
	return len(line), nil
}

func TestARestartDropsOnlyWhatIsDamaged(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.config.Egress.AllowPrivate = true
	r.restart(t)
	upstream := httptest.NewTLSServer(nil)
	upstream.Close()
	caFile := filepath.Join(t.TempDir(), "ca.pem")
	require.NoError(t, os.WriteFile(caFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: upstream.Certificate().Raw}), 0o600))
	var allocDir string
	r.addSlots(t, 1, func(spec *driver.TaskSpec) {
		spec.Config.Egress.CAFile = caFile
		allocDir = spec.AllocDir
	})
	id := r.lease(t, api.LeaseRequest{})
	_, err := r.api.Exec(t.Context(), id, api.ExecRequest{Program: missing})
	require.NoError(t, err)

	t.Run("a record that cannot be read for now stops the driver", func(t *testing.T) {
		r.shutDown(t)
		require.NoError(t, os.WriteFile(filepath.Join(r.config.StateDir, "closures.json"), []byte(`{"version":1,"state":[]}`), 0o600))
		for _, pattern := range []string{"node.json", "closures.json", "tasks/*", "leases/*/lease.json", "leases/*/*.start"} {
			mend := unreadable(t, r.stateFiles(t, pattern)[0])
			r.node, err = driver.Open(r.config, hclog.NewNullLogger())
			require.ErrorIs(t, err, syscall.ELOOP, pattern)
			mend()
		}
		r.startUp(t, hclog.NewNullLogger())
		r.requireSound(t, id)
	})

	t.Run("a slot goes on without its log and its roots", func(t *testing.T) {
		logs := filepath.Join(allocDir, "alloc", "logs")
		defer unreadable(t, logs)()
		defer unreadable(t, caFile)()
		r.restart(t)
		r.requireSound(t, id)
	})

	t.Run("a sandbox is tried again", func(t *testing.T) {
		r.shutDown(t)
		mend := unreadable(t, r.stateFiles(t, sandboxRecords)[0])
		defer mend()
		r.startUp(t, hclog.New(&hclog.LoggerOptions{Output: logHook(func(line string) {
			if strings.Contains(line, syscall.ELOOP.Error()) {
				mend()
			}
		})}))
		r.requireSound(t, id)
	})

	t.Run("what a crash has torn goes", func(t *testing.T) {
		r.shutDown(t)
		torn := []string{"tasks/torn.json", "tasks/half.json.tmp", "leases/stray", "leases/torn-1/lease.json", "leases/unwritten-1/lease.json.tmp"}
		for _, name := range torn {
			path := filepath.Join(r.config.StateDir, name)
			require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
			require.NoError(t, os.WriteFile(path, []byte(`{"vers`), 0o600))
		}
		r.startUp(t, hclog.NewNullLogger())
		require.Len(t, r.stateFiles(t, "tasks/*"), 1)
		require.Len(t, r.stateFiles(t, "leases/*"), 1)
		r.requireSound(t, id)
	})
}

func TestAJobWaitsForItsLogsAfterARestart(t *testing.T) {
	t.Parallel()
	r, spec := newRig(t), slotSpec(t, 0)
	spec.Config = driver.TaskConfig{Command: "/usr/bin/dash", Args: []string{"-c", "until [ -e /local/go ]; do /usr/bin/sleep 0.1; done; echo done"}}
	for _, dir := range []string{"/usr", "/lib", "/lib64"} {
		source, err := filepath.EvalSymlinks(dir)
		require.NoError(t, err)
		spec.Mounts = append(spec.Mounts, sandbox.Mount{Source: source, Target: dir, ReadOnly: true})
	}
	local := filepath.Join(spec.AllocDir, spec.Name, "local")
	require.NoError(t, os.MkdirAll(local, 0o755))
	_, err := r.node.Start(t.Context(), spec)
	require.NoError(t, err)

	r.shutDown(t)
	stdout := filepath.Join(spec.AllocDir, "alloc", "logs", spec.Name+".stdout.0")
	mend := unreadable(t, stdout)
	r.startUp(t, hclog.NewNullLogger())
	task, ok := r.node.Task(spec.ID)
	require.True(t, ok)
	require.NoError(t, os.WriteFile(filepath.Join(local, "go"), nil, 0o644))
	mend()
	exit, err := task.Wait(t.Context())
	require.NoError(t, err)
	require.Zero(t, exit)
	text, err := os.ReadFile(stdout)
	require.NoError(t, err)
	require.Equal(t, "done\n", string(text))
}

func TestANodeIsNotLostWhileItsDriverAdoptsASlowSandbox(t *testing.T) {
	t.Parallel()
	const lostAfter = 6 * time.Second
	r := newRig(t, func(c *allocator.Config) { c.LostAfter = lostAfter })
	r.addSlots(t, 1)
	id := r.lease(t, api.LeaseRequest{})

	require.NoError(t, r.node.Close())
	r.signalSentries(t, syscall.SIGSTOP)
	opened := make(chan error)
	go func() {
		var err error
		r.node, err = driver.Open(r.config, hclog.NewNullLogger())
		opened <- err
	}()
	time.Sleep(3*ledger.HeartbeatEvery + 2*lostAfter) // its check in Consul lasts three beats
	r.signalSentries(t, syscall.SIGCONT)
	require.NoError(t, <-opened)

	text, err := r.api.ReadFile(t.Context(), id, "/file")
	require.NoError(t, err)
	require.NoError(t, text.Close())
}
