// Package kernel turns a kernel directory into what a microVM boots from.
//
// The directory holds vmlinuz, which is a bzImage or an ELF kernel with a PVH entry, and may hold a tree
// of modules under modules/. A driver that has no module there is taken to be built in.
package kernel

import (
	"bytes"
	"compress/gzip"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/klauspost/compress/zstd"
	"github.com/mikelolasagasti/xz"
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

// drivers are what init uses. EROFS wants a CRC32C, and does not name the module that has one.
var drivers = []string{
	"virtio_mmio", "virtio_blk", "virtio_console", "crc32c_generic", "erofs", "ext4", "overlay", "fuse", "unix",
}

// maxModuleBytes is for a module that has been decompressed. It stays in the guest's memory while it boots.
const maxModuleBytes = 32 << 20

type module struct {
	name, release string
	depends       []string
	data          []byte
}

// readModules returns those of the drivers that are in the tree, each after the modules that it needs.
func readModules(dir string) ([]module, error) {
	paths, err := findModules(dir)
	if err != nil {
		return nil, err
	}
	var ordered []module
	seen := map[string]bool{}
	var add func(name string) error
	add = func(name string) error {
		if seen[name] {
			return nil
		}
		seen[name] = true
		m, err := readModule(name, paths[name])
		if err != nil {
			return fmt.Errorf("read the module %q: %w", paths[name], err)
		}
		for _, needed := range m.depends {
			if paths[needed] == "" {
				return fmt.Errorf("the module %s needs %s, which is not under %q", name, needed, dir)
			}
			if err := add(needed); err != nil {
				return err
			}
		}
		ordered = append(ordered, m)
		return nil
	}
	for _, name := range drivers {
		if paths[name] != "" {
			if err := add(name); err != nil {
				return nil, err
			}
		}
	}
	return ordered, nil
}

// findModules maps names to files. dir may be missing, or a link.
func findModules(dir string) (map[string]string, error) {
	if _, err := os.Lstat(dir); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	paths := map[string]string{}
	return paths, filepath.WalkDir(dir+"/", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		name, packing, ok := strings.Cut(entry.Name(), ".ko")
		if ok && !entry.IsDir() && slices.Contains([]string{"", ".xz", ".zst", ".gz"}, packing) {
			paths[canonical(name)] = path
		}
		return nil
	})
}

// canonical is a module's name as the kernel spells it.
func canonical(name string) string { return strings.ReplaceAll(name, "-", "_") }

func readModule(name, path string) (module, error) {
	data, err := decompress(path)
	if err != nil {
		return module{}, err
	}
	file, err := elf.NewFile(bytes.NewReader(data))
	if err != nil {
		return module{}, err
	}
	section := file.Section(".modinfo")
	if section == nil {
		return module{}, errors.New("it has no .modinfo section")
	}
	info, err := section.Data()
	if err != nil {
		return module{}, err
	}
	m := module{name: name, data: data}
	for field := range strings.SplitSeq(string(info), "\x00") {
		switch key, value, _ := strings.Cut(field, "="); {
		case key == "vermagic":
			m.release = firstWord([]byte(value))
		case key == "depends" && value != "":
			m.depends = strings.Split(canonical(value), ",")
		}
	}
	return m, nil
}

func decompress(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	var r io.Reader = f
	switch filepath.Ext(path) {
	case ".xz":
		r, err = xz.NewReader(f, 0)
	case ".gz":
		r, err = gzip.NewReader(f)
	case ".zst":
		var decoder *zstd.Decoder
		if decoder, err = zstd.NewReader(f); err == nil {
			defer decoder.Close()
			r = decoder
		}
	}
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(io.LimitReader(r, maxModuleBytes+1))
	if len(data) > maxModuleBytes {
		return nil, fmt.Errorf("it is larger than %d MiB: strip its debugging information", maxModuleBytes>>20)
	}
	return data, err
}

func firstWord(text []byte) string {
	if end := bytes.IndexAny(text, " \x00"); end >= 0 {
		text = text[:end]
	}
	return string(text)
}
