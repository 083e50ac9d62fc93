package agent

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path"
	"runtime"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

const (
	maxWatchedDirs = 8192
	watchMask      = unix.IN_CREATE | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_DELETE | unix.IN_MOVE |
		unix.IN_DELETE_SELF | unix.IN_MOVE_SELF | unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK
)

// notifier turns inotify's events for one tree into FileEvents. The lock of its watch guards it.
type notifier struct {
	file      *os.File
	fd        int
	root      string
	recursive bool
	emit      func(wiretypes.FileEvent)
	// dirs has the path, relative to root, of each watch descriptor.
	dirs map[int]string
	// draft is the last draft of writeFile that was renamed, and cookie ties that to its new name.
	draft  string
	cookie uint32
}

func newNotifier(root string, recursive bool, emit func(wiretypes.FileEvent)) (*notifier, error) {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("inotify_init", err)
	}
	n := &notifier{file: os.NewFile(uintptr(fd), "inotify"), fd: fd, root: root, recursive: recursive, emit: emit, dirs: map[int]string{}}
	if err := n.enter(".", false); err != nil {
		_ = n.file.Close()
		return nil, err
	}
	return n, nil
}

// enter watches dir, and if the watch is recursive all below it. With announce it reports what it finds
// there as created, since that may have come before the watch did.
func (n *notifier) enter(dir string, announce bool) error {
	tooMany := refuse(guest.KindTooLarge, "%s is too large to watch: the limits are %d directories, of %d names each", n.root, maxWatchedDirs, guest.MaxListed)
	if len(n.dirs) >= maxWatchedDirs {
		return tooMany
	}
	full, mask := n.root+"/"+dir, uint32(watchMask)
	if dir != "." {
		mask |= unix.IN_DONT_FOLLOW
	}
	wd, err := unix.InotifyAddWatch(n.fd, full, mask)
	if errors.Is(err, unix.ENOSPC) {
		return tooMany
	} else if err != nil {
		return &fs.PathError{Op: "watch", Path: full, Err: err}
	}
	n.dirs[wd] = dir
	if !n.recursive {
		return nil
	}
	names, err := namesIn(full, guest.MaxListed)
	if err != nil {
		return err
	} else if len(names) > guest.MaxListed {
		return tooMany
	}
	for _, name := range names {
		child := path.Join(dir, name)
		if announce && !isDraft(name) {
			n.emit(wiretypes.FileEvent{Change: wiretypes.ChangeCreate, Path: child})
		}
		if info, err := os.Lstat(full + "/" + name); err == nil && info.IsDir() {
			if err := n.enter(child, announce); err != nil && !vanished(err) {
				return err
			}
		}
	}
	return nil
}

// leave stops watching dir and all below it.
func (n *notifier) leave(dir string) {
	for wd, watched := range n.dirs {
		if watched == dir || strings.HasPrefix(watched, dir+"/") {
			_, _ = unix.InotifyRmWatch(n.fd, uint32(wd)) // it may have been removed since
			delete(n.dirs, wd)
		}
	}
}

// follow reads events as they come, until the file is closed.
func (n *notifier) follow(lock sync.Locker) {
	raw, err := n.file.SyscallConn()
	for err == nil {
		err = raw.Read(func(uintptr) bool {
			lock.Lock()
			defer lock.Unlock()
			return n.readOnce()
		})
		runtime.Gosched() // as in command.collect
	}
}

// drain reads what the kernel holds now. Its queue is bounded, but a busy writer may refill it for ever.
func (n *notifier) drain() {
	const maxReads = 64
	for reads := 0; reads < maxReads && n.readOnce(); {
		reads++
	}
}

// readOnce reports whether there was anything to read.
func (n *notifier) readOnce() bool {
	buf := readBuffers.Get().(*[64 << 10]byte)
	defer readBuffers.Put(buf)
	size, _ := plainFile(n.fd).Read(buf[:])
	for rest := buf[:size]; len(rest) >= unix.SizeofInotifyEvent; {
		field := func(i int) uint32 { return binary.NativeEndian.Uint32(rest[4*i:]) }
		end := unix.SizeofInotifyEvent + field(3)
		n.translate(int(int32(field(0))), field(1), field(2), unix.ByteSliceToString(rest[unix.SizeofInotifyEvent:end]))
		rest = rest[end:]
	}
	return size > 0
}

func (n *notifier) translate(wd int, mask, cookie uint32, name string) {
	dir, known := n.dirs[wd]
	changed := path.Join(dir, name)
	emit := func(change wiretypes.Change) { n.emit(wiretypes.FileEvent{Change: change, Path: changed}) }
	lost := func() { n.emit(wiretypes.FileEvent{Change: wiretypes.ChangeOverflow}) }
	tree := n.recursive && mask&unix.IN_ISDIR != 0
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		lost()
	case mask&unix.IN_IGNORED != 0:
		delete(n.dirs, wd)
	case !known, name == "" && dir != ".": // its parent reports on a directory too
	case isDraft(name):
		if mask&unix.IN_MOVED_FROM != 0 {
			n.draft, n.cookie = name, cookie
		}
	case mask&unix.IN_MOVED_TO != 0 && n.draft != "" && cookie == n.cookie:
		// To a caller, writeFile writes the file that it names.
		if strings.HasPrefix(n.draft, draftOfNew) {
			emit(wiretypes.ChangeCreate)
		}
		emit(wiretypes.ChangeWrite)
	case mask&(unix.IN_CREATE|unix.IN_MOVED_TO) != 0:
		emit(wiretypes.ChangeCreate)
		if tree {
			if err := n.enter(changed, mask&unix.IN_CREATE != 0); err != nil && !vanished(err) {
				lost()
			}
		}
	case mask&(unix.IN_MOVED_FROM|unix.IN_MOVE_SELF) != 0:
		emit(wiretypes.ChangeRename)
		if tree {
			n.leave(changed)
		}
	case mask&(unix.IN_DELETE|unix.IN_DELETE_SELF) != 0:
		emit(wiretypes.ChangeRemove)
	case mask&unix.IN_MODIFY != 0:
		emit(wiretypes.ChangeWrite)
	case mask&unix.IN_ATTRIB != 0:
		emit(wiretypes.ChangeChmod)
	}
}

// writeFile writes a draft under one of these prefixes, and then renames it.
const (
	draftOfNew = ".paddock-new-"
	draftOfOld = ".paddock-old-"
)

func isDraft(name string) bool {
	return strings.HasPrefix(name, draftOfNew) || strings.HasPrefix(name, draftOfOld)
}
