package disk

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// inode is a file, with only what is the same wherever its layer was unpacked.
type inode struct {
	mode, uid, gid uint32
	mtime          unix.Timespec
	size           int64
	device         uint64
	// links counts within the image. On the host, other layers may add to it.
	links  uint32
	xattrs []xattr
	// target is a symbolic link's.
	target string
	// entries are a directory's, with "." and "..", in the order of their names.
	entries []entry

	// The rest is set by the writer.
	number uint64
	block  uint32
	inline bool
	copied bool
}

type entry struct {
	name string
	node *inode
}

type xattr struct{ name, value string }

func (n *inode) is(kind uint32) bool { return n.mode&unix.S_IFMT == kind }

// adopt makes children the entries of a directory.
func (n *inode) adopt(parent *inode, children []entry) {
	n.entries = append([]entry{{".", n}, {"..", parent}}, children...)
	slices.SortFunc(n.entries, func(a, b entry) int { return strings.Compare(a.name, b.name) })
	for _, e := range n.entries {
		e.node.links++
	}
}

// tree reads layers. It goes by descriptors, so it follows no link and minds no path's length.
type tree struct {
	ctx context.Context
	// inodes has each once, the root first, in the order of a walk by name.
	inodes []*inode
	// linked has the current layer's files that have other names, by their number on the host.
	linked map[uint64]*inode
	// tops are the layers.
	tops []*inode
	buf  []byte
}

func readTree(ctx context.Context, layers []string) (*tree, error) {
	root := &inode{mode: unix.S_IFDIR | 0o755}
	t := &tree{ctx: ctx, inodes: []*inode{root}, buf: make([]byte, 64<<10)}
	var children []entry
	for i, layer := range layers {
		// Overlayfs takes nothing from a lower layer's own directory, and its times differ between nodes.
		top := &inode{mode: unix.S_IFDIR | 0o755}
		t.inodes, t.tops, t.linked = append(t.inodes, top), append(t.tops, top), map[uint64]*inode{}
		if err := within(unix.AT_FDCWD, layer+"/.", func(dir *os.File) error { return t.readDir(dir, top, root) }); err != nil {
			return nil, err
		}
		children = append(children, entry{strconv.Itoa(i), top})
	}
	root.adopt(root, children)
	return t, nil
}

// within calls do with an open directory.
func within(parent int, name string, do func(*os.File) error) error {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	dir := os.NewFile(uintptr(fd), name)
	defer func() { _ = dir.Close() }()
	return do(dir)
}

// pathError gathers the names on the way up from a failure.
type pathError struct {
	path string
	err  error
}

func (e *pathError) Error() string { return fmt.Sprintf("%.300q: %v", e.path, e.err) }
func (e *pathError) Unwrap() error { return e.err }

func at(name string, err error) error {
	if inner, ok := errors.AsType[*pathError](err); ok {
		return &pathError{name + "/" + inner.path, inner.err}
	}
	return &pathError{name, err}
}

func (t *tree) readDir(dir *os.File, self, parent *inode) error {
	if err := t.ctx.Err(); err != nil {
		return err
	}
	names, err := dir.Readdirnames(0)
	if err != nil {
		return err
	}
	slices.Sort(names)
	children := make([]entry, len(names))
	for i, name := range names {
		node, err := t.read(int(dir.Fd()), name, self)
		if err != nil {
			return at(name, err)
		}
		children[i] = entry{name, node}
	}
	self.adopt(parent, children)
	return nil
}

func (t *tree) read(dir int, name string, parent *inode) (n *inode, err error) {
	var st unix.Stat_t
	if err := unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return nil, err
	}
	if n := t.linked[st.Ino]; n != nil {
		return n, nil
	}
	n = &inode{mode: st.Mode, uid: st.Uid, gid: st.Gid, mtime: st.Mtim, device: st.Rdev}
	t.inodes = append(t.inodes, n)
	if n.is(unix.S_IFCHR) && st.Rdev == 0 {
		*n = inode{mode: unix.S_IFCHR} // A whiteout has the time at which it was unpacked.
		return n, nil
	}
	if n.xattrs, err = t.readXattrs("/proc/self/fd/" + strconv.Itoa(dir) + "/" + name); err != nil {
		return nil, err
	}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		return n, within(dir, name, func(dir *os.File) error { return t.readDir(dir, n, parent) })
	case unix.S_IFREG:
		n.size = st.Size
	case unix.S_IFLNK:
		size, err := unix.Readlinkat(dir, name, t.buf)
		if err != nil {
			return nil, err
		}
		n.target, n.size = string(t.buf[:size]), int64(size)
	}
	if st.Nlink > 1 {
		t.linked[st.Ino] = n
	}
	return n, nil
}

// readXattrs leaves out those that the host added for itself, such as SELinux's labels.
func (t *tree) readXattrs(path string) ([]xattr, error) {
	size, err := unix.Llistxattr(path, t.buf)
	if errors.Is(err, unix.ENOTSUP) || err == nil && size == 0 {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("list extended attributes: %w", err)
	}
	var xattrs []xattr
	for _, name := range slices.Sorted(strings.SplitSeq(string(t.buf[:size]), "\x00")) {
		switch name {
		case "security.capability", "system.posix_acl_access", "system.posix_acl_default", "trusted.overlay.opaque", "trusted.overlay.origin":
		default:
			if !strings.HasPrefix(name, "user.") {
				continue
			}
		}
		size, err := unix.Lgetxattr(path, name, t.buf)
		if err != nil {
			return nil, fmt.Errorf("read the attribute %q: %w", name, err)
		}
		xattrs = append(xattrs, xattr{name, string(t.buf[:size])})
	}
	return xattrs, nil
}
