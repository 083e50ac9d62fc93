package share

import (
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/machine/share/wire"
)

// orphan is the guest's own copy of a file that lost its name while it was open. The host cannot keep such
// a file, as it knows only paths. A hidden name, as in NFS, would be litter whenever a sandbox is killed.
type orphan struct {
	file  *os.File
	inode uint64
}

// rescue copies a file that is about to lose its name, if that is open. It may return nil.
func (m *mount) rescue(dir uint64, name, path string) (*orphan, error) {
	// The kernel tells of a close only some time after it has returned, so this is asked again and again.
	needed := func() bool { return m.nodes.needsOrphan(dir, name) }
	if !needed() {
		return nil, nil
	}
	o, err := m.copyFile(path, needed)
	switch {
	case err == nil:
		return o, nil
	case !needed(), errors.Is(err, unix.ENOENT):
		return nil, nil
	}
	return nil, unix.EBUSY
}

// copyFile gives up once the copy is not needed.
func (m *mount) copyFile(path string, needed func() bool) (_ *orphan, err error) {
	stat, err := m.call(wire.Request{Args: wire.Args{Op: wire.Stat}, Path: path}, nil)
	if err != nil {
		return nil, err
	}
	file, err := os.OpenFile(m.guest.spool, unix.O_TMPFILE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = file.Close()
		}
	}()
	var chunk wire.Reply
	for at := int64(0); at < int64(stat.Attr.Size); at += wire.MaxData {
		if !needed() {
			return nil, unix.ECANCELED
		}
		chunk, err = m.call(wire.Request{Args: wire.Args{Op: wire.Read, Offset: at, Size: wire.MaxData}, Path: path}, chunk.Data[:0])
		if err != nil {
			return nil, err
		}
		// Zeros stay holes, or a sparse file could fill the disk.
		if slices.ContainsFunc(chunk.Data, func(b byte) bool { return b != 0 }) {
			if _, err := file.WriteAt(chunk.Data, at); err != nil {
				return nil, err
			}
		}
	}
	o := &orphan{file, stat.Attr.Inode}
	const all = wire.SetSize | wire.SetUID | wire.SetGID | wire.SetMode | wire.SetAtime | wire.SetMtime
	_, err = o.call(wire.Request{Args: wire.Args{Op: wire.Change, Set: all, Attr: stat.Attr}}, nil)
	return o, err
}

// call answers a request as the host would have.
func (o *orphan) call(r wire.Request, buf []byte) (reply wire.Reply, err error) {
	raw, err := o.file.SyscallConn()
	if err != nil {
		return reply, unix.ESTALE
	}
	// Control keeps the descriptor from being closed meanwhile.
	closed := raw.Control(func(fd uintptr) {
		switch fd := int(fd); r.Op {
		case wire.Stat, wire.Change:
			if err = wire.Apply(fd, r.Set, r.Attr); err == nil {
				reply.Attr, err = wire.AttrOf(fd)
				reply.Attr.Inode = o.inode
			}
		case wire.Read:
			reply.Data, err = wire.ReadAt(fd, slices.Grow(buf, int(r.Size))[:r.Size], r.Offset)
		case wire.Write:
			err = wire.WriteAt(fd, r.Data, r.Offset)
		case wire.Sync:
		default:
			err = unix.ENOENT
		}
	})
	if closed != nil {
		return reply, unix.ESTALE
	}
	return reply, err
}

// close does nothing to a nil orphan.
func (o *orphan) close() {
	if o != nil {
		_ = o.file.Close()
	}
}
