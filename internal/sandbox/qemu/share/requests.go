package share

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/machine/share/wire"
)

// answer carries out a request. The reply's Data is buf, grown if need be.
func (t *tree) answer(r *wire.Request, buf []byte) wire.Reply {
	for ; ; r.Again = true {
		reply := wire.Reply{Data: buf[:0]}
		switch errno := wire.ErrnoOf(t.do(r, &reply)); errno {
		case 0:
			return reply
		case unix.EINTR: // One of Go's own signals, on a network file system.
		default:
			return wire.Reply{Result: wire.Result{Errno: uint32(errno)}, Data: buf[:0]}
		}
	}
}

func (t *tree) do(r *wire.Request, reply *wire.Reply) (err error) {
	switch r.Op {
	case wire.Stat:
		reply.Attr, err = t.stat(r.Path)
	case wire.Change:
		reply.Attr, err = t.change(r)
	case wire.Make:
		reply.Attr, err = t.make(r)
	case wire.Link:
		reply.Attr, err = t.link(r)
	case wire.Rename:
		err = t.rename(r)
	case wire.Remove:
		err = t.remove(r)
	case wire.ReadLink:
		reply.Data, err = t.readLink(r.Path, reply.Data)
	case wire.Read:
		reply.Data, err = t.read(r, reply.Data)
	case wire.Write:
		err = t.write(r)
	case wire.List:
		reply.Data, reply.Next, err = t.list(r, reply.Data)
	case wire.Sync:
		err = t.sync(r.Path)
	case wire.Space:
		reply.Data, err = t.space(reply.Data)
	default:
		err = unix.ENOSYS
	}
	return err
}

func (t *tree) stat(name string) (wire.Attr, error) {
	fd, err := t.find(name, look)
	if err != nil {
		return wire.Attr{}, err
	}
	defer closeFD(fd)
	return wire.AttrOf(fd)
}

func (t *tree) change(r *wire.Request) (wire.Attr, error) {
	fd, err := t.find(r.Path, change)
	if err != nil {
		return wire.Attr{}, err
	}
	defer closeFD(fd)
	if err := wire.Apply(fd, r.Set, r.Attr); err != nil {
		return wire.Attr{}, err
	}
	return wire.AttrOf(fd)
}

func (t *tree) readLink(name string, buf []byte) ([]byte, error) {
	fd, err := t.find(name, look)
	if err != nil {
		return nil, err
	}
	defer closeFD(fd)
	buf = slices.Grow(buf, wire.MaxPath)[:wire.MaxPath]
	n, err := unix.Readlinkat(fd, "", buf)
	return buf[:max(n, 0)], err
}

func (t *tree) read(r *wire.Request, buf []byte) ([]byte, error) {
	if r.Size > wire.MaxData {
		return nil, unix.EINVAL
	}
	fd, err := t.open(r.Path, look)
	if err != nil {
		return nil, err
	}
	defer closeFD(fd)
	return wire.ReadAt(fd, slices.Grow(buf, int(r.Size))[:r.Size], r.Offset)
}

func (t *tree) write(r *wire.Request) error {
	fd, err := t.open(r.Path, change)
	if err != nil {
		return err
	}
	err = wire.WriteAt(fd, r.Data, r.Offset)
	// A network file system may tell of a failed write only here.
	return errors.Join(err, unix.Close(fd))
}

func (t *tree) sync(name string) error {
	fd, err := t.open(name, look)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	return unix.Fsync(fd)
}

// list returns one batch of a directory, from a place that the file system itself gave out.
func (t *tree) list(r *wire.Request, data []byte) (entries []byte, next int64, err error) {
	if slices.Contains(t.covered, r.Path) {
		return data, 0, nil
	}
	fd, err := t.open(r.Path, look)
	if err != nil {
		return nil, 0, err
	}
	defer closeFD(fd)
	if _, err := unix.Seek(fd, r.Offset, io.SeekStart); err != nil {
		return nil, 0, err
	}
	// A wire.Entry is shorter than the kernel's, so the reply fits.
	raw := make([]byte, 64<<10)
	n, err := unix.Getdents(fd, raw)
	if err != nil {
		return nil, 0, err
	}
	var d unix.Dirent
	for raw = raw[:n]; len(raw) > 0; raw = raw[binary.NativeEndian.Uint16(raw[unsafe.Offsetof(d.Reclen):]):] {
		name, _, _ := bytes.Cut(raw[unsafe.Offsetof(d.Name):], []byte{0})
		data = wire.AppendEntry(data, wire.Entry{Inode: binary.NativeEndian.Uint64(raw), Type: raw[unsafe.Offsetof(d.Type)], Name: string(name)})
		next = int64(binary.NativeEndian.Uint64(raw[unsafe.Offsetof(d.Off):]))
	}
	return data, next, nil
}

