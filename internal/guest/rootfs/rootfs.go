// Package rootfs adds to an image's root what every sandbox has there, whichever runtime it is in.
//
// It follows the image's symbolic links as the guest would, so that none leads out of the root. Nothing
// else may change the root meanwhile.
package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	securejoin "github.com/cyphar/filepath-securejoin"
)

const (
	// Hostname is every sandbox's.
	Hostname = "sandbox"
	// OwnDir is kept for the runtime.
	OwnDir = "/.paddock"
	// Nameserver is where the agent answers DNS. It is Docker's choice, and leaves 127.0.0.1 to the guest's servers.
	Nameserver = "127.0.0.11"
)

// KernelDirs are where the guest's kernel shows its own file systems.
var KernelDirs = []string{"/dev", "/proc", "/sys"}

// ownFiles replace the image's.
func ownFiles(nameserver string) map[string]string {
	return map[string]string{
		"/etc/hostname":    Hostname + "\n",
		"/etc/hosts":       "127.0.0.1\tlocalhost " + Hostname + "\n::1\tlocalhost ip6-localhost ip6-loopback\n",
		"/etc/resolv.conf": "nameserver " + nameserver + "\n",
	}
}

// Prepare makes the mount points and /tmp, and writes the files that name the host and its resolver.
func Prepare(root, nameserver string, mountTargets []string) error {
	for _, name := range KernelDirs {
		path := filepath.Join(root, name)
		if info, err := os.Lstat(path); err == nil && !info.IsDir() {
			if err := os.Remove(path); err != nil {
				return err
			}
		}
	}
	for _, name := range slices.Concat(KernelDirs, []string{"/etc", "/tmp"}, mountTargets) {
		path, err := securejoin.SecureJoin(root, name)
		if err == nil {
			err = MakeDirs(path)
		}
		if err == nil && name == "/tmp" {
			err = os.Chmod(path, fs.ModeSticky|0o777)
		}
		if err != nil {
			return fmt.Errorf("make the directory %q: %w", name, err)
		}
	}
	for name, text := range ownFiles(nameserver) {
		path, err := ownFilePath(root, name)
		if err != nil {
			return err
		}
		if err := os.RemoveAll(path); err != nil {
			return err
		}
		if err := writeReadable(path, text); err != nil {
			return err
		}
	}
	return nil
}

// OwnPaths lists what is no part of a guest's changes: the runtime's files and the mount points, as the
// guest would name them with links resolved.
func OwnPaths(root string, mountTargets []string) ([]string, error) {
	paths := append([]string{OwnDir}, KernelDirs...)
	for name := range ownFiles(Nameserver) {
		path, err := ownFilePath(root, name)
		if err != nil {
			return nil, err
		}
		paths = append(paths, strings.TrimPrefix(path, root))
	}
	for _, target := range mountTargets {
		path, err := securejoin.SecureJoin(root, target)
		if err != nil {
			return nil, err
		}
		paths = append(paths, strings.TrimPrefix(path, root))
	}
	return paths, nil
}

// ownFilePath does not follow the last name: a link there is replaced.
func ownFilePath(root, name string) (string, error) {
	dir, err := securejoin.SecureJoin(root, filepath.Dir(name))
	return filepath.Join(dir, filepath.Base(name)), err
}

// writeReadable holds off forks: a child would share the open descriptor until it execs, and a mount
// with a file open for writing cannot be made read-only.
func writeReadable(path, text string) error {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return errors.Join(os.WriteFile(path, []byte(text), 0o644), os.Chmod(path, 0o644))
}

// MakeDirs is os.MkdirAll with mode 755 whatever the umask. It fails with ENOTDIR where a file is in the way.
func MakeDirs(path string) error {
	info, err := os.Lstat(path)
	if err == nil && !info.IsDir() {
		return syscall.ENOTDIR
	}
	if !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if err := MakeDirs(filepath.Dir(path)); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o755); err != nil {
		return err
	}
	return os.Chmod(path, 0o755)
}
