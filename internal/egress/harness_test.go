package egress_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/hashicorp/vault/api"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/egress/allow"
	"github.com/paddock-rl/paddock/internal/egress/authority"
	"github.com/paddock-rl/paddock/internal/egress/secret"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

const token = "sk-live-4f9a7c21e8b05d36"

// gate is a Gate that keeps what its hooks are told.
type gate struct {
	*egress.Gate

	mu        sync.Mutex
	records   []egress.Record
	disturbed []string
}

// newGate asks no name server, and dials only loopback, unless options has fakes of its own.
func newGate(t testing.TB, policy egress.Policy, options egress.Options, tokenFile string) *gate {
	t.Helper()
	if options.Resolve == nil {
		options.Resolve = func(context.Context, string) ([]netip.Addr, error) { return nil, errors.New("no such host") }
	}
	if options.Dial == nil {
		options.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			if !netip.MustParseAddrPort(address).Addr().IsLoopback() {
				return nil, errors.New("tests stay on loopback")
			}
			return new(net.Dialer).DialContext(ctx, network, address)
		}
	}
	pool, err := egress.NewPool(policy, options, tokenFile)
	require.NoError(t, err)
	g := &gate{}
	g.Gate = pool.NewGate(pool.Ceiling(), egress.Hooks{
		Record: func(r egress.Record) {
			g.mu.Lock()
			defer g.mu.Unlock()
			g.records = append(g.records, r)
		},
		Disturbed: func(code string) {
			g.mu.Lock()
			defer g.mu.Unlock()
			g.disturbed = append(g.disturbed, code)
		},
	})
	t.Cleanup(func() {
		g.Close()
		require.NoError(t, pool.Close(context.Background()))
	})
	return g
}

func (g *gate) seen() ([]egress.Record, []string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Clone(g.records), slices.Clone(g.disturbed)
}

func (g *gate) last() egress.Record {
	records, _ := g.seen()
	return records[len(records)-1]
}

// client trusts only the given roots.
func (g *gate) client(root []byte, http2 bool) *http.Client {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(root)
	return &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			host, port, _ := net.SplitHostPort(address)
			return g.Dial(ctx, host, netip.MustParseAddrPort("0.0.0.0:"+port).Port())
		},
		TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: http2,
	}}
}

func list(t *testing.T, entries ...string) allow.List {
	l, err := allow.Parse(entries)
	require.NoError(t, err)
	return l
}

// serveTCP returns the port of a server on loopback.
func serveTCP(t *testing.T, serve func(*net.TCPConn)) uint16 {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				serve(conn.(*net.TCPConn))
			}()
		}
	}()
	return portOf(listener)
}

func echo(conn *net.TCPConn) { io.Copy(conn, conn) }

func portOf(listener net.Listener) uint16 { return uint16(listener.Addr().(*net.TCPAddr).Port) }

// newAuthority returns a node's authority under a new root, and the root's file.
func newAuthority(t testing.TB) (*authority.Authority, string) {
	dir := t.TempDir()
	root := authority.Files{CertFile: filepath.Join(dir, "root.pem"), KeyFile: filepath.Join(dir, "root.key")}
	node := authority.Files{CertFile: filepath.Join(dir, "node.pem"), KeyFile: filepath.Join(dir, "node.key")}
	require.NoError(t, authority.CreateRoot(root))
	require.NoError(t, authority.CreateIntermediate(root, node, "test"))
	a, err := authority.Load(node)
	require.NoError(t, err)
	return a, root.CertFile
}

// world is a Vault that holds token, a node, and an authority that upstreams get certificates from.
type world struct {
	vault      *toolchaintest.Server
	options    egress.Options
	tokenFile  string
	upstreams  *authority.Authority
	upstreamCA string
}

func newWorld(t *testing.T) *world {
	w := &world{vault: toolchaintest.Vault(t), tokenFile: filepath.Join(t.TempDir(), "vault_token")}
	w.options.Vault = secret.Config{Address: "http://" + w.vault.Addr}
	w.options.Authority, _ = newAuthority(t)
	w.upstreams, w.upstreamCA = newAuthority(t)
	require.NoError(t, os.WriteFile(w.tokenFile, []byte(w.vault.Token), 0o600))
	admin, err := api.NewClient(&api.Config{Address: w.options.Vault.Address})
	require.NoError(t, err)
	admin.SetToken(w.vault.Token)
	_, err = admin.KVv2("secret").Put(t.Context(), "api", map[string]any{"token": token})
	require.NoError(t, err)
	return w
}

func (w *world) serveTLS(t *testing.T, handler http.Handler) uint16 {
	server := httptest.NewUnstartedServer(handler)
	server.TLS = &tls.Config{
		NextProtos:     []string{"h2", "http/1.1"},
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) { return w.upstreams.Leaf(hello.ServerName) },
	}
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	return portOf(server.Listener)
}

func servePlain(t testing.TB, handler http.Handler) uint16 {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return portOf(server.Listener)
}

// policy allows api.test, which gets the secret, and other.test, which does not.
func (w *world) policy(ports ...uint16) egress.Policy {
	p := onLoopback(ports...)
	p.Egress.CAFile = w.upstreamCA
	p.Secrets = []egress.Secret{{Env: "API_TOKEN", Path: "secret/data/api", Field: "token", Hosts: []string{"api.test"}}}
	return p
}

func onLoopback(ports ...uint16) egress.Policy {
	p := egress.Policy{Egress: egress.Config{Resolve: []string{"api.test=127.0.0.1", "other.test=127.0.0.1"}}}
	for _, port := range ports {
		p.Egress.Allow = append(p.Egress.Allow, at("api.test", port), at("other.test", port))
	}
	return p
}

func at(host string, port uint16) string { return host + ":" + strconv.Itoa(int(port)) }
