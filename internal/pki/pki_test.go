package pki_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	vault "github.com/hashicorp/vault/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/pki"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

const (
	limit = 2 * time.Minute
	tick  = 20 * time.Millisecond
)

func connect(t *testing.T, addr, token string) *vault.Client {
	client, err := vault.NewClient(&vault.Config{Address: addr})
	require.NoError(t, err)
	client.SetToken(token)
	client.SetMaxRetries(0)
	return client
}

// keeper has a token with the role's policy and nothing else.
func keeper(t *testing.T, root *vault.Client, role pki.Role) pki.Keeper {
	require.NoError(t, root.Sys().PutPolicy(string(role), pki.Policy(role)))
	reply, err := root.Auth().Token().Create(&vault.TokenCreateRequest{Policies: []string{string(role)}, NoDefaultPolicy: true, Period: "1h"})
	require.NoError(t, err)
	return pki.Keeper{Vault: connect(t, root.Address(), reply.Auth.ClientToken), Role: role, Dir: filepath.Join(t.TempDir(), "tls"), Every: 100 * time.Millisecond}
}

func renew(t *testing.T, k pki.Keeper) *x509.Certificate {
	t.Helper()
	cert, err := k.Renew(t.Context())
	require.NoError(t, err)
	return cert
}

// background runs work again and again, until it fails or the test ends.
func background(t *testing.T, work func(context.Context) error) {
	var running sync.WaitGroup
	running.Go(func() {
		for t.Context().Err() == nil {
			if err := work(t.Context()); t.Context().Err() == nil && !assert.NoError(t, err) {
				return
			}
		}
	})
	t.Cleanup(running.Wait)
}

// dialer returns a function that makes a TLS connection, and gives the certificate that each side saw.
func dialer(t *testing.T, serverDir, clientDir string) func() (server, client *x509.Certificate, err error) {
	serverConfig, err := pki.Files(serverDir).Server()
	require.NoError(t, err)
	clientConfig, err := pki.Files(clientDir).Client()
	require.NoError(t, err)
	return func() (*x509.Certificate, *x509.Certificate, error) {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, nil, err
		}
		defer listener.Close()
		near, err := net.Dial("tcp", listener.Addr().String())
		if err != nil {
			return nil, nil, err
		}
		defer near.Close()
		far, err := listener.Accept()
		if err != nil {
			return nil, nil, err
		}
		defer far.Close()
		server, client := tls.Server(far, serverConfig), tls.Client(near, clientConfig)
		served := make(chan error)
		go func() { served <- server.Handshake() }()
		if err := errors.Join(client.Handshake(), <-served); err != nil {
			return nil, nil, err
		}
		return client.ConnectionState().PeerCertificates[0], server.ConnectionState().PeerCertificates[0], nil
	}
}

func TestCertificates(t *testing.T) {
	server := toolchaintest.Vault(t)
	root := connect(t, "http://"+server.Addr, server.Token)
	_, err := keeper(t, root, pki.Node).Renew(t.Context())
	require.ErrorContains(t, err, "paddock bootstrap")
	require.NoError(t, pki.Prepare(t.Context(), root, "paddock.example", "*.paddock.example"))

	for name, test := range map[string]func(*testing.T, *vault.Client){
		"roles": testRoles, "api": testAPI, "settings": testSettings, "due": testDue,
		"readers": testReaders, "outage": testOutage, "token": testToken, "rotation": testRotation,
	} {
		t.Run(name, func(t *testing.T) { test(t, root) })
	}
}

