package gvisor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/rootfs"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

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
