package keypair_test

import (
	"crypto/tls"
	"crypto/x509"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/pki/keypair"
)

func TestAWrittenPairLoadsAndHasItsSignersSignature(t *testing.T) {
	issue := func(template *x509.Certificate, signer *tls.Certificate) tls.Certificate {
		pair, err := keypair.New(template, signer)
		require.NoError(t, err)
		dir := t.TempDir()
		certFile, keyFile := filepath.Join(dir, "public", "cert.pem"), filepath.Join(dir, "private", "key.pem")
		require.NoError(t, pair.Write(certFile, keyFile))
		info, err := os.Stat(keyFile)
		require.NoError(t, err)
		require.EqualValues(t, 0o600, info.Mode())
		loaded, err := tls.LoadX509KeyPair(certFile, keyFile)
		require.NoError(t, err)
		return loaded
	}
	ca := issue(&x509.Certificate{IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}, nil)
	require.NoError(t, ca.Leaf.CheckSignatureFrom(ca.Leaf))
	leaf := issue(&x509.Certificate{DNSNames: []string{"node"}}, &ca)
	require.NoError(t, leaf.Leaf.CheckSignatureFrom(ca.Leaf))
}
