package gvisor

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

// roots shares mounted roots between sandboxes, and unmounts each when its last user goes.
type roots struct {
	dir        string
	layout     Layout
	agentLayer string

	// mu is held while a root is mounted or unmounted, which takes a few milliseconds.
	mu sync.Mutex
	// users gives the root's key for each sandbox, adopted or not.
	users map[string]string
}

// openRoots also removes the roots that a crash left without a user.
func openRoots(dir string, users map[string]string) (*roots, error) {
	rs := &roots{dir: dir, users: users}
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if !rs.used(entry.Name(), "") {
			err = errors.Join(err, unmountRoot(filepath.Join(dir, entry.Name())))
		}
	}
	return rs, err
}

// key covers mount targets and GPUs too, since their directories and files are made in the root.
func (rs *roots) key(spec sandbox.Spec) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %q %q %q %d", rs.layout, rs.agentLayer, spec.Layers, targets(spec.Mounts), spec.GPUs))
	return hex.EncodeToString(sum[:12])
}

func targets(mounts []sandbox.Mount) []string {
	var paths []string
	for _, m := range mounts {
		paths = append(paths, m.Target)
	}
	return paths
}

// path is where the root with that key is seen.
func (rs *roots) path(key string) string { return filepath.Join(rs.dir, key, mergedDir) }

// acquire mounts a sandbox's root unless another has. It must be followed by release, even if it fails.
func (rs *roots) acquire(spec sandbox.Spec) error {
	key := rs.key(spec)
	rs.mu.Lock()
	defer rs.mu.Unlock()
	rs.users[spec.ID] = key
	dir := filepath.Join(rs.dir, key)
	if _, err := os.Stat(filepath.Join(dir, readyMark)); err == nil {
		return nil
	}
	if err := unmountRoot(dir); err != nil {
		return err
	}
	return mountRoot(dir, rs.agentLayer, rs.layout, spec)
}

func (rs *roots) release(id string) error {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if key, ok := rs.users[id]; ok && !rs.used(key, id) {
		if err := unmountRoot(filepath.Join(rs.dir, key)); err != nil {
			return err
		}
	}
	delete(rs.users, id)
	return nil
}

func (rs *roots) used(key, except string) bool {
	for id, used := range rs.users {
		if used == key && id != except {
			return true
		}
	}
	return false
}

// pruneAgents removes the agents of earlier releases, at a start when no sandbox can be using one.
func (rs *roots) pruneAgents() error {
	if len(rs.users) > 0 {
		return nil
	}
	dir, current := filepath.Split(rs.agentLayer)
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.Name() != current {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}
