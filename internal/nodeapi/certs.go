package nodeapi

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"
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

// issue writes the key first, so that a certificate on disk always has one.
func issue(template *x509.Certificate, to, ca Certs) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(certYears, 0, 0)
	signer := tls.Certificate{Leaf: template, PrivateKey: key}
	if !template.IsCA {
		if signer, err = tls.LoadX509KeyPair(ca.CertFile, ca.KeyFile); err != nil {
			return fmt.Errorf("load the CA to sign it: %w", err)
		}
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, signer.Leaf, key.Public(), signer.PrivateKey)
	if err != nil {
		return err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return err
	}
	if err := writePEM(to.KeyFile, "PRIVATE KEY", keyDER, 0o600); err != nil {
		return err
	}
	return writePEM(to.CertFile, "CERTIFICATE", certDER, 0o644)
}

func writePEM(path, kind string, der []byte, mode fs.FileMode) error {
	if err := os.WriteFile(path+".new", pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), mode); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}