func (t *tree) space(data []byte) ([]byte, error) {
	var s unix.Statfs_t
	if err := unix.Fstatfs(t.top, &s); err != nil {
		return nil, err
	}
	return wire.AppendUsage(data, wire.Usage{
		Blocks: s.Blocks, FreeBlocks: s.Bfree, AvailableBlocks: s.Bavail, Files: s.Files, FreeFiles: s.Ffree,
		BlockSize: uint32(s.Frsize), MaxName: uint32(s.Namelen),
	})
}

// The requests below fail if they are done twice. The guest's kernel sends one only when it has just
// seen that it can succeed, so when one comes Again and finds its work done, the earlier host did it.

// make makes a plain file, a directory or a symbolic link. A device, pipe or socket could trap a program of the host.
func (t *tree) make(r *wire.Request) (wire.Attr, error) {
	dir, base, err := t.parent(r.Path, create)
	if err != nil {
		return wire.Attr{}, err
	}
	defer closeFD(dir)
	kind := r.Attr.Mode & unix.S_IFMT
	switch kind {
	case unix.S_IFREG:
		err = unix.Mknodat(dir, base, unix.S_IFREG|0o600, 0)
	case unix.S_IFDIR:
		err = unix.Mkdirat(dir, base, 0o700)
	case unix.S_IFLNK:
		err = unix.Symlinkat(string(r.Data), dir, base)
	default:
		err = unix.EPERM
	}
	want := create
	if r.Again && errors.Is(err, unix.EEXIST) {
		want = change
	} else if err != nil {
		return wire.Attr{}, err
	}

	fd, err := t.find(r.Path, want)
	if err != nil {
		return wire.Attr{}, err
	}
	defer closeFD(fd)
	made, err := wire.AttrOf(fd)
	if err != nil {
		return wire.Attr{}, err
	}
	if made.Mode&unix.S_IFMT != kind {
		return wire.Attr{}, unix.EEXIST
	}
	above, err := wire.AttrOf(dir)
	if err != nil {
		return wire.Attr{}, err
	}
	attr := r.Attr
	if above.Mode&unix.S_ISGID != 0 {
		attr.GID, attr.Mode = above.GID, attr.Mode|unix.S_ISGID // Only a directory keeps the bit.
	}
	// A network file system that squashes root lets it make files, and not give them away.
	if err := wire.Apply(fd, wire.SetUID|wire.SetGID, attr); err != nil && !errors.Is(err, unix.EPERM) {
		return wire.Attr{}, err
	}
	if err := wire.Apply(fd, wire.SetMode, attr); err != nil {
		return wire.Attr{}, err
	}
	return wire.AttrOf(fd)
}

// pair is the two ends of a link or a rename.
type pair struct {
	fromDir, toDir int
	from, to       string
}

func (t *tree) pair(r *wire.Request, want intent) (p pair, err error) {
	if p.fromDir, p.from, err = t.parent(r.Path, want); err != nil {
		return p, err
	}
	if p.toDir, p.to, err = t.parent(string(r.Data), want); err != nil {
		closeFD(p.fromDir)
	}
	return p, err
}

func (p pair) close() {
	closeFD(p.fromDir)
	closeFD(p.toDir)
}

func (t *tree) link(r *wire.Request) (wire.Attr, error) {
	p, err := t.pair(r, change)
	if err != nil {
		return wire.Attr{}, err
	}
	defer p.close()
	err = unix.Linkat(p.fromDir, p.from, p.toDir, p.to, 0)
	if r.Again && errors.Is(err, unix.EEXIST) {
		from, fromErr := t.stat(r.Path)
		if to, toErr := t.stat(string(r.Data)); fromErr == nil && toErr == nil && from.Inode == to.Inode {
			return to, nil
		}
	}
	if err != nil {
		return wire.Attr{}, err
	}
	return t.stat(string(r.Data))
}

func (t *tree) rename(r *wire.Request) error {
	p, err := t.pair(r, displace)
	if err != nil {
		return err
	}
	defer p.close()
	var flags uint
	if r.NoReplace {
		flags = unix.RENAME_NOREPLACE
	}
	err = unix.Renameat2(p.fromDir, p.from, p.toDir, p.to, flags)
	if r.Again && errors.Is(err, unix.ENOENT) {
		_, err = t.stat(string(r.Data))
	}
	return err
}

func (t *tree) remove(r *wire.Request) error {
	dir, base, err := t.parent(r.Path, displace)
	if err != nil {
		return err
	}
	defer closeFD(dir)
	flags := 0
	if r.Attr.Mode&unix.S_IFMT == unix.S_IFDIR {
		flags = unix.AT_REMOVEDIR
	}
	if err := unix.Unlinkat(dir, base, flags); !r.Again || !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}
