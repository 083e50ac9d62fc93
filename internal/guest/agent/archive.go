package agent

import (
	"archive/tar"
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/xattr"
)

// packer writes files into a tar, in the order of their names.
type packer struct {
	archive *tar.Writer
	// linked has the first name of each file that has several.
	linked map[[2]uint64]string
}

func (*agent) readArchive(req *request, f guest.FileArgs) error {
	given, err := pathOf(f)
	if err != nil {
		return err
	}
	info, err := os.Lstat(given)
	if err != nil {
		return err
	}
	if info.Mode()&(fs.ModeDevice|fs.ModeSocket) != 0 {
		return refuse(guest.KindInvalid, "%s is a device or a socket", given)
	}
	path, name := given, filepath.Base(given)
	if info.IsDir() {
		name = "."
		if path, err = followLinks(given); err != nil {
			return err
		}
	}
	req.PutJSON(wire.TypeValue, -1)
	if err := packTree(&limitedWriter{w: req, left: f.Limit, path: given}, path, name); err != nil {
		return err
	}
	req.Put(wire.TypeEnd, nil)
	return nil
}

// packTree writes a whole tar, in which path has the given name.
func packTree(w io.Writer, path, name string) error {
	p := &packer{archive: tar.NewWriter(w), linked: map[[2]uint64]string{}}
	if err := p.pack(path, name); err != nil {
		return err
	}
	return p.archive.Close()
}

