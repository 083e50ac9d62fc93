package agent

import (
	"bufio"
	"cmp"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

var fileHandlers = handlers{
	guest.OpWriteFile:    acked((*agent).writeFile),
	guest.OpReadFile:     with((*agent).readFile),
	guest.OpRemove:       acked((*agent).remove),
	guest.OpWriteArchive: acked((*agent).writeArchive),
	guest.OpReadArchive:  with((*agent).readArchive),
}

const (
	permissionBits = 0o7777
	// maxLinks is how many symbolic links Linux follows in one path.
	maxLinks = 40
)

func (*agent) writeFile(req *request, f guest.FileArgs) error {
	given, err := pathOf(f)
	if err != nil {
		return err
	}
	if strings.HasSuffix(given, "/") {
		return notRegular(given)
	}
	if f.Mode > permissionBits {
		return refuse(guest.KindInvalid, "the mode %o has more than permission bits", f.Mode)
	}
	who, err := ownerOf(f)
	if err != nil {
		return err
	}
	path, err := followLinks(given)
	if err != nil {
		return err
	}
	mode, prefix := cmp.Or(f.Mode, 0o644), draftOfNew
	var old unix.Stat_t
	if unix.Lstat(path, &old) == nil {
		if old.Mode&unix.S_IFMT != unix.S_IFREG {
			return notRegular(given)
		}
		mode, prefix = cmp.Or(f.Mode, old.Mode&permissionBits), draftOfOld
		who = cmp.Or(who, &owner{int(old.Uid), int(old.Gid)})
	} else if err := makeDirs(filepath.Dir(path), who); err != nil {
		return err
	}

	if req.view.isMount(path) {
		return overwriteFile(path, req.Body(), mode, who)
	}
	draft := filepath.Join(filepath.Dir(path), prefix+rand.Text()[:12])
	if err = createFile(draft, req.Body(), mode, who); err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		_ = os.Remove(draft)
		if errno, ok := errors.AsType[unix.Errno](err); ok {
			return &fs.PathError{Op: "write", Path: given, Err: errno}
		}
	}
	return err
}

// createFile writes a file that must not exist yet.
func createFile(path string, content io.Reader, mode uint32, who *owner) error {
	return fillFile(path, unix.O_CREAT|unix.O_EXCL, content, mode, who)
}

// overwriteFile writes a private file in its place. A draft beside it would be in the shared view.
func overwriteFile(path string, content io.Reader, mode uint32, who *owner) error {
	return fillFile(path, unix.O_TRUNC|unix.O_NOFOLLOW|unix.O_NONBLOCK, content, mode, who)
}

func fillFile(path string, flags int, content io.Reader, mode uint32, who *owner) (err error) {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC|flags, 0o600)
	if err != nil {
		return &fs.PathError{Op: "create", Path: path, Err: err}
	}
	file := os.NewFile(uintptr(fd), path)
	defer func() { err = cmp.Or(err, file.Close()) }()
	buf := readBuffers.Get().(*[64 << 10]byte)
	defer readBuffers.Put(buf)
	if _, err := io.CopyBuffer(struct{ io.Writer }{file}, content, buf[:]); err != nil {
		return err
	}
	// The owner comes first, since changing it clears setuid.
	if who != nil {
		if err := file.Chown(who.uid, who.gid); err != nil {
			return err
		}
	}
	return os.NewSyscallError("chmod", unix.Fchmod(fd, mode))
}

func (*agent) readFile(req *request, f guest.FileArgs) error {
	path, err := pathOf(f)
	if err != nil {
		return err
	}
	file, info, err := openRegular(path)
	if err != nil {
		return err
	}
	defer file.Close()

	if synthetic(int(file)) {
		req.PutJSON(wire.TypeValue, -1)
		_, err = io.Copy(&limitedWriter{w: req, left: f.Limit, path: path}, file)
	} else {
		if info.Size > f.Limit {
			return refuse(guest.KindTooLarge, "%s has %d bytes, past the limit of %d", path, info.Size, f.Limit)
		}
		req.PutJSON(wire.TypeValue, info.Size)
		err = copyExactly(req.Conn, file, info.Size, path)
	}
	if err == nil {
		req.Put(wire.TypeEnd, nil)
	}
	return err
}

// synthetic reports whether a file's content is made as it is read, so that its size means nothing.
func synthetic(fd int) bool {
	var system unix.Statfs_t
	return unix.Fstatfs(fd, &system) == nil && (system.Type == unix.PROC_SUPER_MAGIC || system.Type == unix.SYSFS_MAGIC)
}

// copyExactly copies the size that was announced, whatever has happened to the file since.
func copyExactly(w io.Writer, file io.Reader, size int64, path string) error {
	buf := readBuffers.Get().(*[64 << 10]byte)
	defer readBuffers.Put(buf)
	n, err := io.CopyBuffer(w, io.LimitReader(file, size), buf[:])
	if err == nil && n < size {
		return refuse(guest.KindConflict, "%s shrank while it was being read", path)
	}
	return err
}

// limitedWriter refuses what would go past a limit.
type limitedWriter struct {
	w    io.Writer
	left int64
	path string
}

func (l *limitedWriter) Write(p []byte) (int, error) {
	l.left -= int64(len(p))
	if l.left < 0 {
		return 0, refuse(guest.KindTooLarge, "%s is larger than the limit", l.path)
	}
	return l.w.Write(p)
}