func testRoles(t *testing.T, root *vault.Client) {
	n, a := keeper(t, root, pki.Node), keeper(t, root, pki.Allocator)
	assert.Equal(t, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}, renew(t, n).ExtKeyUsage)
	assert.Equal(t, []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}, renew(t, a).ExtKeyUsage)
	_, _, err := dialer(t, n.Dir, a.Dir)()
	require.NoError(t, err)
	_, _, err = dialer(t, n.Dir, n.Dir)()
	require.ErrorContains(t, err, "not "+nodeapi.AllocatorName)
	_, _, err = dialer(t, a.Dir, a.Dir)()
	require.ErrorContains(t, err, "not "+nodeapi.NodeName)

	info, err := os.Stat(pki.Files(n.Dir).KeyFile)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())

	n.Role = pki.Allocator
	_, err = n.Renew(t.Context())
	require.ErrorContains(t, err, "permission denied")

	// Vault holds a role to its one name, whatever is asked for.
	for field, value := range map[string]string{"alt_names": nodeapi.AllocatorName, "common_name": "localhost", "ip_sans": "127.0.0.1"} {
		_, err := root.Logical().Write(pki.Mount+"/issue/node", map[string]any{field: value})
		assert.ErrorContains(t, err, "not allowed", field)
	}
}

func testAPI(t *testing.T, root *vault.Client) {
	require.NoError(t, pki.Prepare(t.Context(), root), "the names stay")
	k := keeper(t, root, pki.API)
	k.Names = []string{"127.0.0.1"}
	first := renew(t, k)
	assert.Equal(t, first, renew(t, k))
	k.Names = append(k.Names, "Paddock.example", "*.paddock.example")
	cert := renew(t, k)
	assert.Equal(t, cert, renew(t, k))

	bundle, err := os.ReadFile(pki.Files(k.Dir).CAFile)
	require.NoError(t, err)
	roots := x509.NewCertPool()
	require.True(t, roots.AppendCertsFromPEM(bundle))
	for _, name := range []string{"127.0.0.1", "paddock.example", "80-lease.paddock.example"} {
		_, err := cert.Verify(x509.VerifyOptions{DNSName: name, Roots: roots})
		assert.NoError(t, err, name)
	}
	k.Names = []string{"other.example"}
	_, err = k.Renew(t.Context())
	assert.ErrorContains(t, err, "other.example not allowed")
	assert.ErrorContains(t, pki.Prepare(t.Context(), root, "Node.paddock"), "pass for a node")
}

func testSettings(t *testing.T, root *vault.Client) {
	dir := filepath.Join(t.TempDir(), "tls")
	for want, k := range map[string]pki.Keeper{
		`not "server"`:        {Role: "server", Dir: dir},
		"name a directory":    {Role: pki.Node},
		"not 100h":            {Role: pki.Node, Dir: dir, TTL: 100 * time.Hour},
		"and no other":        {Role: pki.Node, Dir: dir, Names: []string{"a"}},
		"needs the names":     {Role: pki.API, Dir: dir},
		`"a:443" is neither`:  {Role: pki.API, Dir: dir, Names: []string{"a:443"}},
		`"" is neither`:       {Role: pki.API, Dir: dir, Names: []string{""}},
		`"*.paddock" would l`: {Role: pki.API, Dir: dir, Names: []string{"*.paddock"}},
	} {
		k.Vault = root
		assert.ErrorContains(t, k.Watch(t.Context()), want)
	}
	assert.NoDirExists(t, dir)
}

func testDue(t *testing.T, root *vault.Client) {
	k := keeper(t, root, pki.Node)
	k.TTL = time.Hour
	first := renew(t, k)
	require.NoError(t, pki.Prepare(t.Context(), root))
	k.TTL = 75 * time.Minute
	assert.Equal(t, first, renew(t, k), "four fifths of its life are left")
	k.TTL = 100 * time.Minute
	second := renew(t, k)
	assert.NotEqual(t, first.PublicKey, second.PublicKey, "three fifths are left")

	files := pki.Files(k.Dir)
	for _, file := range []string{files.CAFile, files.CertFile, files.KeyFile, filepath.Join(k.Dir, "current")} {
		require.NoError(t, os.Remove(file))
		require.NoError(t, os.WriteFile(file, []byte("damaged"), 0o600))
		renew(t, k)
		_, err := files.Server()
		assert.NoError(t, err, file)
	}
}