func (p *packer) packContents(dir, prefix string) error {
	file, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	if synthetic(int(file.Fd())) {
		return file.Close()
	}
	names, err := file.Readdirnames(-1)
	_ = file.Close()
	if err != nil {
		return err
	}
	slices.Sort(names)
	for _, name := range names {
		// A file that a running command has removed since the listing is simply not there.
		if err := p.pack(filepath.Join(dir, name), prefix+name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// pack leaves out sockets and devices, which mean nothing elsewhere.
func (p *packer) pack(path, name string) (err error) {
	var info unix.Stat_t
	if err := unix.Lstat(path, &info); err != nil {
		return &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	h := &tar.Header{
		Name:    name,
		Mode:    int64(info.Mode & permissionBits),
		Uid:     int(info.Uid),
		Gid:     int(info.Gid),
		ModTime: time.Unix(info.Mtim.Sec, 0),
	}
	attributes, _ := xattr.Read(path) // as far as the file system allows
	h.PAXRecords = attributes.Records()
	switch info.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		return p.packFile(path, h)
	case unix.S_IFDIR:
		h.Typeflag, h.Name = tar.TypeDir, name+"/"
		if err := p.archive.WriteHeader(h); err != nil {
			return err
		}
		return p.packContents(path, strings.TrimPrefix(h.Name, "./"))
	case unix.S_IFLNK:
		h.Typeflag = tar.TypeSymlink
		if h.Linkname, err = os.Readlink(path); err != nil {
			return err
		}
	case unix.S_IFIFO:
		h.Typeflag = tar.TypeFifo
	default:
		return nil
	}
	return p.archive.WriteHeader(h)
}

func (p *packer) packFile(path string, h *tar.Header) error {
	file, info, err := openRegular(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if info.Nlink > 1 {
		inode := [2]uint64{info.Dev, info.Ino}
		if first, seen := p.linked[inode]; seen {
			h.Typeflag, h.Linkname = tar.TypeLink, first
			return p.archive.WriteHeader(h)
		}
		p.linked[inode] = h.Name
	}
	h.Typeflag, h.Size = tar.TypeReg, info.Size
	if err := p.archive.WriteHeader(h); err != nil {
		return err
	}
	return copyExactly(p.archive, file, h.Size, path)
}

// unpacker writes the entries of a tar under a directory.
type unpacker struct {
	root string // has no symbolic link in it
	who  *owner // if not nil, overrides the entries' owners
	view *view  // is nil for the shared one
	// lastDir is the directory of the entry before, and lastPlace where that led.
	lastDir, lastPlace string
	// dirTimes are set at the end, since each entry in a directory changes its time.
	dirTimes map[string]time.Time
}

// endWatcher notes whether a reader was read past its end. A whole tar never is, for it has a trailer,
// but archive/tar takes one that is cut between two entries for whole.
type endWatcher struct {
	io.Reader
	passed bool
}

func (e *endWatcher) Read(p []byte) (int, error) {
	n, err := e.Reader.Read(p)
	e.passed = e.passed || n == 0 && err == io.EOF
	return n, err
}

func (*agent) writeArchive(req *request, f guest.FileArgs) error {
	given, err := pathOf(f)
	if err != nil {
		return err
	}
	u := &unpacker{view: req.view}
	if u.who, err = ownerOf(f); err != nil {
		return err
	}
	if u.root, err = followLinks(given); err != nil {
		return err
	}
	return u.unpackAll(req.Body())
}

func (u *unpacker) unpackAll(r io.Reader) error {
	u.dirTimes = map[string]time.Time{}
	body := &endWatcher{Reader: bufio.NewReaderSize(r, 32<<10)}
	archive := tar.NewReader(body)
	for {
		header, err := archive.Next()
		if body.passed {
			return refuse(guest.KindInvalid, "the body is not a whole tar archive: it ends too soon")
		}
		if err == io.EOF {
			break
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return refuse(guest.KindInvalid, "the body is not an uncompressed tar archive: %v", err)
		}
		if err := u.unpack(header, archive); body.passed {
			return refuse(guest.KindInvalid, "the tar archive ends in the middle of %q", header.Name)
		} else if err != nil {
			return fmt.Errorf("entry %q: %w", header.Name, err)
		}
	}
	if _, err := io.Copy(io.Discard, body); err != nil {
		return err
	}
	for dir, modified := range u.dirTimes {
		_ = setTime(dir, modified) // a later entry may have replaced it
	}
	return makeDirs(u.root, u.who)
}

func (u *unpacker) contains(path string) bool {
	return u.root == "/" || path == u.root || strings.HasPrefix(path, u.root+"/")
}

// place returns where an entry's name leads, following links in all but its last element.
func (u *unpacker) place(name string) (string, error) {
	if u.root == "/" {
		name = cmp.Or(strings.TrimLeft(name, "/"), ".")
	}
	if filepath.IsLocal(name) {
		name = filepath.Clean(name)
		if name == "." {
			return u.root, nil
		}
		if dir := filepath.Dir(name); dir != u.lastDir {
			place, err := followLinks(filepath.Join(u.root, dir))
			if err != nil {
				return "", err
			}
			u.lastDir, u.lastPlace = dir, place
		}
		if u.contains(u.lastPlace) {
			return filepath.Join(u.lastPlace, filepath.Base(name)), nil
		}
	}
	return "", refuse(guest.KindInvalid, "%q leads outside %s", name, u.root)
}

func (u *unpacker) unpack(h *tar.Header, content io.Reader) error {
	if h.Typeflag == tar.TypeXGlobalHeader {
		return nil
	}
	path, err := u.place(h.Name)
	if err != nil {
		return err
	}
	if path == u.root && h.Typeflag != tar.TypeDir {
		return refuse(guest.KindInvalid, "it would replace the directory %s itself", u.root)
	}
	if err := makeDirs(filepath.Dir(path), u.who); err != nil {
		return err
	}
	who, mode := cmp.Or(u.who, &owner{h.Uid, h.Gid}), uint32(h.Mode&permissionBits)

	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		if u.view.isMount(path) {
			err = overwriteFile(path, content, mode, who)
		} else if err = u.replace(path, func() error { return createFile(path, content, mode, who) }); err != nil {
			_ = unix.Unlink(path) // a part must not pass for the file
		}
	case tar.TypeLink:
		return u.link(h.Linkname, path)
	case tar.TypeSymlink:
		if err = u.replace(path, func() error { return os.Symlink(h.Linkname, path) }); err == nil {
			err = os.Lchown(path, who.uid, who.gid)
		}
		u.lastDir = ""
	case tar.TypeDir:
		if path, err = u.directory(path); err == nil {
			err = setOwnerAndMode(path, who, mode)
			u.dirTimes[path] = h.ModTime
		}
	case tar.TypeFifo:
		if err = u.replace(path, func() error { return unix.Mkfifo(path, 0o600) }); err == nil {
			err = setOwnerAndMode(path, who, mode)
		}
	default:
		return refuse(guest.KindInvalid, "its type %q is not a file, directory, link or FIFO", h.Typeflag)
	}
	if err != nil {
		return err
	}
	for key, value := range h.PAXRecords {
		if name, ok := strings.CutPrefix(key, xattr.Prefix); ok {
			_ = unix.Lsetxattr(path, name, []byte(value), 0) // as far as the file system allows
		}
	}
	return setTime(path, h.ModTime)
}

// replace runs create, and if something is in its way removes that and runs it again.
func (u *unpacker) replace(path string, create func() error) error {
	if err := create(); !errors.Is(err, unix.EEXIST) {
		return err
	}
	u.lastDir = ""
	if err := os.Remove(path); err != nil {
		return err
	}
	return create()
}

func (u *unpacker) link(name, path string) error {
	target, err := u.place(name)
	if err != nil || target == path {
		return err
	}
	err = u.replace(path, func() error { return os.Link(target, path) })
	u.lastDir = "" // it may be a link to a symbolic link
	if errors.Is(err, fs.ErrNotExist) {
		return refuse(guest.KindInvalid, "it is a hard link to %q, which is missing", name)
	}
	return err
}

// directory makes sure of a directory at path, and returns where it is. A link to a directory inside
// the root stays, so that unpacking bin/ does not destroy bin -> usr/bin.
func (u *unpacker) directory(path string) (string, error) {
	err := os.Mkdir(path, 0o700)
	if !errors.Is(err, fs.ErrExist) {
		return path, err
	}
	if place, err := followLinks(path); err == nil && u.contains(place) {
		if info, err := os.Stat(place); err == nil && info.IsDir() {
			return place, nil
		}
	}
	if path == u.root {
		return "", &fs.PathError{Op: "mkdir", Path: path, Err: unix.ENOTDIR}
	}
	return path, u.replace(path, func() error { return os.Mkdir(path, 0o700) })
}

func setOwnerAndMode(path string, who *owner, mode uint32) error {
	if err := os.Lchown(path, who.uid, who.gid); err != nil {
		return err
	}
	return os.NewSyscallError("chmod", unix.Chmod(path, mode))
}

func setTime(path string, modified time.Time) error {
	at := unix.Timespec{Sec: modified.Unix(), Nsec: int64(modified.Nanosecond())}
	err := unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW)
	return os.NewSyscallError("utimes", err)
}
