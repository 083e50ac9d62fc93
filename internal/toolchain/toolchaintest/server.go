package toolchaintest

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/toolchain"
)

const startLimit = 2 * time.Minute

// Server is a running Consul or Vault. It ends with the test, or with the test process if that dies.
type Server struct {
	Addr  string // host:port of its plain HTTP API
	Token string // Vault's root token

	t       testing.TB
	dir     string
	argv    []string
	isReady func(context.Context) bool

	mu   sync.Mutex
	stop func() // nil while stopped
}

const consulConfig = `
node_name                   = "test"
server                      = true
bootstrap_expect            = 1
bind_addr                   = "127.0.0.1"
client_addr                 = "127.0.0.1"
disable_update_check        = true
disable_anonymous_signature = true
performance { raft_multiplier = 1 }
limits { http_max_conns_per_client = 10000 }
ports { http = %d, serf_lan = %d, server = %d, dns = -1, grpc = -1, serf_wan = -1 %s }
`

// Consul starts a server that keeps its data on disk, and so across Stop and Start.
func Consul(t testing.TB) *Server {
	t.Helper()
	path, err := toolchain.FromEnv().Get(t.Context(), "consul")
	require.NoError(t, err)
	port := Ports(t, 4)
	s := &Server{Addr: loopback(port), t: t, dir: t.TempDir()}

	// Since 1.14 a server also listens on a fixed port for gRPC over TLS, whose setting older ones refuse.
	out, err := exec.Command(path, "version").Output()
	require.NoError(t, err)
	var major, minor int
	_, err = fmt.Sscanf(string(out), "Consul v%d.%d", &major, &minor)
	require.NoError(t, err, "read Consul's version in %q", out)
	grpcTLS := ""
	if major > 1 || minor >= 14 {
		grpcTLS = fmt.Sprintf(", grpc_tls = %d", port+3)
	}
	config := filepath.Join(s.dir, "consul.hcl")
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, consulConfig, port, port+1, port+2, grpcTLS), 0o600))

	s.argv = []string{path, "agent", "-config-file", config, "-data-dir", filepath.Join(s.dir, "data")}
	// A session needs the node's health check, which the leader writes a moment after it is elected.
	s.isReady = func(ctx context.Context) bool {
		return s.answers(ctx, "/v1/health/node/test?consistent", `"passing"`)
	}
	t.Cleanup(s.Stop)
	s.Start()
	return s
}

// Vault starts a server in dev mode, with a KV version 2 engine at secret/. That mode keeps data
// in memory: after Stop and Start it has the same address and token, and is empty.
func Vault(t testing.TB) *Server {
	t.Helper()
	path, err := toolchain.FromEnv().Get(t.Context(), "vault")
	require.NoError(t, err)
	s := &Server{Addr: loopback(Ports(t, 2)), Token: rand.Text(), t: t, dir: t.TempDir()}
	s.argv = []string{path, "server", "-dev", "-dev-no-store-token", "-dev-listen-address=" + s.Addr, "-dev-root-token-id=" + s.Token}
	s.isReady = func(ctx context.Context) bool { return s.answers(ctx, "/v1/secret/config", `"max_versions"`) }
	t.Cleanup(s.Stop)
	s.Start()
	return s
}

// Start starts a stopped server and returns once it serves requests.
func (s *Server) Start() {
	s.t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stop != nil {
		return
	}
	log, err := os.Create(filepath.Join(s.dir, "log"))
	require.NoError(s.t, err)

	life, kill := context.WithCancel(context.Background())
	cmd := exec.CommandContext(life, s.argv[0], s.argv[1:]...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.Env = []string{"HOME=" + s.dir, "PATH=" + os.Getenv("PATH"), "CHECKPOINT_DISABLE=1"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	running, exited := context.WithCancelCause(context.Background())
	go func() {
		// Pdeathsig fires when the starting thread ends, so that thread must stay ours.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Run()
		log.Close()
		exited(err)
	}()
	s.stop = func() {
		kill()
		<-running.Done()
	}

	ctx, cancel := context.WithTimeout(running, startLimit)
	defer cancel()
	for !s.isReady(ctx) {
		select {
		case <-time.After(25 * time.Millisecond):
		case <-ctx.Done():
			text, _ := os.ReadFile(log.Name())
			s.t.Fatalf("%s did not start: %v\n%s", s.argv[0], context.Cause(ctx), text)
		}
	}
}

// Stop kills the server, as a crash would, and returns once it is gone.
func (s *Server) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stop != nil {
		s.stop()
		s.stop = nil
	}
}

// answers reports whether a GET succeeds with a body that has want in it.
func (s *Server) answers(ctx context.Context, path, want string) bool {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+s.Addr+path, http.NoBody)
	if err != nil {
		return false
	}
	req.Close = true
	req.Header.Set("X-Vault-Token", s.Token)
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return err == nil && resp.StatusCode == http.StatusOK && strings.Contains(string(body), want)
}
