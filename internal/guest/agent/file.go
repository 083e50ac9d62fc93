package agent

import (
	"cmp"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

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

const permissionBits = 0o7777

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
func createFile(path string, content io.Reader, mode uint32, who *owner) (err error) {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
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

func (*agent) remove(_ *request, f guest.FileArgs) error {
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
	return os.RemoveAll(path)
}