func (*agent) remove(req *request, f guest.FileArgs) error {
	path, err := pathOf(f)
	if err != nil {
		return err
	}
	// With a slash at its end, a link would stand for its target.
	path = strings.TrimRight(path, "/")
	if base := filepath.Base(path); base == "." || base == ".." {
		return refuse(guest.KindInvalid, "will not remove %q: name a file or a directory below the root", f.Path)
	}
	if _, err := os.Lstat(path); errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	if req.view.isMount(path) {
		return empty(path)
	}
	return os.RemoveAll(path)
}

// empty does what can be done to remove a mount point.
func empty(path string) error {
	entries, err := os.ReadDir(path)
	if errors.Is(err, unix.ENOTDIR) {
		return os.Truncate(path, 0)
	}
	for _, entry := range entries {
		err = cmp.Or(err, os.RemoveAll(filepath.Join(path, entry.Name())))
	}
	return err
}

// pathOf returns a file's absolute path. It is not cleaned, since ".." after a link is not lexical.
func pathOf(f guest.FileArgs) (string, error) {
	path := string(f.Path)
	if path == "" {
		return "", refuse(guest.KindInvalid, "the path is empty")
	}
	if filepath.IsAbs(path) {
		return path, nil
	}
	return strings.TrimSuffix(filepath.Join("/", string(f.Dir)), "/") + "/" + path, nil
}

// followLinks returns the path without symbolic links that an absolute path leads to. Unlike
// filepath.EvalSymlinks it goes on where files are missing, so it names where they would be made.
func followLinks(path string) (string, error) {
	resolved, rest := "/", path
	for links := 0; rest != ""; {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		next := filepath.Join(resolved, name)
		if name == "" || name == "." || name == ".." {
			resolved = next
			continue
		}
		target, err := os.Readlink(next)
		if errors.Is(err, unix.EINVAL) || errors.Is(err, fs.ErrNotExist) {
			resolved = next
			continue
		} else if err != nil {
			return "", &fs.PathError{Op: "follow", Path: path, Err: errors.Unwrap(err)}
		}
		links++
		if links > maxLinks {
			return "", &fs.PathError{Op: "follow", Path: path, Err: unix.ELOOP}
		}
		if filepath.IsAbs(target) {
			resolved = "/"
		}
		rest = target + "/" + rest
	}
	return resolved, nil
}

// owner is a uid and a gid.
type owner struct{ uid, gid int }

// ownerOf returns nil if f names no user.
func ownerOf(f guest.FileArgs) (*owner, error) {
	if f.User == "" {
		return nil, nil
	}
	who, err := lookUpUser(f.User)
	return &owner{who.uid, who.gid}, err
}

// makeDirs is os.MkdirAll that gives what it makes to who, unless that is nil.
func makeDirs(dir string, who *owner) error {
	if info, err := os.Stat(dir); err == nil && info.IsDir() {
		return nil
	} else if err == nil {
		return &fs.PathError{Op: "mkdir", Path: dir, Err: unix.ENOTDIR}
	} else if dir == "/" {
		return err
	}
	if err := makeDirs(filepath.Dir(dir), who); err != nil {
		return err
	}
	err := os.Mkdir(dir, 0o755)
	if errors.Is(err, fs.ErrExist) {
		return nil // another call was quicker
	} else if err != nil || who == nil {
		return err
	}
	return os.Lchown(dir, who.uid, who.gid)
}

func notRegular(path string) error {
	return refuse(guest.KindInvalid, "%s is not a regular file", path)
}

// plainFile is a descriptor that is kept from Go's poller, so that a read never waits for data.
type plainFile int

func (f plainFile) Read(p []byte) (int, error) {
	for {
		n, err := unix.Read(int(f), p)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err == nil && n == 0 && len(p) > 0 {
			return 0, io.EOF
		}
		return max(n, 0), err
	}
}

func (f plainFile) Close() error { return unix.Close(int(f)) }

// openRegular opens a regular file for reading, and never blocks on anything else.
func openRegular(path string) (plainFile, *unix.Stat_t, error) {
	info := new(unix.Stat_t)
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		if unix.Stat(path, info) == nil && info.Mode&unix.S_IFMT != unix.S_IFREG {
			return 0, nil, notRegular(path)
		}
		return 0, nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	if unix.Fstat(fd, info) != nil || info.Mode&unix.S_IFMT != unix.S_IFREG {
		_ = unix.Close(fd)
		return 0, nil, notRegular(path)
	}
	return plainFile(fd), info, nil
}

// Exists reads NUL-terminated paths until the end of r, and writes '0' for each that is missing and '1' for
// the others. The runtime asks this way for what an older runsc's export of the guest's files leaves out.
func Exists(r io.Reader, w io.Writer) error {
	paths, answers := bufio.NewReader(r), bufio.NewWriter(w)
	for {
		path, err := paths.ReadString(0)
		if err == io.EOF {
			return answers.Flush()
		} else if err != nil {
			return err
		}
		answer := byte('1')
		if _, err := os.Lstat(path[:len(path)-1]); errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ENOTDIR) {
			answer = '0'
		}
		if err := answers.WriteByte(answer); err != nil {
			return err
		}
	}
}
