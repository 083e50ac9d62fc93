package nodeapi

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/paddock-rl/paddock/internal/pki/keypair"
)

const certYears = 10

// WriteCerts makes a CA in dir, and from it one certificate for nodes and one for allocators.
// It keeps those that exist, so deleting a certificate is how to renew it.
func WriteCerts(dir string) (nodeCerts, allocatorCerts Certs, err error) {
	files := func(name string) Certs {
		return Certs{
			CAFile:   filepath.Join(dir, "ca.pem"),
			CertFile: filepath.Join(dir, name+".pem"),
			KeyFile:  filepath.Join(dir, name+"-key.pem"),
		}
	}
	ca, nodeCerts, allocatorCerts := files("ca"), files("node"), files("allocator")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return Certs{}, Certs{}, fmt.Errorf("make the directory for certificates: %w", err)
	}
	if !exists(ca.CertFile) && (exists(nodeCerts.CertFile) || exists(allocatorCerts.CertFile)) {
		return Certs{}, Certs{}, fmt.Errorf("%s has certificates but no ca.pem; restore it, or use an empty directory", dir)
	}
	leaf := func(name string, usage x509.ExtKeyUsage) *x509.Certificate {
		return &x509.Certificate{
			Subject: pkix.Name{CommonName: name}, DNSNames: []string{name},
			KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{usage},
		}
	}
	for _, want := range []struct {
		files    Certs
		template *x509.Certificate
	}{
		{ca, &x509.Certificate{
			Subject: pkix.Name{CommonName: "Paddock CA"}, KeyUsage: x509.KeyUsageCertSign,
			IsCA: true, BasicConstraintsValid: true,
		}},
		{nodeCerts, leaf(NodeName, x509.ExtKeyUsageServerAuth)},
		{allocatorCerts, leaf(AllocatorName, x509.ExtKeyUsageClientAuth)},
	} {
		if exists(want.files.CertFile) {
			continue
		}
		if err := issue(want.template, want.files, ca); err != nil {
			return Certs{}, Certs{}, fmt.Errorf("write %s: %w", want.files.CertFile, err)
		}
	}
	return nodeCerts, allocatorCerts, nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

func issue(template *x509.Certificate, to, ca Certs) error {
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(certYears, 0, 0)
	var signer *tls.Certificate
	if !template.IsCA {
		loaded, err := tls.LoadX509KeyPair(ca.CertFile, ca.KeyFile)
		if err != nil {
			return fmt.Errorf("load the CA to sign it: %w", err)
		}
		signer = &loaded
	}
	pair, err := keypair.New(template, signer)
	if err != nil {
		return err
	}
	return pair.Write(to.CertFile, to.KeyFile)
}
