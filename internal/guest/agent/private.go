package agent

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
)

var privateHandlers = handlers{
	guest.OpPrivate: acked((*agent).makePrivate),
	guest.OpIntact:  replied((*agent).intact),
}

// views holds the sandbox's private view, if it has one.
type views struct {
	mu      sync.Mutex
	private *view
}

// view is a mount namespace in which some paths lead to a tmpfs that is mounted nowhere else.
//
// A mount namespace belongs to a thread. No thread stays in this one: a call enters it for as long as it needs to.
type view struct {
	shared, own *os.File
	// mounts has the file that each private path must lead to.
	mounts map[string]fileID
	moves  *moveWatch
}

type fileID struct{ device, inode uint64 }

func idOf(info *unix.Stat_t) fileID { return fileID{info.Dev, info.Ino} }

func (v *views) current() (*view, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.private == nil {
		return nil, refuse(guest.KindConflict, "the sandbox has no private view")
	}
	return v.private, nil
}

func (a *agent) makePrivate(_ *request, args guest.PrivateArgs) error {
	a.views.mu.Lock()
	defer a.views.mu.Unlock()
	if a.views.private != nil {
		a.views.private.close()
		a.views.private = nil
	}
	if err := a.commands.marked.check(); err != nil {
		return err
	}
	points, err := mountPoints(args)
	if err != nil {
		return err
	}
	v := &view{mounts: map[string]fileID{}}
	if err = v.build(a.commands.proc, points); err == nil {
		a.views.private = v
		return nil
	}
	v.close()
	switch {
	case errors.Is(err, unix.ENOSYS):
		return unsupported(err)
	case kindOf(err) == guest.KindInvalid: // The guest can cause these, and must not pass for an old agent.
		return refuse(guest.KindConflict, "%v", err)
	}
	return err
}

func unsupported(err error) error {
	return refuse(guest.KindInvalid, "the sandbox's kernel cannot keep a view private; use a newer runsc or guest kernel: %v", err)
}

func (a *agent) intact(*request, struct{}) (any, error) {
	v, err := a.views.current()
	if err != nil {
		return nil, err
	}
	inPlace := true
	err = v.enter(func() error {
		for path, id := range v.mounts {
			var info unix.Stat_t
			inPlace = inPlace && unix.Stat(path, &info) == nil && idOf(&info) == id
		}
		return nil
	})
	return inPlace && !v.moves.happened(), err
}

// close lets go of the namespace, which lasts until its last process has ended.
func (v *view) close() {
	for _, namespace := range []*os.File{v.shared, v.own} {
		if namespace != nil {
			_ = namespace.Close()
		}
	}
	if v.moves != nil {
		v.moves.close()
	}
}

// isMount reports whether a file is one of the view's mounts. The view may be nil, for the shared one.
func (v *view) isMount(path string) bool {
	var info unix.Stat_t
	if v == nil || unix.Lstat(path, &info) != nil {
		return false
	}
	for _, id := range v.mounts {
		if id == idOf(&info) {
			return true
		}
	}
	return false
}

// enter runs f in the view. Goroutines that f starts are in the shared one.
func (v *view) enter(f func() error) error {
	return v.away(func() error {
		if err := join(v.own); err != nil {
			return err
		}
		return f()
	})
}

// away runs f, which may change its thread's mount namespace, root and directory, and then undoes that.
func (v *view) away(f func() error) error {
	// The view may be closed meanwhile, and the way back must stay open.
	raw, err := v.shared.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(shared uintptr) {
		runtime.LockOSThread()
		if err = os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_FS)); err != nil {
			runtime.UnlockOSThread()
			return
		}
		err = f()
		// A thread that cannot return stays locked, and so ends with its goroutine.
		if stuck := unix.Setns(int(shared), unix.CLONE_NEWNS); stuck != nil {
			err = os.NewSyscallError("setns", stuck)
			return
		}
		runtime.UnlockOSThread()
	})
	if closed != nil {
		return errViewReplaced
	}
	return err
}

var errViewReplaced = refuse(guest.KindConflict, "the private view was replaced")

// join moves the thread to the root of a mount namespace.
func join(namespace *os.File) error {
	raw, err := namespace.SyscallConn()
	if err != nil {
		return err
	}
	if raw.Control(func(fd uintptr) { err = unix.Setns(int(fd), unix.CLONE_NEWNS) }) != nil {
		return errViewReplaced
	}
	return os.NewSyscallError("setns", err)
}

// mountNamespace opens that of the calling thread.
func (p *procDir) mountNamespace() (*os.File, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	fd, err := unix.Openat(p.fd, "thread-self/ns/mnt", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("opening the mount namespace: %w", err)
	}
	return os.NewFile(uintptr(fd), "mount namespace"), nil
}

// mountPoint is a path that is to be private.
type mountPoint struct {
	path  string
	isDir bool
}

func (v *view) build(proc *procDir, points []mountPoint) (err error) {
	for _, point := range ordered(points) {
		if err := point.make(); err != nil {
			return err
		}
	}
	if v.moves, err = newMoveWatch(); err != nil {
		return err
	}
	for i, point := range points {
		if points[i].path, err = v.moves.add(point.path); err != nil {
			return err
		} else if points[i].path == "/" {
			return refuse(guest.KindConflict, "%s leads to the root, which cannot be private", point.path)
		}
	}
	if v.shared, err = proc.mountNamespace(); err != nil {
		return err
	}
	return v.away(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		if v.own, err = proc.mountNamespace(); err != nil {
			return err
		}
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
			return os.NewSyscallError("mount", err)
		}
		return v.mountAll(ordered(points))
	})
}

