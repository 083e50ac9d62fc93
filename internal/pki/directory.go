package pki

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// cert.pem and key.pem are links through the link "current", which names one of two directories.
// So one rename replaces both, and neither a crash nor a full disk can part them.
const (
	caFile      = "ca.pem"
	certFile    = "cert.pem"
	keyFile     = "key.pem"
	currentLink = "current"
)

// Files names what a Keeper writes in dir.
func Files(dir string) nodeapi.Certs {
	return nodeapi.Certs{CAFile: filepath.Join(dir, caFile), CertFile: filepath.Join(dir, certFile), KeyFile: filepath.Join(dir, keyFile)}
}

// directory is a Keeper's directory, which no other process writes until unlock.
type directory struct{ file *os.File }

// lockDirectory polls because a blocked flock cannot be cancelled.
func lockDirectory(ctx context.Context, path string) (directory, error) {
	if err := os.MkdirAll(path, 0o755); err != nil {
		return directory{}, fmt.Errorf("make the directory for the certificate: %w", err)
	}
	file, err := os.Open(path)
	if err != nil {
		return directory{}, err
	}
	for {
		if err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
			return directory{file}, nil
		}
		if errors.Is(err, unix.EWOULDBLOCK) {
			select {
			case <-time.After(50 * time.Millisecond):
				continue
			case <-ctx.Done():
				err = ctx.Err()
			}
		}
		file.Close()
		return directory{}, fmt.Errorf("lock %s: %w", path, err)
	}
}

func (d directory) unlock() { d.file.Close() }

func (d directory) path(name string) string { return filepath.Join(d.file.Name(), name) }

func (d directory) trust(bundle []byte) error {
	if old, _ := os.ReadFile(d.path(caFile)); bytes.Equal(old, bundle) {
		return nil
	}
	return d.replace(caFile, func(path string) error { return writeSynced(path, bundle, 0o644) })
}

func (d directory) install(certPEM, keyPEM []byte) error {
	next := "pair-a"
	if old, _ := os.Readlink(d.path(currentLink)); old == next {
		next = "pair-b"
	}
	dir := d.path(next)
	if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o755)); err != nil {
		return err
	}
	if err := errors.Join(writeSynced(filepath.Join(dir, keyFile), keyPEM, 0o600), writeSynced(filepath.Join(dir, certFile), certPEM, 0o644)); err != nil {
		return err
	}
	if err := d.link(currentLink, next); err != nil {
		return err
	}
	return errors.Join(d.link(keyFile, currentLink+"/"+keyFile), d.link(certFile, currentLink+"/"+certFile))
}

func (d directory) link(name, target string) error {
	if old, _ := os.Readlink(d.path(name)); old == target {
		return nil
	}
	return d.replace(name, func(path string) error { return os.Symlink(target, path) })
}

// replace puts what create makes in the place of name.
func (d directory) replace(name string, create func(path string) error) error {
	next := d.path("." + name + ".new")
	if err := os.RemoveAll(next); err != nil {
		return err
	}
	if err := create(next); err != nil {
		return err
	}
	if err := os.Rename(next, d.path(name)); err != nil {
		return err
	}
	return d.file.Sync()
}

func writeSynced(path string, data []byte, mode fs.FileMode) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Sync(), file.Close())
}
