package kernel

import (
	"bytes"
	"compress/gzip"
	"debug/elf"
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
