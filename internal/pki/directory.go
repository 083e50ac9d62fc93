package pki

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"

	"github.com/paddock-rl/paddock/internal/atomicfile"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/pki/keypair"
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

// lockDirectory keeps other processes from writing a Keeper's directory, until the lock is closed.
func lockDirectory(ctx context.Context, dir string) (*flock.Flock, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, fmt.Errorf("make the directory for the certificate: %w", err)
	}
	lock := flock.New(dir, flock.SetFlag(os.O_RDONLY))
	if _, err := lock.TryLockContext(ctx, 50*time.Millisecond); err != nil {
		return nil, fmt.Errorf("lock %s: %w", dir, err)
	}
	return lock, nil
}

func writeCAs(dir string, bundle []byte) error {
	path := filepath.Join(dir, caFile)
	if old, _ := os.ReadFile(path); bytes.Equal(old, bundle) {
		return nil
	}
	return atomicfile.Write(path, bundle, 0o644)
}

func install(dir string, pair keypair.Pair) error {
	next := "pair-a"
	if old, _ := os.Readlink(filepath.Join(dir, currentLink)); old == next {
		next = "pair-b"
	}
	pairDir := filepath.Join(dir, next)
	if err := errors.Join(os.RemoveAll(pairDir), os.Mkdir(pairDir, 0o755)); err != nil {
		return err
	}
	if err := pair.Write(filepath.Join(pairDir, certFile), filepath.Join(pairDir, keyFile)); err != nil {
		return err
	}
	if err := link(dir, currentLink, next); err != nil {
		return err
	}
	return errors.Join(link(dir, keyFile, currentLink+"/"+keyFile), link(dir, certFile, currentLink+"/"+certFile))
}

func link(dir, name, target string) error {
	path := filepath.Join(dir, name)
	if old, _ := os.Readlink(path); old == target {
		return nil
	}
	if err := renameio.Symlink(target, path); err != nil {
		return err
	}
	return atomicfile.SyncDir(dir)
}
