package nodeapi_test

import (
	"crypto/tls"
	"io"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/nodeapi"
)

func writeCerts(t *testing.T, dir string) (nodes, allocators nodeapi.Certs) {
	nodes, allocators, err := nodeapi.WriteCerts(dir)
	require.NoError(t, err)
	return nodes, allocators
}

// connect starts a node, and returns a function that calls it over a new connection.
func connect(t *testing.T, server, client nodeapi.Certs) func() error {
	serverConfig, err := server.Server()
	require.NoError(t, err)
	clientConfig, err := client.Client()
	require.NoError(t, err)
	listener, err := tls.Listen("tcp", "127.0.0.1:0", serverConfig)
	require.NoError(t, err)
	s := &http.Server{Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}), ErrorLog: log.New(io.Discard, "", 0)}
	go s.Serve(listener)
	t.Cleanup(func() { s.Close() })
	return func() error {
		c := nodeapi.NewClient(listener.Addr().String(), clientConfig)
		defer c.Close()
		return c.Health(t.Context())
	}
}

func TestEachSideAcceptsOnlyTheOtherRoleOfItsOwnCA(t *testing.T) {
	nodes, allocators := writeCerts(t, t.TempDir())
	otherNodes, otherAllocators := writeCerts(t, t.TempDir())
	otherNodes.CAFile, otherAllocators.CAFile = nodes.CAFile, nodes.CAFile
	require.NoError(t, connect(t, nodes, allocators)())
	require.Error(t, connect(t, nodes, nodes)())
	require.Error(t, connect(t, allocators, allocators)())
	require.Error(t, connect(t, nodes, otherAllocators)())
	require.Error(t, connect(t, otherNodes, allocators)())
}

func TestCertificatesAreReadAgain(t *testing.T) {
	nodeDir, allocatorDir, next := t.TempDir(), t.TempDir(), t.TempDir()
	nodes, _ := writeCerts(t, nodeDir)
	_, allocators := writeCerts(t, allocatorDir)
	call := connect(t, nodes, allocators)
	require.Error(t, call())

	writeCerts(t, next)
	for _, dir := range []string{nodeDir, allocatorDir} {
		require.NoError(t, os.RemoveAll(dir))
		require.NoError(t, os.CopyFS(dir, os.DirFS(next)))
	}
	require.NoError(t, call())
	require.NoError(t, os.WriteFile(nodes.KeyFile, nil, 0o600))
	require.NoError(t, call(), "half a rotation leaves the last pair in force")
}

func TestWriteCertsKeepsWhatExists(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	nodes, allocators := writeCerts(t, dir)
	before, err := os.ReadFile(nodes.CertFile)
	require.NoError(t, err)
	require.NoError(t, os.Remove(allocators.CertFile))
	writeCerts(t, dir)
	after, err := os.ReadFile(nodes.CertFile)
	require.NoError(t, err)
	require.Equal(t, before, after)
	require.NoError(t, connect(t, nodes, allocators)())
	key, err := os.Stat(nodes.KeyFile)
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o600), key.Mode())

	require.NoError(t, os.Remove(nodes.CAFile))
	_, _, err = nodeapi.WriteCerts(dir)
	require.ErrorContains(t, err, "no ca.pem")
}
