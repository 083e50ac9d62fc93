package wire

import (
	"errors"
	"strconv"

	"golang.org/x/sys/unix"
)

// AttrOf describes an open file.
func AttrOf(fd int) (Attr, error) {
	var s unix.Stat_t
	if err := unix.Fstat(fd, &s); err != nil {
		return Attr{}, err
	}
	return Attr{
		Inode: s.Ino, Size: uint64(s.Size), Blocks: uint64(s.Blocks),
		Atime: timeOf(s.Atim), Mtime: timeOf(s.Mtim), Ctime: timeOf(s.Ctim),
		Mode: s.Mode, Links: uint32(s.Nlink), UID: s.Uid, GID: s.Gid,
	}, nil
}

func timeOf(t unix.Timespec) Time { return Time{Seconds: t.Sec, Nanos: uint32(t.Nsec)} }

// Apply sets the named fields of an open file, which may have been opened with O_PATH. It follows no
// symbolic link, and makes no program that would run as its owner or its group.
func Apply(fd int, set Fields, to Attr) error {
	now, err := AttrOf(fd)
	if err != nil {
		return err
	}
	kind := now.Mode & unix.S_IFMT
	if set&SetSize != 0 {
		if kind != unix.S_IFREG {
			return unix.EINVAL
		}
		if err := unix.Truncate(ProcPath(fd), int64(to.Size)); err != nil {
			return err
		}
	}
	if set&(SetUID|SetGID) != 0 {
		uid, gid := pick(set&SetUID, int(to.UID), -1), pick(set&SetGID, int(to.GID), -1)
		if err := unix.Fchownat(fd, "", uid, gid, unix.AT_EMPTY_PATH); err != nil {
			return err
		}
	}
	if set&SetMode != 0 && kind != unix.S_IFLNK {
		mode := to.Mode & 0o7777
		if kind != unix.S_IFDIR {
			mode &^= unix.S_ISUID | unix.S_ISGID
		}
		if err := unix.Chmod(ProcPath(fd), mode); err != nil {
			return err
		}
	}
	if set&(SetAtime|SetMtime) != 0 {
		keep := unix.Timespec{Nsec: unix.UTIME_OMIT}
		return unix.UtimesNano(ProcPath(fd), []unix.Timespec{
			pick(set&SetAtime, to.Atime.spec(), keep), pick(set&SetMtime, to.Mtime.spec(), keep),
		})
	}
	return nil
}

// ProcPath names the very file that fd is open on, even if that is a symbolic link.
func ProcPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func (t Time) spec() unix.Timespec { return unix.Timespec{Sec: t.Seconds, Nsec: int64(t.Nanos)} }

func pick[T any](named Fields, value, otherwise T) T {
	if named != 0 {
		return value
	}
	return otherwise
}

// ErrnoOf returns the errno in err: 0 for nil, and EIO if it has none.
func ErrnoOf(err error) unix.Errno {
	if err == nil {
		return 0
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno
	}
	return unix.EIO
}

// ReadAt fills buf from an open file, and returns less only at the file's end.
func ReadAt(fd int, buf []byte, offset int64) ([]byte, error) {
	for got := 0; got < len(buf); {
		n, err := unix.Pread(fd, buf[got:], offset+int64(got))
		if err != nil {
			return nil, err
		}
		if n == 0 {
			return buf[:got], nil
		}
		got += n
	}
	return buf, nil
}

// WriteAt writes all of data to an open file.
func WriteAt(fd int, data []byte, offset int64) error {
	for len(data) > 0 {
		n, err := unix.Pwrite(fd, data, offset)
		if err != nil {
			return err
		}
		data, offset = data[n:], offset+int64(n)
	}
	return nil
}
