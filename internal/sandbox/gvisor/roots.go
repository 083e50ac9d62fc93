package gvisor

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/rootfs"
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

const (
	agentPath = rootfs.OwnDir + "/agent"
	mergedDir = "merged"
	readyMark = "ready"
	// maxLayers names like /dev/fd/123456 fit in the one page that mount options may take.
	maxLayers = 256
)

// mountRoot mounts the layers at dir/merged, adds the runtime's files and makes the whole read-only.
//
// Those files are written through the overlay, so that the image's directories keep their owners, modes
// and symbolic links. They land on a tmpfs, which can be an upper layer wherever dir is, and which
// spares the unmount a sync of the disk.
func mountRoot(dir, agentLayer string, layout Layout, spec sandbox.Spec) error {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	if err := unix.Mount("paddock", dir, "tmpfs", unix.MS_NODEV, "mode=700,size=16m"); err != nil {
		return fmt.Errorf("mount a tmpfs (this needs root): %w", err)
	}
	upper, work, merged := filepath.Join(dir, "upper"), filepath.Join(dir, "work"), filepath.Join(dir, mergedDir)
	if err := errors.Join(rootfs.MakeDirs(upper), rootfs.MakeDirs(work), rootfs.MakeDirs(merged)); err != nil {
		return err
	}
	// Overlayfs wants the top layer first, and refuses one that comes twice. The higher hides all of the lower.
	paths := []string{upper, work, agentLayer}
	for _, layer := range slices.Backward(spec.Layers) {
		if !slices.Contains(paths, layer) {
			paths = append(paths, layer)
		}
	}
	// A descriptor's name is short, and needs no escaping.
	for i, path := range paths {
		fd, err := unix.Open(path, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("open layer %q: %w", path, err)
		}
		defer func() { _ = unix.Close(fd) }()
		paths[i] = fmt.Sprintf("/dev/fd/%d", fd)
	}
	options := fmt.Sprintf("index=off,upperdir=%s,workdir=%s,lowerdir=%s", paths[0], paths[1], strings.Join(paths[2:], ":"))
	if err := unix.Mount("paddock", merged, "overlay", unix.MS_NODEV, options); err != nil {
		return fmt.Errorf("mount an overlay of %d layers (the kernel's log has the cause): %w", len(spec.Layers), err)
	}
	if err := rootfs.Prepare(merged, layout.nameserver(), targets(spec.Mounts)); err != nil {
		return fmt.Errorf("add the runtime's files to the root: %w", err)
	}
	if err := makeDeviceTargets(merged, spec.GPUs); err != nil {
		return fmt.Errorf("add the GPUs' files to the root: %w", err)
	}
	if err := unix.Mount("", merged, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|unix.MS_NODEV, ""); err != nil {
		return fmt.Errorf("make the root read-only: %w", err)
	}
	return os.WriteFile(filepath.Join(dir, readyMark), nil, 0o600)
}

// unmountRoot undoes as much of mountRoot as was done. Detaching the tmpfs takes the overlay with it.
func unmountRoot(dir string) error {
	err := unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil && !errors.Is(err, unix.EINVAL) { // EINVAL: nothing is mounted there.
		return fmt.Errorf("unmount %s: %w", dir, err)
	}
	return os.Remove(dir)
}
