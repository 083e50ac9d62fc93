package image

import (
	"maps"
	"path"
	"slices"
	"strings"
)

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
