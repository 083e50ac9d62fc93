package install_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/agentconfig"
	"github.com/paddock-rl/paddock/internal/devcluster"
	"github.com/paddock-rl/paddock/internal/devcluster/netns"
	"github.com/paddock-rl/paddock/internal/provision"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

const patience = 4 * time.Minute

// site is a network of machines that have the programs, and a directory that they all mount.
type site struct {
	*netns.Network
	dir, store, checkout string
	machines             []*machine
}

// machine has a network namespace, and a directory for its root.
type machine struct {
	*netns.Namespace
	site *site
	root string
}

func newSite(t *testing.T) *site {
	t.Helper()
	// The path of a plugin's socket may have only 107 bytes.
	dir, err := os.MkdirTemp("/tmp", "paddock-site-")
	require.NoError(t, err)
	s := &site{dir: dir, store: filepath.Join(dir, "store")}
	t.Cleanup(func() { s.close(t) })
	s.checkout, err = filepath.Abs("../..")
	require.NoError(t, err)

	ours := []string{"paddock", "paddock-guest", "paddock-sentry", agentconfig.PluginFile}
	programs := map[string]string{}
	for _, name := range ours {
		programs[name] = filepath.Join(toolchaintest.Binaries(t, name), name)
	}
	for _, name := range []string{"consul", "nomad", "vault"} {
		programs[name], err = toolchain.FromEnv().Get(t.Context(), name)
		require.NoError(t, err)
	}
	require.NoError(t, errors.Join(os.Mkdir(s.store, 0o700), os.Mkdir(filepath.Join(dir, "bin"), 0o700)))
	for name, path := range programs {
		require.NoError(t, os.Symlink(path, filepath.Join(dir, "bin", name)))
	}
	s.Network, err = netns.New()
	require.NoError(t, err)
	return s
}

func (s *site) close(t *testing.T) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if s.Network != nil {
		assert.NoError(t, s.Close())
	}
	for _, m := range s.machines {
		if t.Failed() {
			m.showLogs(t)
		}
		if state := m.path(provision.StateDir, "driver"); fileExists(state) {
			require.NoError(t, devcluster.SweepNode(ctx, m.path(provision.StateDir, "nomad"), state))
		}
	}
	assert.NoError(t, os.RemoveAll(s.dir))
}

func fileExists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (s *site) add(t *testing.T, name string) *machine {
	t.Helper()
	ns, err := s.Add(name)
	require.NoError(t, err)
	m := &machine{Namespace: ns, site: s, root: filepath.Join(s.dir, name)}
	s.machines = append(s.machines, m)
	for _, dir := range []string{"log", "tmp", provision.PluginDir} {
		require.NoError(t, os.MkdirAll(m.path(dir), 0o700))
	}
	require.NoError(t, os.Symlink(filepath.Join(s.dir, "bin", agentconfig.PluginFile), m.path(provision.PluginDir, agentconfig.PluginFile)))
	return m
}

func (m *machine) path(names ...string) string {
	return filepath.Join(append([]string{m.root}, names...)...)
}

func (m *machine) logs() map[string]string {
	logs := map[string]string{}
	paths, _ := filepath.Glob(m.path("log", "*"))
	for _, path := range paths {
		text, _ := os.ReadFile(path)
		logs[filepath.Base(path)] = string(text)
	}
	return logs
}

func (m *machine) showLogs(t *testing.T) {
	for name, text := range m.logs() {
		t.Logf("The end of %s on %s:\n%s", name, m.Name, text[max(0, len(text)-2500):])
	}
}

func (m *machine) command(ctx context.Context, argv ...string) *exec.Cmd {
	cmd := m.Command(ctx, argv[0], argv[1:]...)
	cmd.Dir = m.site.checkout
	cmd.Env = []string{
		"PATH=" + filepath.Join(m.site.dir, "bin") + ":" + os.Getenv("PATH"),
		"HOME=" + m.root, "TMPDIR=" + m.path("tmp"), "CHECKPOINT_DISABLE=1",
		"PADDOCK_ROOT=" + m.root, "PADDOCK_START=" + filepath.Join(m.site.checkout, "e2e/install/testdata/start-unit.sh"),
	}
	return cmd
}

