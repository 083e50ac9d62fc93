package authority_test

import (
	"crypto/x509"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/egress/authority"
)

func TestNodesShareOneRoot(t *testing.T) {
	dir := t.TempDir()
	files := func(name string) authority.Files {
		return authority.Files{CertFile: filepath.Join(dir, name+".pem"), KeyFile: filepath.Join(dir, name+"-key.pem")}
	}
	require.NoError(t, authority.CreateRoot(files("root")))
	root, err := os.ReadFile(files("root").CertFile)
	require.NoError(t, err)
	require.NoError(t, authority.CreateRoot(files("root")), "a second call keeps the first root")

	for node, host := range map[string]string{"a": "api.example.com", "b": "192.0.2.1"} {
		require.NoError(t, authority.CreateIntermediate(files("root"), files(node), node))
		info, err := os.Stat(files(node).KeyFile)
		require.NoError(t, err)
		require.EqualValues(t, 0o600, info.Mode())

		a, err := authority.Load(files(node))
		require.NoError(t, err)
		require.Equal(t, root, a.Root())
		leaf, err := a.Leaf(host)
		require.NoError(t, err)
		options := x509.VerifyOptions{DNSName: host, Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
		options.Roots.AppendCertsFromPEM(root)
		intermediate, err := x509.ParseCertificate(leaf.Certificate[1])
		require.NoError(t, err)
		options.Intermediates.AddCert(intermediate)
		_, err = leaf.Leaf.Verify(options)
		require.NoError(t, err)
	}

	_, err = authority.Load(files("root"))
	require.ErrorContains(t, err, "needs the node's intermediate")
	require.NoError(t, authority.CreateIntermediate(files("a"), files("below"), "below"))
	_, err = authority.Load(files("below"))
	require.ErrorContains(t, err, "cannot sign", "a node must not be able to make further authorities")
}
