package guard

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

const (
	opaqueXattr = "trusted.overlay.opaque"
	// listAfter is how many names are looked up in a directory before it is listed, so that any number of new
	// files in it cost no further system call.
	listAfter = 32
	maxHops   = 40
)

// entry describes a file. A nil *entry stands for a path at which there is nothing.
type entry struct {
	mode   fs.FileMode
	size   int64
	target string
	opaque bool
	stamp  string

	// The rest is known only for a file that can be restored: one of the template's, which lies at host,
	// or one whose content Record kept.
	host     string
	content  []byte
	uid, gid int
	modified time.Time
}

func (e *entry) isDir() bool     { return e != nil && e.mode.IsDir() }
func (e *entry) isRegular() bool { return e != nil && e.mode.IsRegular() }
func (e *entry) isLink() bool    { return e != nil && e.mode&fs.ModeSymlink != 0 }

func (e *entry) restorable() bool {
	return e.isDir() || e.isLink() || e.isRegular() && (e.host != "" || e.content != nil)
}

// open is for a restorable regular file.
func (e *entry) open() (io.ReadCloser, error) {
	if e.host == "" {
		return io.NopCloser(bytes.NewReader(e.content)), nil
	}
	return os.OpenFile(e.host, os.O_RDONLY|unix.O_NOFOLLOW, 0)
}

// header describes a restorable entry in a tar that is unpacked at the root.
func (e *entry) header(name string) *tar.Header {
	h := &tar.Header{Name: name[1:], Mode: int64(e.mode.Perm()), Uid: e.uid, Gid: e.gid, ModTime: e.modified, Format: tar.FormatGNU}
	for flag, bit := range map[fs.FileMode]int64{fs.ModeSetuid: unix.S_ISUID, fs.ModeSetgid: unix.S_ISGID, fs.ModeSticky: unix.S_ISVTX} {
		if e.mode&flag != 0 {
			h.Mode |= bit
		}
	}
	switch {
	case e.isDir():
		h.Typeflag = tar.TypeDir
	case e.isLink():
		h.Typeflag, h.Linkname = tar.TypeSymlink, e.target
	default:
		h.Typeflag, h.Size = tar.TypeReg, e.size
	}
	return h
}

// split cuts a clean absolute path, without the cost of cleaning it again.
func split(name string) (dir, base string) {
	at := strings.LastIndexByte(name, '/')
	return name[:max(at, 1)], name[at+1:]
}

func parent(name string) string {
	dir, _ := split(name)
	return dir
}

func join(dir, base string) string { return strings.TrimSuffix(dir, "/") + "/" + base }

// within reports whether name is dir or lies under it.
func within(name, dir string) bool {
	rest, ok := strings.CutPrefix(name, dir)
	return ok && (rest == "" || rest[0] == '/' || dir == "/")
}

// upward returns dir and each directory above it, the root last.
func upward(dir string) []string {
	dirs := []string{dir}
	for dir != "/" {
		dir = parent(dir)
		dirs = append(dirs, dir)
	}
	return dirs
}

// template reads a template's layers on the host as overlayfs would. It enters only what it has seen to be a
// directory, so no symbolic link of an image is ever followed on the host.
type template struct {
	dirs map[string]*templateDir
	// err is the first failure of the host, after which the answers are incomplete.
	err error
}

type templateDir struct {
	// layers has the directory's place in each layer that adds to it, highest first.
	layers  []string
	entries map[string]*entry
	lookups int
	names   map[string]bool // nil until the directory is listed
}

func newTemplate(layers []string) *template {
	root := &templateDir{layers: slices.Clone(layers), entries: map[string]*entry{}}
	slices.Reverse(root.layers)
	return &template{dirs: map[string]*templateDir{"/": root}}
}

func (t *template) note(err error) {
	if t.err == nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENAMETOOLONG) {
		t.err = err
	}
}

// dir returns nil unless name is a directory.
func (t *template) dir(name string) *templateDir {
	d, known := t.dirs[name]
	if !known {
		if t.lookup(name).isDir() {
			d = &templateDir{layers: t.layersOf(name), entries: map[string]*entry{}}
		}
		t.dirs[name] = d
	}
	return d
}

func (t *template) layersOf(name string) (layers []string) {
	dir, base := split(name)
	for _, layer := range t.dir(dir).layers {
		host := layer + "/" + base
		info, err := os.Lstat(host)
		if err != nil {
			t.note(err)
			continue
		}
		if !info.IsDir() {
			break
		}
		layers = append(layers, host)
		if _, err := unix.Lgetxattr(host, opaqueXattr, nil); err == nil {
			break
		}
	}
	return layers
}

func (t *template) lookup(name string) *entry {
	if name == "/" {
		return &entry{mode: fs.ModeDir | 0o755}
	}
	dir, base := split(name)
	d := t.dir(dir)
	if d == nil {
		return nil
	}
	if e := d.entries[base]; e != nil {
		return e
	}
	d.lookups++
	if d.lookups > listAfter && !t.names(d)[base] {
		return nil
	}
	e := t.find(d, base)
	if e != nil {
		d.entries[base] = e
	}
	return e
}

