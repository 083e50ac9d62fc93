package provision

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/paddock-rl/paddock/internal/egress/authority"
)

const caYears, certYears = 20, 2

// keyPair is a certificate and its key, in PEM.
type keyPair struct {
	Cert string `json:"cert"`
	Key  string `json:"key"`
}

// newCA makes the CA of Consul, Nomad, Vault and the API. It is not in Vault, which needs it to start.
func newCA() (keyPair, error) {
	return sign(&x509.Certificate{
		Subject: pkix.Name{CommonName: "Paddock cluster CA"}, NotAfter: time.Now().AddDate(caYears, 0, 0),
		KeyUsage: x509.KeyUsageCertSign, IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
	}, nil)
}

// issue makes a machine's certificate for the given host names and addresses, less the empty ones.
func (ca keyPair) issue(machine string, usages []x509.ExtKeyUsage, names ...string) (keyPair, error) {
	signer, err := tls.X509KeyPair([]byte(ca.Cert), []byte(ca.Key))
	if err != nil {
		return keyPair{}, fmt.Errorf("load the cluster's CA: %w", err)
	}
	template := &x509.Certificate{
		Subject:  pkix.Name{Organization: []string{"Paddock"}, OrganizationalUnit: []string{machine}},
		NotAfter: time.Now().AddDate(certYears, 0, 0), KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: usages,
	}
	for _, name := range names {
		if ip := net.ParseIP(name); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else if name != "" {
			template.DNSNames = append(template.DNSNames, name)
		}
	}
	return sign(template, &signer)
}

// sign gives template a new key, which also signs it if there is no signer.
func sign(template *x509.Certificate, signer *tls.Certificate) (keyPair, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return keyPair{}, err
	}
	if signer == nil {
		signer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	template.NotBefore = time.Now().Add(-24 * time.Hour) // a new machine's clock may be far behind
	certDER, err := x509.CreateCertificate(rand.Reader, template, signer.Leaf, key.Public(), signer.PrivateKey)
	if err != nil {
		return keyPair{}, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	return keyPair{
		Cert: string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})),
		Key:  string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})),
	}, err
}

// issueEgress makes a node's intermediate under the egress root in dir, which it makes if need be.
func issueEgress(dir, machine string) (keyPair, error) {
	root := authority.Files{CertFile: filepath.Join(dir, "egress-root.pem"), KeyFile: filepath.Join(dir, "egress-root-key.pem")}
	if err := authority.CreateRoot(root); err != nil {
		return keyPair{}, err
	}
	scratch, err := os.MkdirTemp(dir, ".egress-*")
	if err != nil {
		return keyPair{}, err
	}
	defer os.RemoveAll(scratch)
	own := authority.Files{CertFile: filepath.Join(scratch, "cert.pem"), KeyFile: filepath.Join(scratch, "key.pem")}
	if err := authority.CreateIntermediate(root, own, machine); err != nil {
		return keyPair{}, err
	}
	cert, err := os.ReadFile(own.CertFile)
	if err != nil {
		return keyPair{}, err
	}
	key, err := os.ReadFile(own.KeyFile)
	return keyPair{Cert: string(cert), Key: string(key)}, err
}
