package share

import (
	"errors"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/machine/share/wire"
)

// mount is one FUSE file system. What it lacks is answered with ENOSYS, upon which the kernel keeps locks
// by itself, and refuses extended attributes and fallocate.
type mount struct {
	fuse.RawFileSystem
	guest    *Guest
	index    uint32
	nodes    *nodes
	listings listings

	// paths is held for reading from the making of a path until the host has used it, and for writing
	// while a name is moved or removed.
	paths sync.RWMutex
}

// interrupt is closed when a caller gets a signal, and is never heeded.
type interrupt = <-chan struct{}

func newMount(g *Guest, index uint32) *mount {
	return &mount{RawFileSystem: fuse.NewDefaultRawFileSystem(), guest: g, index: index, nodes: newNodes()}
}

func status(err error) fuse.Status { return fuse.Status(wire.ErrnoOf(err)) }

func (m *mount) call(r wire.Request, buf []byte) (wire.Reply, error) {
	r.Mount = m.index
	return m.guest.call(r, buf)
}

// callOn sends a request about a node's own file, wherever that is.
func (m *mount) callOn(id uint64, r wire.Request, buf []byte) (wire.Reply, error) {
	m.paths.RLock()
	defer m.paths.RUnlock()
	p, err := m.nodes.locate(id)
	if err != nil {
		return wire.Reply{}, err
	}
	if p.orphan != nil {
		return p.orphan.call(r, buf)
	}
	r.Path = p.path
	reply, err := m.call(r, buf)
	// The kernel would give up for good on an inode that changed its type.
	if errors.Is(err, unix.ENOENT) || reply.Attr.Mode != 0 && reply.Attr.Mode&unix.S_IFMT != p.kind {
		return wire.Reply{}, unix.ESTALE
	}
	return reply, err
}

func fuseAttr(a wire.Attr) fuse.Attr {
	return fuse.Attr{
		Ino: a.Inode, Size: a.Size, Blocks: a.Blocks, Blksize: wire.MaxData,
		Atime: uint64(a.Atime.Seconds), Mtime: uint64(a.Mtime.Seconds), Ctime: uint64(a.Ctime.Seconds),
		Atimensec: a.Atime.Nanos, Mtimensec: a.Mtime.Nanos, Ctimensec: a.Ctime.Nanos,
		Mode: a.Mode, Nlink: a.Links, Owner: fuse.Owner{Uid: a.UID, Gid: a.GID},
	}
}

func (m *mount) GetAttr(_ interrupt, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	reply, err := m.callOn(in.NodeId, wire.Request{Args: wire.Args{Op: wire.Stat}}, nil)
	out.Attr = fuseAttr(reply.Attr)
	return status(err)
}

var fields = map[uint32]wire.Fields{
	fuse.FATTR_MODE: wire.SetMode, fuse.FATTR_UID: wire.SetUID, fuse.FATTR_GID: wire.SetGID,
	fuse.FATTR_SIZE: wire.SetSize, fuse.FATTR_ATIME: wire.SetAtime, fuse.FATTR_MTIME: wire.SetMtime,
}

func (m *mount) SetAttr(_ interrupt, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	args := wire.Args{Op: wire.Change, Attr: wire.Attr{
		Mode: in.Mode, UID: in.Uid, GID: in.Gid, Size: in.Size,
		Atime: wire.Time{Seconds: int64(in.Atime), Nanos: in.Atimensec},
		Mtime: wire.Time{Seconds: int64(in.Mtime), Nanos: in.Mtimensec},
	}}
	for valid, field := range fields {
		if in.Valid&valid != 0 {
			args.Set |= field
		}
	}
	if in.Valid&fuse.FATTR_ATIME_NOW != 0 {
		args.Attr.Atime.Nanos = wire.Now
	}
	if in.Valid&fuse.FATTR_MTIME_NOW != 0 {
		args.Attr.Mtime.Nanos = wire.Now
	}
	reply, err := m.callOn(in.NodeId, wire.Request{Args: args}, nil)
	out.Attr = fuseAttr(reply.Attr)
	return status(err)
}

func (m *mount) Readlink(_ interrupt, in *fuse.InHeader) ([]byte, fuse.Status) {
	reply, err := m.callOn(in.NodeId, wire.Request{Args: wire.Args{Op: wire.ReadLink}}, nil)
	return reply.Data, status(err)
}

func (m *mount) Open(_ interrupt, in *fuse.OpenIn, _ *fuse.OpenOut) fuse.Status {
	m.paths.RLock()
	defer m.paths.RUnlock()
	return status(m.nodes.open(in.NodeId))
}

// Release does not wait for m.paths, so that it can cut a rescue short.
func (m *mount) Release(_ interrupt, in *fuse.ReleaseIn) { m.nodes.release(in.NodeId) }

func (m *mount) Read(_ interrupt, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	reply, err := m.callOn(in.NodeId, wire.Request{Args: wire.Args{Op: wire.Read, Offset: int64(in.Offset), Size: in.Size}}, buf[:0])
	return fuse.ReadResultData(reply.Data), status(err)
}

// Write names an offset even for an append, so that it can be sent again.
func (m *mount) Write(_ interrupt, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	_, err := m.callOn(in.NodeId, wire.Request{Args: wire.Args{Op: wire.Write, Offset: int64(in.Offset)}, Data: data}, nil)
	return uint32(len(data)), status(err)
}

// Flush tells the kernel to send no more of its kind: the host has every write already.
func (m *mount) Flush(interrupt, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }

func (m *mount) Fsync(_ interrupt, in *fuse.FsyncIn) fuse.Status {
	_, err := m.callOn(in.NodeId, wire.Request{Args: wire.Args{Op: wire.Sync}}, nil)
	return status(err)
}

func (m *mount) FsyncDir(i interrupt, in *fuse.FsyncIn) fuse.Status { return m.Fsync(i, in) }

func (m *mount) StatFs(_ interrupt, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	reply, err := m.call(wire.Request{Args: wire.Args{Op: wire.Space}}, nil)
	if err != nil {
		return status(err)
	}
	u, err := wire.ParseUsage(reply.Data)
	*out = fuse.StatfsOut{
		Blocks: u.Blocks, Bfree: u.FreeBlocks, Bavail: u.AvailableBlocks, Files: u.Files, Ffree: u.FreeFiles,
		Bsize: u.BlockSize, Frsize: u.BlockSize, NameLen: u.MaxName,
	}
	return status(err)
}