func (t *template) find(d *templateDir, base string) *entry {
	for _, layer := range d.layers {
		host := layer + "/" + base
		info, err := os.Lstat(host)
		if err != nil {
			t.note(err)
			continue
		}
		if info.Mode()&fs.ModeCharDevice != 0 {
			return nil // a whiteout
		}
		owner := info.Sys().(*syscall.Stat_t)
		e := &entry{mode: info.Mode(), size: info.Size(), host: host, uid: int(owner.Uid), gid: int(owner.Gid), modified: info.ModTime()}
		if e.isLink() {
			e.target, err = os.Readlink(host)
			t.note(err)
		}
		return e
	}
	return nil
}

// names includes those that a whiteout hides.
func (t *template) names(d *templateDir) map[string]bool {
	if d.names != nil {
		return d.names
	}
	d.names = map[string]bool{}
	for _, layer := range d.layers {
		entries, err := os.ReadDir(layer)
		t.note(err)
		for _, e := range entries {
			d.names[e.Name()] = true
		}
	}
	return d.names
}

// list returns the sorted names that a directory may have.
func (t *template) list(dir string) []string {
	if d := t.dir(dir); d != nil {
		return slices.Sorted(maps.Keys(t.names(d)))
	}
	return nil
}

// walk adds the paths that may be under a directory to names.
func (t *template) walk(dir string, names set) {
	for _, base := range t.list(dir) {
		names.add(join(dir, base))
		t.walk(join(dir, base), names)
	}
}

// changeSet has a sandbox's changes by path. A deletion is a nil entry.
type changeSet map[string]*entry

func newChangeSet(changes []sandbox.Change) changeSet {
	set := make(changeSet, len(changes))
	for _, c := range changes {
		if c.Deleted {
			set[c.Path] = nil
		} else {
			set[c.Path] = &entry{mode: c.Mode, size: c.Size, target: c.Target, opaque: c.Opaque, stamp: c.Stamp}
		}
	}
	return set
}

// tree is a sandbox's root: a template with changes on top.
type tree struct {
	template *template
	changes  changeSet
	merged   map[string]bool
	// work counts the bytes of the paths that resolve has looked up. Past maxWork, it gives up.
	work int
}

func newTree(t *template, changes changeSet) *tree {
	return &tree{template: t, changes: changes, merged: map[string]bool{}}
}

// merges reports whether the template's files in dir show through.
func (t *tree) merges(dir string) bool {
	merged, known := t.merged[dir]
	if !known {
		e, changed := t.changes[dir]
		merged = (!changed || e.isDir() && !e.opaque) && (dir == "/" || t.merges(parent(dir)))
		t.merged[dir] = merged
	}
	return merged
}

// lookup follows no symbolic link.
func (t *tree) lookup(name string) *entry {
	if e, changed := t.changes[name]; changed {
		return e
	}
	if name != "/" && !t.merges(parent(name)) {
		return nil
	}
	return t.template.lookup(name)
}

// resolve returns where an absolute path leads, whether or not anything is there.
func (t *tree) resolve(name string) string {
	end, _ := t.trace(name)
	return end
}

// trace is resolve, and also returns the symbolic links on the way.
func (t *tree) trace(name string) (end string, links []string) {
	return t.follow(name, func(at string) (string, bool) {
		e := t.lookup(at)
		if !e.isLink() {
			return "", false
		}
		return e.target, true
	})
}

// follow is trace for any notion of what is a link. A loop ends at one of its links.
func (t *tree) follow(name string, readlink func(string) (string, bool)) (end string, links []string) {
	at := "/"
	for rest := name; rest != "" && len(links) <= maxHops && t.work <= maxWork; {
		var part string
		part, rest, _ = strings.Cut(rest, "/")
		t.work += len(at) + lookupWork
		if part == ".." {
			at = parent(at)
		}
		if part == "" || part == "." || part == ".." {
			continue
		}
		next := join(at, part)
		target, isLink := readlink(next)
		if !isLink {
			at = next
			continue
		}
		links = append(links, next)
		if path.IsAbs(target) {
			at = "/"
		}
		rest = target + "/" + rest
	}
	return at, links
}

// place resolves all but the last element of a path.
func (t *tree) place(name string) string {
	dir, base := split(path.Clean(name))
	return path.Join(t.resolve(dir), base)
}

// at describes what a path leads to.
func (t *tree) at(name string) *entry { return t.lookup(t.resolve(name)) }

// read returns the first limit bytes of a file, or nothing unless it is regular and restorable.
func (t *tree) read(e *entry, limit int64) string {
	if !e.isRegular() || !e.restorable() {
		return ""
	}
	file, err := e.open()
	if err != nil {
		t.template.note(err)
		return ""
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, limit))
	t.template.note(err)
	return string(content)
}

// text returns the content of the configuration file or script that a path leads to.
func (t *tree) text(name string) string { return t.read(t.at(name), maxTextBytes) }
