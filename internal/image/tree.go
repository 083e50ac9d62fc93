package image

import (
	"archive/tar"
	"errors"
	"io"
	"maps"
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

// lower is a finished layer, beneath the one that is being read.
type lower interface {
	// lookup describes a path whose parent is a directory of this layer.
	lookup(path string) (*node, error)
	// attributes describes a directory.
	attributes(path string) (*attributes, error)
	// top lists the root.
	top() ([]string, error)
}

// stack is layers as overlayfs joins them, highest first.
type stack []lower

// view finds what shows through a stack.
type view struct {
	layers stack
	// lastPath is the last path that was found, most of which the next will share.
	lastPath []step
}

type step struct {
	name   string
	found  *node
	from   lower
	merged stack // the layers whose directories join here
}

// find returns what shows at the end of names, and the layer that it comes from.
func (v *view) find(names []string) (*node, lower, error) {
	here := step{merged: v.layers}
	for depth, name := range names {
		if len(here.merged) == 0 {
			return &node{}, nil, nil
		}
		if depth >= len(v.lastPath) || v.lastPath[depth].name != name {
			next, err := here.merged.step(strings.Join(names[:depth+1], "/"))
			if err != nil {
				return nil, nil, err
			}
			v.lastPath = append(v.lastPath[:depth], next)
		}
		here = v.lastPath[depth]
	}
	return here.found, here.from, nil
}

// step looks p up in the layers that have its parent.
func (s stack) step(p string) (step, error) {
	next := step{name: path.Base(p), found: &node{}}
	for _, layer := range s {
		n, err := layer.lookup(p)
		if err != nil {
			return step{}, err
		}
		if n.kind == kindAbsent {
			continue
		}
		if next.from == nil && n.kind != kindWhiteout {
			next.found, next.from = n, layer
		}
		if n.kind == kindDir {
			next.merged = append(next.merged, layer)
		}
		if n.kind != kindDir || n.opaque {
			break
		}
	}
	return next, nil
}

// place is a directory, reached through directories alone.
type place struct {
	names []string
	// dirs has the root and then this layer's node for each name, or nil where it has none.
	dirs []*node
}

func (p place) dir() *node { return p.dirs[len(p.dirs)-1] }

func (p place) own(name string) *node {
	if p.dir() == nil {
		return nil
	}
	return p.dir().children[name]
}

func (p place) join(name string) string {
	if len(p.names) == 0 {
		return name
	}
	return strings.Join(p.names, "/") + "/" + name
}

func (p place) enter(name string, dir *node) place {
	return place{append(p.names, name), append(p.dirs, dir)}
}

func (p place) cut(depth int) place {
	return place{p.names[:depth], p.dirs[:depth+1]}
}

// descend follows names from the root, and through symlinks. With create, it then gives the layer
// the directories that it lacks on the way.
func (t *tree) descend(names []string, create bool) (place, error) {
	at := place{dirs: []*node{t.root}}
	for hops := 0; len(names) > 0; {
		name := names[0]
		names = names[1:]
		switch {
		case name == "" || name == ".":
			continue
		case name == "..":
			if len(at.names) == 0 {
				return at, conflict{invalid("its path leads outside the root through a symlink")}
			}
			at = at.cut(len(at.names) - 1)
			continue
		case strings.HasPrefix(name, whiteoutPrefix) || len(name) > maxNameBytes:
			return at, invalid("%.200q cannot be the name of a directory", name)
		}
		own := at.own(name)
		n := own
		if n == nil {
			var err error
			if n, _, err = t.lookBelow(at, name); err != nil {
				return at, err
			}
		}
		switch {
		case n.kind == kindSymlink:
			hops++
			if hops > maxLinkHops {
				return at, conflict{invalid("its path has a loop of symlinks")}
			}
			if path.IsAbs(n.target) {
				// A lower layer may well have /var/run -> /run. A layer that plants such a link and
				// then writes through it is aimed at the host of a careless unpacker.
				if own != nil {
					return at, conflict{invalid("its path leads outside the root, through a symlink to %.200q", n.target)}
				}
				at = at.cut(0)
			}
			names = append(strings.Split(n.target, "/"), names...)
		case own != nil && own.kind == kindFile:
			return at, conflict{invalid("%.200q in its path is not a directory", at.join(name))}
		default:
			at = at.enter(name, own)
		}
	}
	if !create {
		return at, nil
	}
	return at, t.imply(at)
}

// imply makes the directories of at that have had no entry. Each looks like the one that it covers,
// since overlayfs shows the highest one's mode and owner.
func (t *tree) imply(at place) error {
	for depth, name := range at.names {
		if dir := at.dirs[depth+1]; dir != nil && dir.kind == kindDir {
			continue
		}
		parent, attrs := at.cut(depth), plainDir()
		if err := t.spend(1, 0); err != nil {
			return err
		}
		if len(parent.join(name)) > maxPathBytes {
			return invalid("its path is longer than %d bytes", maxPathBytes)
		}
		if parent.own(name) == nil {
			n, layer, err := t.lookBelow(parent, name)
			if err == nil && n.kind == kindDir {
				attrs, err = layer.attributes(parent.join(name))
			}
			if err != nil {
				return err
			}
		}
		if err := t.mkdir(parent, name, attrs); err != nil {
			return err
		}
		at.dirs[depth+1] = parent.own(name)
	}
	return nil
}

// lookBelow returns what the lower layers show at a name for which this layer has no entry.
func (t *tree) lookBelow(at place, name string) (*node, lower, error) {
	if slices.ContainsFunc(at.dirs, func(dir *node) bool { return dir != nil && (dir.opaque || dir.kind != kindDir) }) {
		return &node{}, nil, nil
	}
	t.looked = true
	if t.blind && t.disk != nil {
		return nil, nil, errNeedsBelow
	}
	return t.below.find(append(slices.Clip(at.names), name))
}

// An examined tree serves as a lower layer for examining the next.

func (t *tree) lookup(path string) (*node, error) {
	n := t.root
	for name := range strings.SplitSeq(path, "/") {
		n = n.children[name]
		if n == nil {
			return &node{}, nil
		}
	}
	return n, nil
}

func (t *tree) attributes(path string) (*attributes, error) {
	n, err := t.lookup(path)
	return n.attrs, err
}

func (t *tree) top() ([]string, error) {
	return slices.Collect(maps.Keys(t.root.children)), nil
}
