package authority

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/paddock-rl/paddock/internal/pki/keypair"
)

const (
	year                 = 365 * 24 * time.Hour
	rootLifetime         = 20 * year
	intermediateLifetime = 2 * year
	// skew is how far behind a guest's clock may be.
	skew = 24 * time.Hour
)

// Files names a certificate and its key, both in PEM.
type Files struct {
	CertFile string `msgpack:"cert_file"`
	KeyFile  string `msgpack:"key_file"`
}

// CreateRoot writes the cluster's root, which is good for 20 years. It keeps one that exists.
// The root's key belongs on no node.
func CreateRoot(root Files) error {
	template := newTemplate("Paddock egress root", rootLifetime)
	template.MaxPathLen = 1
	pair, err := keypair.New(template, nil)
	if err != nil {
		return fmt.Errorf("signing the egress root: %w", err)
	}
	return root.create(pair)
}

// CreateIntermediate writes what NewIntermediate returns. It keeps an intermediate that exists.
func CreateIntermediate(root, intermediate Files, name string) error {
	pair, err := NewIntermediate(root, name)
	if err != nil {
		return err
	}
	return intermediate.create(pair)
}

// NewIntermediate makes the intermediate of the node called name, which is good for two years.
// Its certificate is followed by the root's.
func NewIntermediate(root Files, name string) (keypair.Pair, error) {
	parent, err := tls.LoadX509KeyPair(root.CertFile, root.KeyFile)
	if err != nil {
		return keypair.Pair{}, fmt.Errorf("reading the egress root: %w", err)
	}
	template := newTemplate(fmt.Sprintf("Paddock egress on %.40s", name), intermediateLifetime)
	template.MaxPathLenZero = true
	template.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	pair, err := keypair.New(template, &parent)
	if err != nil {
		return keypair.Pair{}, fmt.Errorf("signing the intermediate of %s: %w", name, err)
	}
	pair.Cert += string(keypair.Encode(parent.Certificate...))
	return pair, nil
}

func newTemplate(name string, lifetime time.Duration) *x509.Certificate {
	return &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"Paddock"}, CommonName: name},
		NotBefore: time.Now().Add(-skew), NotAfter: time.Now().Add(lifetime),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}
}

// create writes pair, unless the certificate's file exists.
func (f Files) create(pair keypair.Pair) error {
	if _, err := os.Stat(f.CertFile); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return pair.Write(f.CertFile, f.KeyFile)
}