// try runs a program on the machine, and returns its stdout. An error has its stderr.
func (m *machine) try(t *testing.T, argv ...string) (string, error) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := m.command(ctx, argv...)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &stdout, &stderr, time.Second
	if err := cmd.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%q on %s: %w\n%s%s", argv, m.Name, err, &stdout, &stderr)
	}
	return stdout.String(), nil
}

func (m *machine) provision(t *testing.T, role string, args ...string) error {
	_, err := m.try(t, append([]string{"deploy/provision.sh", "--role", role, "--address", m.Addr.String()}, args...)...)
	return err
}

func (m *machine) joinFile(name string) string { return m.path(provision.JoinDir, name+".json") }

func (m *machine) bootstrap(t *testing.T, args ...string) {
	t.Helper()
	_, err := m.try(t, append([]string{"paddock", "bootstrap", "--root", m.root}, args...)...)
	require.NoError(t, err)
}

// shell is someone on a machine who has read a file of variables.
type shell struct {
	*machine
	envFile string
}

func (m *machine) admin() shell { return shell{m, m.path(provision.ClusterDir, "admin.env")} }

func (s shell) try(t *testing.T, argv ...string) (string, error) {
	return s.machine.try(t, slices.Concat([]string{"sh", "-aec", `. "$0"; exec "$@"`, s.envFile}, argv)...)
}

func (s shell) must(t *testing.T, argv ...string) string {
	t.Helper()
	out, err := s.try(t, argv...)
	require.NoError(t, err)
	return out
}

func (s shell) variable(t *testing.T, name string) string {
	t.Helper()
	return strings.TrimSpace(s.must(t, "printenv", name))
}

// caller sends requests from a machine, with one token.
type caller struct {
	provision.Endpoint
}

func (m *machine) caller(t *testing.T, url, token string) caller {
	t.Helper()
	transport := &http.Transport{DialContext: m.DialContext, TLSClientConfig: m.trust(t), DisableKeepAlives: true}
	return caller{provision.Endpoint{URL: url, Token: token, HTTP: &http.Client{Transport: transport, Timeout: patience}}}
}

func (m *machine) consul(t *testing.T, token string) caller {
	return m.caller(t, "http://127.0.0.1:8500", token)
}

func (c caller) get(t *testing.T, path string, out any) error {
	return c.Call(t.Context(), http.MethodGet, path, nil, out)
}

// do takes a method and a path, and a body of JSON if one follows.
func (c caller) do(t *testing.T, request string) error {
	parts := strings.SplitN(request, " ", 3)
	var body any
	if len(parts) == 3 {
		body = json.RawMessage(parts[2])
	}
	return c.Call(t.Context(), parts[0], parts[1], body, nil)
}

func (c caller) may(t *testing.T, requests ...string) {
	t.Helper()
	for _, request := range requests {
		assert.NoError(t, c.do(t, request))
	}
}

func (c caller) mayNot(t *testing.T, requests ...string) {
	t.Helper()
	for _, request := range requests {
		assert.ErrorContains(t, c.do(t, request), "403 Forbidden", request)
	}
}

func eventually(t *testing.T, check func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for err := check(); err != nil; err = check() {
		require.True(t, time.Now().Before(deadline), "gave up: %v", err)
		time.Sleep(100 * time.Millisecond)
	}
}

func expect(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

func (m *machine) trust(t *testing.T) *tls.Config {
	t.Helper()
	roots := x509.NewCertPool()
	require.True(t, roots.AppendCertsFromPEM(readFile(t, m.path(provision.ConfigDir, "tls/ca.pem"))))
	return &tls.Config{RootCAs: roots}
}

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return data
}

// tokens are those of a join file.
type tokens struct {
	ConsulAgent          string `json:"consul_agent"`
	Consul, Vault, Nomad string
}

func (m *machine) tokensOf(t *testing.T, name string) tokens {
	t.Helper()
	var cluster struct {
		Machines map[string]struct{ Tokens tokens }
	}
	require.NoError(t, json.Unmarshal(readFile(t, m.path(provision.ClusterDir, "cluster.json")), &cluster))
	require.Contains(t, cluster.Machines, name)
	return cluster.Machines[name].Tokens
}
