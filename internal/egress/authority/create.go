package authority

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
	return create(root, &x509.Certificate{
		Subject:    pkix.Name{Organization: []string{"Paddock"}, CommonName: "Paddock egress root"},
		NotAfter:   time.Now().Add(rootLifetime),
		MaxPathLen: 1,
	}, nil)
}

// CreateIntermediate writes the intermediate of the node called name, which is good for two years.
// Its certificate file ends with the root. It keeps one that exists.
func CreateIntermediate(root, intermediate Files, name string) error {
	parent, err := tls.LoadX509KeyPair(root.CertFile, root.KeyFile)
	if err != nil {
		return fmt.Errorf("reading the egress root: %w", err)
	}
	return create(intermediate, &x509.Certificate{
		Subject:        pkix.Name{Organization: []string{"Paddock"}, CommonName: fmt.Sprintf("Paddock egress on %.40s", name)},
		NotAfter:       time.Now().Add(intermediateLifetime),
		MaxPathLenZero: true,
		ExtKeyUsage:    []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, &parent)
}

// create signs template with parent, or with its own new key if parent is nil.
func create(files Files, template *x509.Certificate, parent *tls.Certificate) error {
	if _, err := os.Stat(files.CertFile); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template.NotBefore = time.Now().Add(-skew)
	template.IsCA, template.BasicConstraintsValid = true, true
	template.KeyUsage = x509.KeyUsageCertSign | x509.KeyUsageCRLSign
	if parent == nil {
		parent = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent.Leaf, key.Public(), parent.PrivateKey)
	if err != nil {
		return fmt.Errorf("signing %s: %w", files.CertFile, err)
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return err
	}
	// The certificate comes last, since it is what marks the pair as made.
	if err := write(files.KeyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), 0o600); err != nil {
		return err
	}
	return write(files.CertFile, encode(append([][]byte{der}, parent.Certificate...)...), 0o644)
}

func encode(certificates ...[]byte) []byte {
	var text []byte
	for _, der := range certificates {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	return text
}

func write(path string, data []byte, mode fs.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	draft := path + "." + rand.Text()
	if err := os.WriteFile(draft, data, mode); err != nil {
		return err
	}
	return os.Rename(draft, path)
}
