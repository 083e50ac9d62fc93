package image

import (
	"archive/tar"
	"errors"
	"io"
	"os"
	"path"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/xattr"
)

const (
	opaqueXattr = "trusted.overlay.opaque"
	// originXattr, left empty, tells overlayfs that a directory may hold whiteouts. Without it they
	// show in the listing of a directory that only one layer has.
	originXattr = "trusted.overlay.origin"
	blockBytes  = 4096
)

// disk writes a layer in the form that overlayfs reads. The tree gives it only paths that lead
// through directories, and the kernel is asked to hold it to that.
type disk struct {
	root int
	// Entries come directory by directory, so the last one is kept open.
	dirPath string
	dir     int
	buffer  []byte
	// bytes estimates the room taken.
	bytes int64
}

func openDisk(root string) (*disk, error) {
	fd, err := unix.Open(root, unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: root, Err: err}
	}
	return &disk{root: fd, buffer: make([]byte, 256<<10), bytes: blockBytes}, nil
}

func (d *disk) close() {
	d.leave()
	_ = unix.Close(d.root)
}

func (d *disk) leave() {
	if d.dirPath != "" {
		_ = unix.Close(d.dir)
		d.dirPath = ""
	}
}

// openBeneath opens a directory under root, and follows no symlink.
func openBeneath(root int, p string) (int, error) {
	how := unix.OpenHow{Flags: unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS}
	for {
		if fd, err := unix.Openat2(root, p, &how); !errors.Is(err, unix.EINTR) {
			return fd, err
		}
	}
}

// byDescriptor names a file for the calls that take no directory, however long its path is.
func byDescriptor(dir int, name string) string {
	return "/proc/self/fd/" + strconv.Itoa(dir) + "/" + name
}

// in calls do with p's open parent and its last name.
func (d *disk) in(p string, do func(dir int, name string) error) error {
	if parent := path.Dir(p); parent != d.dirPath {
		d.leave()
		fd, err := openBeneath(d.root, parent)
		if err != nil {
			return err
		}
		d.dir, d.dirPath = fd, parent
	}
	return do(d.dir, path.Base(p))
}

// mkdir leaves the attributes to finish, so that the children inherit and disturb none.
func (d *disk) mkdir(p string) error {
	d.bytes += blockBytes
	return d.in(p, func(dir int, name string) error { return unix.Mkdirat(dir, name, 0o700) })
}

func (d *disk) file(p string, attrs *attributes, content io.Reader) error {
	return d.in(p, func(dir int, name string) error {
		fd, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
		if err != nil {
			return err
		}
		f := os.NewFile(uintptr(fd), name)
		// Hiding the file's ReadFrom makes the copy use our buffer.
		n, err := io.CopyBuffer(struct{ io.Writer }{f}, content, d.buffer)
		d.bytes += (n + blockBytes - 1) / blockBytes * blockBytes
		if err == nil {
			err = attrs.apply(fd)
		}
		if err := errors.Join(err, f.Close()); err != nil {
			return err
		}
		return attrs.applyTime(dir, name)
	})
}

func (d *disk) fifo(p string, attrs *attributes) error {
	return d.in(p, func(dir int, name string) error {
		if err := unix.Mknodat(dir, name, unix.S_IFIFO, 0); err != nil {
			return err
		}
		if err := unix.Fchownat(dir, name, attrs.uid, attrs.gid, unix.AT_SYMLINK_NOFOLLOW); err != nil {
			return err
		}
		if err := unix.Fchmodat(dir, name, attrs.mode, 0); err != nil {
			return err
		}
		return attrs.applyTime(dir, name)
	})
}

func (d *disk) symlink(p, target string, attrs *attributes) error {
	return d.in(p, func(dir int, name string) error {
		if err := unix.Symlinkat(target, dir, name); err != nil {
			return err
		}
		if err := unix.Fchownat(dir, name, attrs.uid, attrs.gid, unix.AT_SYMLINK_NOFOLLOW); err != nil {
			return err
		}
		return attrs.applyTime(dir, name)
	})
}

func (d *disk) whiteout(p string) error {
	return d.in(p, func(dir int, name string) error { return unix.Mknodat(dir, name, unix.S_IFCHR, 0) })
}

// link makes p another name for the file old, of the given lower layer or else of this one.
func (d *disk) link(p string, layer lower, old string) error {
	root := d.root
	if other, ok := layer.(*disk); ok {
		root = other.root
	}
	from, err := openBeneath(root, path.Dir(old))
	if err != nil {
		return err
	}
	defer unix.Close(from)
	err = d.in(p, func(dir int, name string) error { return unix.Linkat(from, path.Base(old), dir, name, 0) })
	if errors.Is(err, unix.EMLINK) {
		return invalid("%.200q has more hard links than the node's file system allows", old)
	}
	return err
}

