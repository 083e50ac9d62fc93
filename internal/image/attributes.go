package image

import (
	"archive/tar"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/xattr"
)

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