// Two keepers replace the files as fast as they can, while programs start.
func testReaders(t *testing.T, root *vault.Client) {
	k := keeper(t, root, pki.Node)
	k.TTL = time.Second
	renew(t, k)
	files := pki.Files(k.Dir)
	for range 2 {
		background(t, func(ctx context.Context) error {
			_, err := k.Renew(ctx)
			return err
		})
	}
	for seen := map[string]bool{}; len(seen) < 50 && !t.Failed(); {
		pair, err := nodeapi.KeyPair(files.CertFile, files.KeyFile)
		require.NoError(t, err)
		seen[pair().Leaf.SerialNumber.String()] = true
	}
}

func testOutage(t *testing.T, root *vault.Client) {
	var (
		down    atomic.Bool
		refused atomic.Int32
	)
	target, err := url.Parse(root.Address())
	require.NoError(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if down.Load() {
			refused.Add(1)
			panic(http.ErrAbortHandler)
		}
		proxy.ServeHTTP(w, r)
	}))
	t.Cleanup(front.Close)

	n, a := keeper(t, root, pki.Node), keeper(t, root, pki.Allocator)
	renew(t, a)
	n.Vault, n.TTL = connect(t, front.URL, n.Vault.Token()), time.Hour
	first := renew(t, n)
	dial := dialer(t, n.Dir, a.Dir)
	down.Store(true)
	n.TTL = pki.Lifetime // which makes it due
	background(t, n.Watch)
	require.Eventually(t, func() bool { return refused.Load() > 10 }, limit, tick)
	cert, _, err := dial()
	require.NoError(t, err)
	assert.Equal(t, first, cert)

	down.Store(false)
	require.Eventually(t, func() bool {
		cert, _, err := dial()
		return assert.NoError(t, err) && cert.NotAfter.After(first.NotAfter)
	}, limit, tick)
}

func testToken(t *testing.T, root *vault.Client) {
	k := keeper(t, root, pki.Node)
	background(t, k.Watch)
	require.Eventually(t, func() bool {
		self, err := k.Vault.Auth().Token().LookupSelf()
		return err == nil && self.Data["last_renewal"] != nil
	}, limit, tick)
}

// Each step is followed by one side and then by the other, with a connection at every state between.
func testRotation(t *testing.T, root *vault.Client) {
	n, a, left := keeper(t, root, pki.Node), keeper(t, root, pki.Allocator), keeper(t, root, pki.Allocator)
	old := renew(t, n)
	renew(t, a)
	renew(t, left)
	dial := dialer(t, n.Dir, a.Dir)
	follow := func(pki.Step) error {
		for _, k := range []pki.Keeper{n, a} {
			renew(t, k)
			_, _, err := dial()
			require.NoError(t, err)
		}
		return nil
	}
	background(t, func(context.Context) error {
		_, _, err := dial()
		return err
	})
	for _, cut := range []pki.Step{pki.Added, pki.Switched} {
		require.ErrorIs(t, pki.RotateCA(t.Context(), root, func(step pki.Step) error {
			follow(step)
			if step == cut {
				return context.Canceled
			}
			return nil
		}), context.Canceled)
	}
	require.NoError(t, pki.RotateCA(t.Context(), root, follow))
	follow("")

	server, client, err := dial()
	require.NoError(t, err)
	assert.NotEqual(t, old.AuthorityKeyId, server.AuthorityKeyId)
	assert.Equal(t, server.AuthorityKeyId, client.AuthorityKeyId)
	bundle, err := os.ReadFile(pki.Files(n.Dir).CAFile)
	require.NoError(t, err)
	assert.Equal(t, 1, bytes.Count(bundle, []byte("BEGIN")))

	// A host that missed it all trusts the new CA once it is told to, but its certificate is refused until its next check.
	require.NoError(t, os.WriteFile(pki.Files(left.Dir).CAFile, bundle, 0o644))
	_, _, err = dialer(t, n.Dir, left.Dir)()
	require.ErrorContains(t, err, "unknown authority")
	renew(t, left)
	_, _, err = dialer(t, n.Dir, left.Dir)()
	require.NoError(t, err)
}
