package image

import (
	"archive/tar"
	"errors"
	"io"
	"path"
	"slices"
	"strings"
)

const (
	whiteoutPrefix = ".wh."
	reservedPrefix = ".wh..wh."
	opaqueMarker   = ".wh..wh..opq"
)

// errNeedsBelow stops the unpacking of a layer that cannot be done without the layers below it.
var errNeedsBelow = errors.New("the layer depends on those below it")

// conflict is the error for an entry that is well formed, but does not fit what other entries have made.
type conflict struct{ error }

func (m conflict) Unwrap() error { return m.error }

type kind uint8

const (
	kindAbsent kind = iota
	kindDir
	kindFile // or FIFO
	kindSymlink
	kindWhiteout
)

// node is one name in a layer.
type node struct {
	kind     kind
	opaque   bool   // a directory that hides those below it
	target   string // of a symlink
	children map[string]*node
	attrs    *attributes // of a directory
}

// tree applies a tar's entries to a model of the layer, and so decides what is valid. With a disk,
// it makes the same changes there. It resolves every symlink itself: the paths that the disk gets
// lead through real directories only.
type tree struct {
	root  *node
	disk  *disk // nil when only examining
	below view
	// blind means that what lies below is not known. Examining then assumes the best,
	// and unpacking stops with errNeedsBelow.
	blind bool

	// looked is set once the outcome depends on what lies below, and unsure once its validity does.
	looked, unsure bool

	entries, treeBytes int
	fileBytes          int64
}

func newTree(d *disk, below stack, blind bool) *tree {
	return &tree{root: newDir(nil), disk: d, below: view{layers: below}, blind: blind}
}

func newDir(attrs *attributes) *node {
	return &node{kind: kindDir, children: make(map[string]*node), attrs: attrs}
}

// add applies one entry.
func (t *tree) add(h *tar.Header, content io.Reader) error {
	if err := t.spend(1, 0); err != nil || h.Typeflag == tar.TypeXGlobalHeader {
		return err
	}
	names, err := split(h.Name)
	if err != nil {
		return err
	}
	if len(names) == 0 {
		// As in Docker, the root is always root's, with mode 0755.
		if h.Typeflag != tar.TypeDir {
			return invalid("the root must be a directory")
		}
		return nil
	}
	parents, name := names[:len(names)-1], names[len(names)-1]
	if strings.HasPrefix(names[0], reservedPrefix) && names[0] != opaqueMarker {
		return nil // AUFS's metadata, in old images
	}
	at, err := t.descend(parents, true)
	if err != nil {
		return err
	}
	if len(at.join(name)) > maxPathBytes {
		return invalid("its path is longer than %d bytes", maxPathBytes)
	}
	if name == opaqueMarker {
		at.dir().opaque = true
		return nil
	}
	if hidden, ok := strings.CutPrefix(name, whiteoutPrefix); ok {
		return t.whiteout(at, hidden)
	}
	attrs, err := attributesOf(h)
	if err != nil {
		return err
	}
	switch h.Typeflag {
	case tar.TypeDir:
		return t.mkdir(at, name, attrs)
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		if h.Size > MaxLayerBytes-t.fileBytes {
			return invalid("the layer expands past the limit of %d bytes", int64(MaxLayerBytes))
		}
		t.fileBytes += h.Size
		return t.put(at, name, &node{kind: kindFile}, func(p string) error { return t.disk.file(p, attrs, content) })
	case tar.TypeFifo:
		return t.put(at, name, &node{kind: kindFile}, func(p string) error { return t.disk.fifo(p, attrs) })
	case tar.TypeSymlink:
		if err := checkTarget(parents, h.Linkname); err != nil {
			return err
		}
		return t.put(at, name, &node{kind: kindSymlink, target: strings.Clone(h.Linkname)}, func(p string) error { return t.disk.symlink(p, h.Linkname, attrs) })
	case tar.TypeLink:
		return t.link(at, name, h.Linkname)
	case tar.TypeChar, tar.TypeBlock:
		// A device is left out, and still takes the place of what was there.
		return t.put(at, name, &node{kind: kindWhiteout}, t.disk.whiteout)
	}
	return invalid("its type %q is unknown", h.Typeflag)
}

// put makes n the entry for name, in place of any other, and has write make it on the disk.
func (t *tree) put(at place, name string, n *node, write func(path string) error) error {
	if err := t.spend(0, len(name)+len(n.target)); err != nil {
		return err
	}
	old := at.dir().children[name]
	// The clone lets go of the header that the name is a part of.
	at.dir().children[strings.Clone(name)] = n
	if t.disk == nil {
		return nil
	}
	if old != nil {
		if err := t.disk.remove(at.join(name)); err != nil {
			return err
		}
	}
	return write(at.join(name))
}

