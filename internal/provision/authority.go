package provision

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net"
	"path/filepath"
	"time"

	"github.com/paddock-rl/paddock/internal/egress/authority"
	"github.com/paddock-rl/paddock/internal/pki/keypair"
)

const caYears, certYears = 20, 2

// skew is how far behind a new machine's clock may be.
const skew = 24 * time.Hour

// newCA makes the CA of Consul, Nomad, Vault and the API. It is not in Vault, which needs it to start.
func newCA() (keypair.Pair, error) {
	return keypair.New(&x509.Certificate{
		Subject:   pkix.Name{CommonName: "Paddock cluster CA"},
		NotBefore: time.Now().Add(-skew), NotAfter: time.Now().AddDate(caYears, 0, 0),
		KeyUsage: x509.KeyUsageCertSign, IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
	}, nil)
}

// issue has ca sign a machine's certificate for the given host names and addresses, less the empty ones.
func issue(ca keypair.Pair, machine string, usages []x509.ExtKeyUsage, names ...string) (keypair.Pair, error) {
	signer, err := tls.X509KeyPair([]byte(ca.Cert), []byte(ca.Key))
	if err != nil {
		return keypair.Pair{}, fmt.Errorf("load the cluster's CA: %w", err)
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"Paddock"}, OrganizationalUnit: []string{machine}},
		NotBefore: time.Now().Add(-skew), NotAfter: time.Now().AddDate(certYears, 0, 0),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: usages,
	}
	for _, name := range names {
		if ip := net.ParseIP(name); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else if name != "" {
			template.DNSNames = append(template.DNSNames, name)
		}
	}
	return keypair.New(template, &signer)
}

// issueEgress makes a node's intermediate under the egress root in dir, which it makes if need be.
func issueEgress(dir, machine string) (keypair.Pair, error) {
	root := authority.Files{CertFile: filepath.Join(dir, "egress-root.pem"), KeyFile: filepath.Join(dir, "egress-root-key.pem")}
	if err := authority.CreateRoot(root); err != nil {
		return keypair.Pair{}, err
	}
	return authority.NewIntermediate(root, machine)
}