func mountPoints(args guest.PrivateArgs) ([]mountPoint, error) {
	var points []mountPoint
	for i, given := range slices.Concat(args.Dirs, args.Files) {
		path := filepath.Clean(string(given))
		if !filepath.IsAbs(path) || path == "/" {
			return nil, refuse(guest.KindInvalid, "%q cannot be private: name an absolute path below the root", given)
		}
		points = append(points, mountPoint{path: path, isDir: i < len(args.Dirs)})
	}
	return points, nil
}

// ordered returns each path once, and a directory before what it holds.
func ordered(points []mountPoint) []mountPoint {
	sorted := slices.SortedStableFunc(slices.Values(points), func(a, b mountPoint) int { return strings.Compare(a.path, b.path) })
	return slices.CompactFunc(sorted, func(a, b mountPoint) bool { return a.path == b.path })
}

// make leaves a directory or a regular file at the path. A link to a directory will do for one.
func (p mountPoint) make() error {
	if info, err := os.Stat(p.path); p.isDir && err == nil && info.IsDir() {
		return nil
	}
	if info, err := os.Lstat(p.path); !p.isDir && err == nil && info.Mode().IsRegular() {
		return nil
	}
	parent, err := followLinks(filepath.Dir(p.path))
	if err != nil {
		return err
	}
	if err := makeDirs(parent, nil); err != nil {
		return err
	}
	if err := os.RemoveAll(p.path); err != nil {
		return err
	}
	if p.isDir {
		return os.Mkdir(p.path, 0o755)
	}
	return createFile(p.path, strings.NewReader(""), 0o644, nil)
}

// mountAll gives each point a part of one tmpfs. It reaches that by descriptor alone, since the guest's processes
// can make any path lead elsewhere.
func (v *view) mountAll(points []mountPoint) error {
	store, err := newTmpfs()
	if err != nil {
		return err
	}
	defer unix.Close(store)
	// Parts can be cloned only from a mount that is attached. Any directory that holds no mount point would do.
	if err := unix.MoveMount(store, "", unix.AT_FDCWD, "/sys", unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return fmt.Errorf("attaching a tmpfs: %w", err)
	}
	if err := fill(store, points); err != nil {
		return err
	}
	if err := join(v.own); err != nil {
		return err
	}
	for i, point := range points {
		if v.mounts[point.path], err = bind(store, strconv.Itoa(i), point.path); err != nil {
			return &fs.PathError{Op: "mount", Path: point.path, Err: err}
		}
	}
	if err := unix.Fchdir(store); err != nil {
		return os.NewSyscallError("fchdir", err)
	}
	return os.NewSyscallError("umount", unix.Unmount(".", unix.MNT_DETACH))
}

// newTmpfs returns a mount that is not attached. Its files are memory that killing a command does not free.
func newTmpfs() (int, error) {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // fails only for a bad address
	config, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return 0, os.NewSyscallError("fsopen", err)
	}
	defer unix.Close(config)
	if err := unix.FsconfigSetString(config, "size", strconv.FormatUint(info.Totalram*uint64(info.Unit)/2, 10)); err != nil {
		return 0, os.NewSyscallError("fsconfig", err)
	}
	if err := unix.FsconfigCreate(config); err != nil {
		return 0, os.NewSyscallError("fsconfig", err)
	}
	store, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0)
	return store, os.NewSyscallError("fsmount", err)
}

// fill makes the store the thread's root, and gives it a file or a directory for each point, named by its index.
func fill(store int, points []mountPoint) error {
	if err := unix.Fchdir(store); err != nil {
		return os.NewSyscallError("fchdir", err)
	}
	if err := unix.Chroot("."); err != nil {
		return os.NewSyscallError("chroot", err)
	}
	for i, point := range points {
		var err error
		if part := "/" + strconv.Itoa(i); point.isDir {
			err = copyFromShared(point.path, part)
		} else {
			err = createFile(part, strings.NewReader(""), 0o644, nil)
		}
		if err != nil {
			return fmt.Errorf("making %s private: %w", point.path, err)
		}
	}
	return nil
}

// copyFromShared reads on another goroutine, which is in the shared view.
func copyFromShared(from, to string) error {
	r, w := io.Pipe()
	packed := make(chan error, 1)
	go func() {
		err := packTree(w, from, ".")
		_ = w.Close()
		packed <- err
	}()
	err := (&unpacker{root: to}).unpackAll(r)
	_ = r.Close()
	if packErr := <-packed; packErr != nil && !errors.Is(packErr, io.ErrClosedPipe) {
		return packErr
	}
	return err
}

func bind(store int, part, path string) (fileID, error) {
	mount, err := unix.OpenTree(store, part, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return fileID{}, err
	}
	defer unix.Close(mount)
	var info unix.Stat_t
	if err := unix.Fstat(mount, &info); err != nil {
		return fileID{}, err
	}
	return idOf(&info), unix.MoveMount(mount, "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH)
}