func (t *tree) mkdir(at place, name string, attrs *attributes) error {
	if err := t.spend(0, attrs.xattrs.Bytes()); err != nil {
		return err
	}
	old := at.dir().children[name]
	if old != nil && old.kind == kindDir {
		old.attrs = attrs
		return nil
	}
	dir := newDir(attrs)
	dir.opaque = old != nil // what it replaces had already done away with the lower directory
	return t.put(at, name, dir, t.disk.mkdir)
}

// whiteout hides what lower layers have at name. This layer's own entry stays, wherever it comes.
func (t *tree) whiteout(at place, name string) error {
	if name == "" || name == "." || name == ".." {
		return invalid("it is a whiteout that names no file")
	}
	own := at.dir().children[name]
	if own == nil {
		return t.put(at, name, &node{kind: kindWhiteout}, t.disk.whiteout)
	}
	own.opaque = own.kind == kindDir
	return nil
}

func (t *tree) link(at place, name, target string) error {
	names, err := split(target)
	if err != nil || len(names) == 0 {
		return invalid("it is a hard link to %.200q, which is no file inside the root", target)
	}
	from, err := t.descend(names[:len(names)-1], false)
	if err != nil {
		return err
	}
	base := names[len(names)-1]
	source, layer := from.own(base), lower(nil)
	if source == nil {
		if source, layer, err = t.lookBelow(from, base); err != nil {
			return err
		}
		t.unsure = true
		if t.blind {
			source = &node{kind: kindFile}
		}
	}
	old, self := from.join(base), at.join(name)
	switch {
	case source.kind == kindAbsent || source.kind == kindDir:
		return conflict{invalid("it is a hard link to %.200q, which is no file of this layer or a lower one", target)}
	case source.kind == kindWhiteout: // a device that was left out
		return t.put(at, name, &node{kind: kindWhiteout}, t.disk.whiteout)
	case old == self && layer == nil:
		return nil
	case strings.HasPrefix(old, self+"/"):
		return conflict{invalid("it is a hard link to %.200q, which it would replace", target)}
	}
	return t.put(at, name, &node{kind: source.kind, target: source.target}, func(p string) error { return t.disk.link(p, layer, old) })
}

// finish completes the layer after its last entry.
func (t *tree) finish() error {
	if t.disk == nil {
		return nil
	}
	if t.root.opaque {
		// overlayfs ignores that mark on a root, so each lower name is hidden by itself.
		t.looked = true
		if t.blind {
			return errNeedsBelow
		}
		for _, layer := range t.below.layers {
			names, err := layer.top()
			if err != nil {
				return err
			}
			for _, name := range names {
				if err := t.whiteout(place{dirs: []*node{t.root}}, name); err != nil {
					return err
				}
			}
		}
		t.root.opaque = false
	}
	t.root.attrs = plainDir()
	return t.disk.finish(".", t.root)
}

func (t *tree) spend(entries, treeBytes int) error {
	t.entries += entries
	if t.entries > MaxLayerEntries {
		return invalid("the layer has more than the limit of %d entries", MaxLayerEntries)
	}
	t.treeBytes += treeBytes
	if t.treeBytes > maxTreeBytes {
		return invalid("the layer's names and attributes are past the limit of %d bytes", maxTreeBytes)
	}
	return nil
}

// split returns the names along an entry's path. Some builders begin it with a slash.
func split(name string) ([]string, error) {
	if len(name) > maxPathBytes {
		return nil, invalid("its path is longer than %d bytes", maxPathBytes)
	}
	clean := path.Clean(strings.TrimLeft(name, "/"))
	if clean == "." {
		return nil, nil
	}
	names := strings.Split(clean, "/")
	if names[0] == ".." {
		return nil, invalid("its path leads outside the root")
	}
	if slices.ContainsFunc(names, func(n string) bool { return len(strings.TrimPrefix(n, whiteoutPrefix)) > maxNameBytes }) {
		return nil, invalid("a name in its path is longer than %d bytes", maxNameBytes)
	}
	return names, nil
}

func checkTarget(parents []string, target string) error {
	if target == "" || len(target) > maxPathBytes {
		return invalid("a symlink's target must have 1 to %d bytes", maxPathBytes)
	}
	if reached := path.Join(path.Join(parents...), target); !path.IsAbs(target) && strings.HasPrefix(reached+"/", "../") {
		return invalid("it is a symlink to %.200q, which leads outside the root: make the target absolute", target)
	}
	return nil
}
