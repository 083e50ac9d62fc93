package agent

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// moveWatch tells whether anything on the way to some paths was renamed or removed, even if it is back in its place.
type moveWatch struct {
	// mu guards inotify, which is -1 once it is closed. Its events are never read: one is enough, for good.
	mu      sync.Mutex
	inotify int
}

func newMoveWatch() (*moveWatch, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("inotify_init", err)
	}
	return &moveWatch{inotify: fd}, nil
}

// add watches each directory and link that an absolute path leads through, and its end, which it returns. It goes
// from the top down, and looks at a name only once that is watched, so nothing can be swapped unseen meanwhile.
func (w *moveWatch) add(path string) (string, error) {
	const moved = unix.IN_MOVE_SELF | unix.IN_DELETE_SELF | unix.IN_DONT_FOLLOW | unix.IN_MASK_ADD
	resolved, rest := "/", path
	for links := 0; rest != ""; {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		next := filepath.Join(resolved, name)
		if _, err := unix.InotifyAddWatch(w.inotify, next, moved); err != nil {
			return "", &fs.PathError{Op: "watch", Path: next, Err: err}
		}
		target, err := os.Readlink(next)
		if errors.Is(err, unix.EINVAL) {
			resolved = next
			continue
		} else if err != nil {
			return "", err
		}
		// A link that has a second name is not deleted with its first. Only its count of names changes.
		if _, err := unix.InotifyAddWatch(w.inotify, next, moved|unix.IN_ATTRIB); err != nil {
			return "", &fs.PathError{Op: "watch", Path: next, Err: err}
		}
		links++
		if links > maxLinks {
			return "", &fs.PathError{Op: "watch", Path: path, Err: unix.ELOOP}
		}
		if filepath.IsAbs(target) {
			resolved = "/"
		}
		rest = target + "/" + rest
	}
	return resolved, nil
}

// happened is also true if that can no longer be told.
func (w *moveWatch) happened() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	queued, err := unix.IoctlGetInt(w.inotify, unix.TIOCINQ)
	return err != nil || queued > 0
}

func (w *moveWatch) close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	_ = unix.Close(w.inotify)
	w.inotify = -1
}
