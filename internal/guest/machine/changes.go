package machine

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/changes"
)

// changeLister walks overlayfs's upper directory, and reads no file's contents. The guest runs meanwhile, so a
// file that vanishes or changes its type is left out.
type changeLister struct {
	out *changes.Writer
	// merged is the overlay itself.
	merged int
	// omit lists the paths that are left out, with all under them.
	omit []string
	// newest is the latest ctime seen.
	newest int64
	buf    [changes.MaxPath]byte
}

func writeChanges(w io.Writer, upper, merged string, omit []string) error {
	return withOverlay(upper, merged, func(dir *os.File, mergedFD int) error {
		l := &changeLister{out: changes.NewWriter(w), merged: mergedFD, omit: omit}
		if err := l.addEntries(dir, ""); err != nil {
			return err
		}
		awaitTickAfter(l.newest)
		return l.out.Flush()
	})
}

// awaitTickAfter makes sure that the next write to a file gives it another ctime. The kernel takes those from a
// clock that moves only every few milliseconds. A ctime far ahead is from before the host set the clock back.
func awaitTickAfter(ctime int64) {
	const longestTick = 20 * time.Millisecond
	var now unix.Timespec
	for unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) == nil && now.Nano() <= ctime && ctime-now.Nano() < int64(longestTick) {
		time.Sleep(time.Millisecond)
	}
}

// addEntries adds all that lies in dir. It takes a few names at a time, since init has little memory.
func (l *changeLister) addEntries(dir *os.File, name string) error {
	fd := int(dir.Fd())
	for {
		bases, err := dir.Readdirnames(128)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return unlessReplaced(name, err)
		}
		for _, base := range bases {
			if child := name + "/" + base; len(child) <= changes.MaxPath && !slices.Contains(l.omit, child) {
				if err := l.add(fd, base, child); err != nil {
					return err
				}
			}
		}
	}
}

func (l *changeLister) add(dir int, base, name string) error {
	var st unix.Stat_t
	if err := unix.Fstatat(dir, base, &st, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return unlessReplaced(name, err)
	}
	entry := changes.Entry{Path: name, Mode: st.Mode, Size: st.Size, Inode: st.Ino, Changed: st.Ctim.Nano()}
	l.newest = max(l.newest, entry.Changed)
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFCHR:
		entry.Deleted = st.Rdev == 0
	case unix.S_IFLNK:
		n, err := unix.Readlinkat(dir, base, l.buf[:])
		if err != nil {
			return unlessReplaced(name, err)
		}
		entry.Target = string(l.buf[:n])
	case unix.S_IFDIR:
		return l.addDir(dir, base, entry)
	}
	return l.out.Write(entry)
}

func (l *changeLister) addDir(parent int, base string, entry changes.Entry) error {
	how := &unix.OpenHow{Flags: unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(parent, base, how)
	if err != nil {
		return unlessReplaced(entry.Path, err)
	}
	has := func(xattr string) bool {
		_, err := unix.Fgetxattr(fd, xattr, nil)
		return err == nil
	}
	renamed := has(redirectXattr)
	entry.Opaque = renamed || has(opaqueXattr)
	// A directory that has moved shows the layers' files of its old path, so all that the guest sees there is a change.
	if renamed {
		_ = unix.Close(fd)
		if fd, err = unix.Openat2(l.merged, entry.Path[1:], how); err != nil {
			return unlessReplaced(entry.Path, err)
		}
	}
	dir := os.NewFile(uintptr(fd), entry.Path)
	defer func() { _ = dir.Close() }()
	if err := l.out.Write(entry); err != nil {
		return err
	}
	return l.addEntries(dir, entry.Path)
}

// unlessReplaced drops the errors which say that a file has gone, or is of another type by now.
func unlessReplaced(name string, err error) error {
	if vanished(err) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.EINVAL) {
		return nil
	}
	return fmt.Errorf("read %.200q: %w", name, err)
}
