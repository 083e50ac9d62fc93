package nodeapi

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
)

// A certificate proves its holder's role by one of these DNS names. Neither is ever resolved.
const (
	NodeName      = "node.paddock"
	AllocatorName = "allocator.paddock"
)

// Certs names the PEM files of one side. They may be replaced at any time, and count from the next handshake.
type Certs struct {
	CAFile, CertFile, KeyFile string
}

// Server returns a node's configuration. It accepts only allocators.
func (c Certs) Server() (*tls.Config, error) {
	pair, verify, err := c.load(AllocatorName, x509.ExtKeyUsageClientAuth)
	if err != nil {
		return nil, err
	}
	return &tls.Config{
		MinVersion:       tls.VersionTLS13,
		NextProtos:       []string{"http/1.1"},
		GetCertificate:   func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return pair(), nil },
		ClientAuth:       tls.RequireAnyClientCert,
		VerifyConnection: verify,
	}, nil
}

// Client returns an allocator's configuration. It accepts only nodes, whatever their address.
func (c Certs) Client() (*tls.Config, error) {
	pair, verify, err := c.load(NodeName, x509.ExtKeyUsageServerAuth)
	if err != nil {
		return nil, err
	}
	return &tls.Config{
		MinVersion:           tls.VersionTLS13,
		ServerName:           NodeName,
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair(), nil },
		InsecureSkipVerify:   true, //nolint:gosec // verify does the check, against roots that can change.
		VerifyConnection:     verify,
	}, nil
}

func (c Certs) load(peer string, usage x509.ExtKeyUsage) (func() *tls.Certificate, func(tls.ConnectionState) error, error) {
	if c.CAFile == "" || c.CertFile == "" || c.KeyFile == "" {
		return nil, nil, errors.New("mutual TLS needs a CA, a certificate and a key; `paddock certs` writes them")
	}
	pair, err := KeyPair(c.CertFile, c.KeyFile)
	if err != nil {
		return nil, nil, err
	}
	roots, err := follow([]string{c.CAFile}, func(files [][]byte) (*x509.CertPool, error) {
		pool := x509.NewCertPool()
		if !pool.AppendCertsFromPEM(files[0]) {
			return nil, errors.New("it holds no PEM certificate")
		}
		return pool, nil
	})
	if err != nil {
		return nil, nil, fmt.Errorf("load the CA %s: %w", c.CAFile, err)
	}
	return pair, func(state tls.ConnectionState) error {
		if len(state.PeerCertificates) == 0 {
			return errors.New("the peer sent no certificate")
		}
		options := x509.VerifyOptions{
			DNSName: peer, Roots: roots(), Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{usage},
		}
		for _, cert := range state.PeerCertificates[1:] {
			options.Intermediates.AddCert(cert)
		}
		_, err := state.PeerCertificates[0].Verify(options)
		return err
	}, nil
}

// KeyPair loads a certificate and its key, and returns a function that gives their latest good version.
func KeyPair(certFile, keyFile string) (func() *tls.Certificate, error) {
	pair, err := follow([]string{certFile, keyFile}, func(files [][]byte) (*tls.Certificate, error) {
		cert, err := tls.X509KeyPair(files[0], files[1])
		return &cert, err
	})
	if err != nil {
		return nil, fmt.Errorf("load the certificate %s with the key %s: %w", certFile, keyFile, err)
	}
	return pair, nil
}

// follow parses files now, and again whenever the function that it returns finds them changed.
// An operator may replace one file at a time, so what does not parse leaves the last value in force.
func follow[T any](paths []string, parse func([][]byte) (T, error)) (func() T, error) {
	var (
		mu    sync.Mutex
		seen  [][]byte
		value T
	)
	// After a failure it reads again, since the files may have been replaced between two of the reads.
	refresh := func() error {
		var refused [][]byte
		for {
			files := make([][]byte, len(paths))
			var err error
			for i := 0; i < len(paths) && err == nil; i++ {
				files[i], err = os.ReadFile(paths[i])
			}
			if err == nil && slices.EqualFunc(files, seen, bytes.Equal) {
				return nil
			}
			var parsed T
			if err == nil {
				parsed, err = parse(files)
			}
			if err == nil {
				seen, value = files, parsed
				return nil
			}
			if slices.EqualFunc(files, refused, bytes.Equal) {
				return err
			}
			refused = files
		}
	}
	if err := refresh(); err != nil {
		return nil, err
	}
	return func() T {
		mu.Lock()
		defer mu.Unlock()
		_ = refresh()
		return value
	}, nil
}
