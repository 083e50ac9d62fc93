package agent

import (
	"encoding/binary"
	"io/fs"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
)

var openHandlers = handlers{
	guest.OpWatchOpens: acked((*agent).watchOpens),
	guest.OpOpened:     replied((*agent).opened),
}

// openWatch holds the inotify instance of the one watch for opened files, if there is one. The kernel keeps its events
// until they are asked for.
type openWatch = atomic.Pointer[int]

func (a *agent) watchOpens(_ *request, paths [][]byte) error {
	closeInotify(a.opens.Swap(nil))
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("inotify_init", err)
	}
	for _, path := range paths {
		if _, err := unix.InotifyAddWatch(fd, string(path), unix.IN_OPEN|unix.IN_ONESHOT); err != nil {
			closeInotify(&fd)
			return &fs.PathError{Op: "watch", Path: string(path), Err: err}
		}
	}
	closeInotify(a.opens.Swap(&fd))
	return nil
}

func (a *agent) opened(*request, struct{}) (any, error) {
	fd := a.opens.Swap(nil)
	if fd == nil {
		return nil, refuse(guest.KindNotFound, "no files are watched")
	}
	defer closeInotify(fd)
	// Removing a file makes an event too. One about a file has no name, and so all have the same size.
	var event [unix.SizeofInotifyEvent]byte
	for {
		if n, _ := unix.Read(*fd, event[:]); n < len(event) {
			return false, nil
		}
		if binary.NativeEndian.Uint32(event[4:])&(unix.IN_OPEN|unix.IN_Q_OVERFLOW) != 0 {
			return true, nil
		}
	}
}

// closeInotify does not wait, since Linux takes many milliseconds to close an instance that has watches.
func closeInotify(fd *int) {
	if fd != nil {
		go func() { _ = unix.Close(*fd) }()
	}
}
