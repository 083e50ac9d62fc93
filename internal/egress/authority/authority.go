// Package authority makes the certificates with which a node ends TLS for a secret's hosts.
//
// Sandboxes trust one root for the whole cluster, so that they can move between nodes. A node
// holds only an intermediate.
package authority

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/pki/keypair"
)

const (
	leafLifetime = 7 * 24 * time.Hour
	// maxLeaves bounds the cache, which a guest can fill through a wildcard.
	maxLeaves = 1024
)

// Authority mints leaves from a node's intermediate. It is safe for concurrent use.
type Authority struct {
	intermediate tls.Certificate
	leafKey      *ecdsa.PrivateKey

	mu     sync.Mutex
	leaves map[string]*tls.Certificate
}

// Load reads an intermediate whose certificate file goes on to the root, and checks that a
// sandbox would accept what it signs.
func Load(files Files) (*Authority, error) {
	pair, err := tls.LoadX509KeyPair(files.CertFile, files.KeyFile)
	if err != nil {
		return nil, fmt.Errorf("reading the egress intermediate: %w", err)
	}
	if len(pair.Certificate) < 2 {
		return nil, fmt.Errorf("%s holds one certificate; it needs the node's intermediate and then the root", files.CertFile)
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	a := &Authority{intermediate: pair, leafKey: key, leaves: map[string]*tls.Certificate{}}
	leaf, err := a.Leaf("paddock.invalid")
	if err != nil {
		return nil, err
	}
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
	options.Roots.AppendCertsFromPEM(a.Root())
	options.Intermediates.AppendCertsFromPEM(keypair.Encode(leaf.Certificate[1:]...))
	if _, err := leaf.Leaf.Verify(options); err != nil {
		return nil, fmt.Errorf("%s cannot sign for servers under its root: %w", files.CertFile, err)
	}
	return a, nil
}

// Root returns the cluster's root in PEM.
func (a *Authority) Root() []byte {
	chain := a.intermediate.Certificate
	return keypair.Encode(chain[len(chain)-1])
}

// Leaf returns a certificate, with its chain, for a name or an IP address.
func (a *Authority) Leaf(host string) (*tls.Certificate, error) {
	now := time.Now()
	if end := a.intermediate.Leaf.NotAfter; now.After(end) {
		return nil, fmt.Errorf("the node's egress intermediate expired on %s; issue another", end.Format(time.DateOnly))
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if leaf, ok := a.leaves[host]; ok && leaf.Leaf.NotAfter.Sub(now) > leafLifetime/2 {
		return leaf, nil
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{Organization: []string{"Paddock"}},
		NotBefore:             now.Add(-skew),
		NotAfter:              now.Add(leafLifetime),
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}
	if ip := net.ParseIP(host); ip != nil {
		template.IPAddresses = []net.IP{ip}
	} else {
		template.DNSNames = []string{host}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, a.intermediate.Leaf, a.leafKey.Public(), a.intermediate.PrivateKey)
	if err != nil {
		return nil, fmt.Errorf("signing a certificate for %s: %w", host, err)
	}
	chain := a.intermediate.Certificate
	leaf := &tls.Certificate{Certificate: append([][]byte{der}, chain[:len(chain)-1]...), PrivateKey: a.leafKey}
	if leaf.Leaf, err = x509.ParseCertificate(der); err != nil {
		return nil, fmt.Errorf("signing a certificate for %s: %w", host, err)
	}
	if len(a.leaves) >= maxLeaves {
		clear(a.leaves)
	}
	a.leaves[host] = leaf
	return leaf, nil
}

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