func (d *disk) remove(p string) error {
	return d.in(p, func(dir int, name string) error { return os.RemoveAll(byDescriptor(dir, name)) })
}

// finish gives the directory p, and all under it, their attributes and overlayfs's marks.
func (d *disk) finish(p string, dir *node) error {
	whiteouts := false
	for name, child := range dir.children {
		whiteouts = whiteouts || child.kind == kindWhiteout
		if child.kind == kindDir {
			if err := d.finish(path.Join(p, name), child); err != nil {
				return err
			}
		}
	}
	fd, err := openBeneath(d.root, p)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if dir.opaque {
		err = unix.Fsetxattr(fd, opaqueXattr, []byte("y"), 0)
	}
	if whiteouts && err == nil {
		err = unix.Fsetxattr(fd, originXattr, nil, 0)
	}
	if err != nil {
		return &os.PathError{Op: "set overlayfs's xattrs (the cache needs root, and a file system such as ext4 or XFS) on", Path: p, Err: err}
	}
	if err := dir.attrs.apply(fd); err != nil {
		return err
	}
	return dir.attrs.applyTime(fd, ".")
}

// An unpacked layer serves as a lower one for unpacking the next.

func (d *disk) lookup(p string) (*node, error) {
	n := &node{}
	return n, d.in(p, func(dir int, name string) error {
		var st unix.Stat_t
		err := unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW)
		if errors.Is(err, unix.ENOENT) {
			return nil
		} else if err != nil {
			return err
		}
		switch st.Mode & unix.S_IFMT {
		case unix.S_IFDIR:
			_, err = unix.Lgetxattr(byDescriptor(dir, name), opaqueXattr, nil)
			n.kind, n.opaque = kindDir, err == nil
			if errors.Is(err, unix.ENODATA) || errors.Is(err, unix.ENOTSUP) {
				return nil
			}
		case unix.S_IFLNK:
			n.kind = kindSymlink
			n.target, err = os.Readlink(byDescriptor(dir, name))
		case unix.S_IFCHR:
			n.kind = kindWhiteout
		default:
			n.kind = kindFile
		}
		return err
	})
}

func (d *disk) attributes(p string) (*attributes, error) {
	a := &attributes{}
	return a, d.in(p, func(dir int, name string) (err error) {
		var st unix.Stat_t
		if err := unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW); err != nil {
			return err
		}
		a.uid, a.gid, a.mode, a.mtime = int(st.Uid), int(st.Gid), st.Mode&0o7777, time.Unix(st.Mtim.Unix())
		a.xattrs, err = xattr.Read(byDescriptor(dir, name))
		return err
	})
}

func (d *disk) top() ([]string, error) {
	f, err := os.Open(byDescriptor(d.root, "."))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return f.Readdirnames(0)
}

// attributes is what a file has besides its name and content.
type attributes struct {
	uid, gid int
	mode     uint32
	mtime    time.Time
	xattrs   xattr.Set
}

// plainDir is for a directory that nothing describes.
func plainDir() *attributes {
	return &attributes{mode: 0o755, mtime: time.Unix(0, 0)}
}

func attributesOf(h *tar.Header) (*attributes, error) {
	if h.Uid < 0 || h.Uid > maxOwner || h.Gid < 0 || h.Gid > maxOwner {
		return nil, invalid("its owner %d:%d is out of range", h.Uid, h.Gid)
	}
	return &attributes{uid: h.Uid, gid: h.Gid, mode: uint32(h.Mode & 0o7777), mtime: h.ModTime, xattrs: xattr.FromRecords(h.PAXRecords)}, nil
}

// apply gives an open file the attributes. A change of owner clears setuid bits and capabilities,
// so it comes first.
func (a *attributes) apply(fd int) error {
	if err := unix.Fchown(fd, a.uid, a.gid); err != nil {
		return err
	}
	for name, value := range a.xattrs {
		if err := unix.Fsetxattr(fd, name, []byte(value), 0); err != nil && !a.unfit(err) {
			return err
		}
	}
	return unix.Fchmod(fd, a.mode)
}

// unfit says whether err means that the file system cannot hold such an xattr, which is then left out.
func (a *attributes) unfit(err error) bool {
	// ext4 keeps a file's xattrs in one block, and says ENOSPC when that is full.
	if errors.Is(err, unix.ENOSPC) {
		return a.xattrs.Bytes()+32*len(a.xattrs) > blockBytes*3/4
	}
	return errors.Is(err, unix.ENOTSUP) || errors.Is(err, unix.E2BIG) || errors.Is(err, unix.ERANGE) ||
		errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EACCES)
}

func (a *attributes) applyTime(dir int, name string) error {
	t := unix.Timespec{Sec: a.mtime.Unix(), Nsec: int64(a.mtime.Nanosecond())}
	return unix.UtimesNanoAt(dir, name, []unix.Timespec{t, t}, unix.AT_SYMLINK_NOFOLLOW)
}
