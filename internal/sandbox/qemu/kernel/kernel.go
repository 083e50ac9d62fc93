// Package kernel turns a kernel directory into what a microVM boots from.
//
// The directory holds vmlinuz, which is a bzImage or an ELF kernel with a PVH entry, and may hold a tree
// of modules under modules/. A driver that has no module there is taken to be built in.
package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

// The names in a kernel directory.
const (
	ImageName   = "vmlinuz"
	ModulesName = "modules"
)

// Kernel is a kernel directory that has been checked.
type Kernel struct {
	// Image is the path of the file to boot.
	Image string
	// modules are in the order in which they can be loaded.
	modules []module
}

// Open checks a kernel directory, and reads the modules that a guest needs.
func Open(dir string) (*Kernel, error) {
	k, err := open(filepath.Join(dir, ImageName), filepath.Join(dir, ModulesName))
	if err != nil {
		return nil, fmt.Errorf("kernel directory %q (`paddock kernel` makes one): %w", dir, err)
	}
	return k, nil
}

func open(image, modulesDir string) (*Kernel, error) {
	release, err := checkImage(image)
	if err != nil {
		return nil, err
	}
	modules, err := readModules(modulesDir)
	if err != nil {
		return nil, err
	}
	for _, m := range modules {
		if release != "" && m.release != release {
			return nil, fmt.Errorf("the module %s is for Linux %q, and the kernel is %q", m.name, m.release, release)
		}
	}
	return &Kernel{Image: image, modules: modules}, nil
}

// checkImage returns the kernel's release, if the image states it.
func checkImage(path string) (release string, err error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = f.Close() }()
	head := make([]byte, 1<<16+0x400)
	if _, err := io.ReadFull(f, head); err != nil && !errors.Is(err, io.ErrUnexpectedEOF) && !errors.Is(err, io.EOF) {
		return "", err
	}
	const magicAt, versionAt, versionBase = 0x202, 0x20e, 0x200 // from the x86 boot protocol
	switch {
	case string(head[:4]) == "\x7fELF":
		return "", nil
	case string(head[magicAt:magicAt+4]) != "HdrS":
		return "", fmt.Errorf("%q is neither an x86 bzImage nor an ELF kernel", path)
	}
	if at := int(binary.LittleEndian.Uint16(head[versionAt:])); at != 0 {
		release = firstWord(head[versionBase+at:])
	}
	return release, nil
}

// Assemble fills the directory dst with a kernel and, from a tree such as /lib/modules/RELEASE, just the
// modules that a guest needs.
func Assemble(dst, image, modulesDir string) error {
	k, err := open(image, modulesDir)
	if err != nil {
		return err
	}
	data, err := os.ReadFile(image)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Join(dst, ModulesName), 0o755); err != nil {
		return err
	}
	for _, m := range k.modules {
		if err := os.WriteFile(filepath.Join(dst, ModulesName, m.name+".ko"), m.data, 0o644); err != nil {
			return err
		}
	}
	return os.WriteFile(filepath.Join(dst, ImageName), data, 0o644)
}
