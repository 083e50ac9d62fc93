package share

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/machine/share/wire"
)

// The requests in this file fail if they are done twice. The guest's kernel sends one only when it has just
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
