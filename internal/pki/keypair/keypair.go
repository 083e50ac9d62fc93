// Package keypair makes and writes the certificates that Paddock signs without Vault. It stands apart from package
// pki so that nodes need not link Vault's client.
package keypair

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"

	"github.com/paddock-rl/paddock/internal/atomicfile"
)

// Pair is a certificate and its key, in PEM.
type Pair struct {
	Cert string `json:"cert"`
	Key  string `json:"key"`
}

// NewKey returns a new private key, and the same in PEM.
func NewKey() (*ecdsa.PrivateKey, []byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	return key, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), err
}

// New makes a key and a certificate for it from template. With a nil signer, the certificate is self-signed.
func New(template *x509.Certificate, signer *tls.Certificate) (Pair, error) {
	key, keyPEM, err := NewKey()
	if err != nil {
		return Pair{}, err
	}
	if signer == nil {
		signer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, signer.Leaf, key.Public(), signer.PrivateKey)
	if err != nil {
		return Pair{}, err
	}
	return Pair{Cert: string(Encode(der)), Key: string(keyPEM)}, nil
}

// Encode turns certificates from DER into PEM.
func Encode(certificates ...[]byte) []byte {
	var text []byte
	for _, der := range certificates {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	return text
}

// Write writes both files, and makes their directories if need be. The key comes first, so that a certificate
// on disk always has one.
func (p Pair) Write(certFile, keyFile string) error {
	for _, path := range []string{keyFile, certFile} {
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
	}
	if err := atomicfile.Write(keyFile, []byte(p.Key), 0o600); err != nil {
		return err
	}
	return atomicfile.Write(certFile, []byte(p.Cert), 0o644)
}
