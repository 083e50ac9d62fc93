package agent

import (
	"context"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path"
	"runtime"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

var watchHandlers = handlers{
	guest.OpWatch:       acked((*agent).watch),
	guest.OpWatchEvents: with((*agent).watchEvents),
	guest.OpEndWatch:    acked((*agent).endWatch),
}

// maxWatches stays below the 128 inotify instances that Linux gives a user.
const maxWatches = 64

// watches is the agent's watches by id. Its zero value is ready.
type watches struct {
	mu   sync.Mutex
	byID map[string]*watch
}

// watch queues the changes that its notifier sees.
type watch struct {
	mu       sync.Mutex
	notifier *notifier // nil once the watch has ended
	events   []wiretypes.FileEvent
	// first is the number of events[0], and sent that of the first event that nobody was given.
	first, sent int64
	// cost is that of all events, and unsent that of those from sent on.
	cost, unsent int
	changed      chan struct{} // is closed and replaced when there is something new
	// abandoned says that the last call for events was cut while it waited.
	abandoned bool
}

func (a *agent) watch(_ *request, spec guest.WatchArgs) error {
	dir, err := directoryOf(spec.FileArgs)
	if err != nil {
		return err
	}
	a.watches.mu.Lock()
	defer a.watches.mu.Unlock()
	if a.watches.byID[spec.ID] != nil {
		return nil
	}
	if len(a.watches.byID) >= maxWatches {
		a.watches.endAbandoned()
	}
	if len(a.watches.byID) >= maxWatches {
		return refuse(guest.KindConflict, "the sandbox has %d watches, which is the limit; end one first", maxWatches)
	}
	w := &watch{changed: make(chan struct{})}
	if w.notifier, err = newNotifier(dir, spec.Recursive, w.add); err != nil {
		return err
	}
	if a.watches.byID == nil {
		a.watches.byID = map[string]*watch{}
	}
	a.watches.byID[spec.ID] = w
	go w.notifier.follow(&w.mu)
	return nil
}

func (a *agent) endWatch(_ *request, id string) error {
	a.watches.mu.Lock()
	defer a.watches.mu.Unlock()
	a.watches.end(id)
	return nil
}

// end needs all.mu.
func (all *watches) end(id string) {
	w := all.byID[id]
	if w == nil {
		return
	}
	delete(all.byID, id)
	w.mu.Lock()
	notifier := w.notifier
	w.notifier = nil
	w.announce()
	w.mu.Unlock()
	_ = notifier.file.Close() // waits for follow, which may need w.mu
}

// endAbandoned makes room. A reader whose sandbox was paused or forked under it cannot end its watch.
// It needs all.mu.
func (all *watches) endAbandoned() {
	for id, w := range all.byID {
		w.mu.Lock()
		abandoned := w.abandoned
		w.mu.Unlock()
		if abandoned {
			all.end(id)
		}
	}
}

func (a *agent) watchEvents(req *request, poll guest.PollArgs) error {
	a.watches.mu.Lock()
	w := a.watches.byID[poll.ID]
	a.watches.mu.Unlock()
	if w == nil {
		return noWatch(poll.ID)
	}
	ctx, cancel := context.WithTimeout(req.ctx, poll.Wait)
	defer cancel()
	events, next, err := w.take(ctx, poll)
	if err != nil {
		return err
	}
	req.PutJSON(wire.TypeValue, len(events))
	for _, event := range events {
		req.PutJSON(wire.TypeValue, event)
		if err := req.Spill(); err != nil {
			return err
		}
	}
	req.PutJSON(wire.TypeValue, next)
	return nil
}

func noWatch(id string) error { return refuse(guest.KindNotFound, "no watch has the id %q", id) }

// take discards what comes before poll.From, and returns the rest as soon as there is any or ctx is done.
func (w *watch) take(ctx context.Context, poll guest.PollArgs) (events []wiretypes.FileEvent, next int64, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	from := poll.From
	if from < 0 {
		from = w.sent
	}
	if from < w.first || from > w.sent {
		return nil, 0, refuse(guest.KindInvalid, "from is %d, but the watch can go on only from %d to %d", from, w.first, w.sent)
	}
	for _, event := range w.events[:from-w.first] {
		w.cost -= guest.EventCost(event.Path)
	}
	w.events, w.first = slices.Delete(w.events, 0, int(from-w.first)), from

	if w.notifier != nil {
		w.notifier.drain() // a change that came before the call must be in its answer
	}
	for w.notifier != nil && len(w.events) == 0 && ctx.Err() == nil {
		changed := w.changed
		w.mu.Unlock()
		_ = await(ctx, changed)
		w.mu.Lock()
	}
	if w.notifier == nil {
		return nil, 0, noWatch(poll.ID)
	}
	w.abandoned = errors.Is(ctx.Err(), context.Canceled)
	if w.abandoned {
		return nil, 0, ctx.Err()
	}
	w.sent, w.unsent = w.first+int64(len(w.events)), 0
	return slices.Clone(w.events), w.sent, nil
}

// add needs w.mu.
func (w *watch) add(event wiretypes.FileEvent) {
	// Events that were sent stay until the next call, and must not take the room of new ones.
	cost := guest.EventCost(event.Path)
	if w.unsent+cost > guest.MaxEventBytes || w.cost+cost > 2*guest.MaxEventBytes {
		event, cost = wiretypes.FileEvent{Change: wiretypes.ChangeOverflow}, guest.EventCost("")
	}
	// A repeat adds nothing to an event that nobody has seen yet. A full queue cannot take even that.
	if n := len(w.events); n > 0 && w.events[n-1] == event && (w.unsent > 0 || w.cost > 2*guest.MaxEventBytes) {
		return
	}
	w.events, w.cost, w.unsent = append(w.events, event), w.cost+cost, w.unsent+cost
	w.announce()
}

func (w *watch) announce() {
	close(w.changed)
	w.changed = make(chan struct{})
}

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
