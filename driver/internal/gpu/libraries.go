package gpu

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/internal/guest/rootfs"
)

// Where a sandbox has the driver's files. NVIDIA's CUDA images already search there.
const (
	driverDir = "/usr/local/nvidia"
	binDir    = "bin"
	libDir    = "lib64"
)

// copyDriver returns a directory under parent with nvidia-smi and the libraries among files. The host keeps
// them among its own, which no sandbox may see. Calls must not overlap.
func copyDriver(parent string, files []string) (string, error) {
	files = slices.DeleteFunc(slices.Clone(files), func(file string) bool { return placeOf(file) == "" })
	if !slices.ContainsFunc(files, func(file string) bool { return strings.HasPrefix(filepath.Base(file), "libcuda.so") }) {
		return "", errors.New("the node has no libcuda.so")
	}
	// A library's name has the driver's version in it.
	sum := sha256.Sum256([]byte(strings.Join(files, "\n")))
	dir := filepath.Join(parent, fmt.Sprintf("%x", sum[:12]))
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	// Any other copy is half made, or of a driver that the kernel no longer has.
	if err := os.RemoveAll(parent); err != nil {
		return "", err
	}
	draft := dir + ".new"
	for _, file := range files {
		if err := install(file, filepath.Join(draft, placeOf(file))); err != nil {
			return "", errors.Join(err, os.RemoveAll(draft))
		}
	}
	return dir, os.Rename(draft, dir)
}

func placeOf(file string) string {
	switch name := filepath.Base(file); {
	case name == "nvidia-smi":
		return binDir
	case strings.HasPrefix(name, "libcuda"), strings.HasPrefix(name, "libnvidia-"):
		return libDir
	default:
		return ""
	}
}

// install copies a file into dir, with the links that lie beside it, by which programs ask for a library.
func install(file, dir string) error {
	if err := rootfs.MakeDirs(dir); err != nil {
		return err
	}
	source, err := os.Open(file)
	if err != nil {
		return err
	}
	defer func() { _ = source.Close() }()
	name := filepath.Base(file)
	target, err := os.Create(filepath.Join(dir, name))
	if err != nil {
		return err
	}
	_, err = io.Copy(target, source)
	if err := errors.Join(err, target.Chmod(0o755), target.Sync(), target.Close()); err != nil {
		return err
	}
	original, err := source.Stat()
	if err != nil {
		return err
	}
	neighbours, err := os.ReadDir(filepath.Dir(file))
	for _, link := range neighbours {
		if link.Type() != os.ModeSymlink || link.Name() == name || placeOf(link.Name()) != libDir {
			continue
		}
		if info, statErr := os.Stat(filepath.Join(filepath.Dir(file), link.Name())); statErr == nil && os.SameFile(info, original) {
			err = errors.Join(err, os.Symlink(name, filepath.Join(dir, link.Name())))
		}
	}
	return err
}
