package share

import (
	"errors"
	"sync"
	"sync/atomic"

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

// enter sends a request that finds or makes a name in a directory, and tells the kernel of the result.
// m.paths must be held.
func (m *mount) enter(dir uint64, name string, r wire.Request, out *fuse.EntryOut) error {
	path, err := m.nodes.pathOf(dir, name)
	if err != nil {
		return err
	}
	if r.Op == wire.Link {
		r.Data = []byte(path)
	} else {
		r.Path = path
	}
	reply, err := m.call(r, nil)
	if err != nil {
		return err
	}
	out.Attr = fuseAttr(reply.Attr)
	out.NodeId, err = m.nodes.tell(dir, name, reply.Attr.Mode&unix.S_IFMT, r.Op != wire.Stat)
	return err
}

func (m *mount) Lookup(_ interrupt, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	m.paths.RLock()
	defer m.paths.RUnlock()
	return status(m.enter(in.NodeId, name, wire.Request{Args: wire.Args{Op: wire.Stat}}, out))
}

func (m *mount) Forget(id, lookups uint64) { m.nodes.forget(id, lookups) }

func makeRequest(by *fuse.InHeader, mode uint32, data string) wire.Request {
	return wire.Request{Args: wire.Args{Op: wire.Make, Attr: wire.Attr{Mode: mode, UID: by.Uid, GID: by.Gid}}, Data: []byte(data)}
}

func (m *mount) make(in *fuse.InHeader, name string, mode uint32, data string, out *fuse.EntryOut) fuse.Status {
	m.paths.RLock()
	defer m.paths.RUnlock()
	return status(m.enter(in.NodeId, name, makeRequest(in, mode, data), out))
}

func (m *mount) Mknod(_ interrupt, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	return m.make(&in.InHeader, name, in.Mode, "", out)
}

func (m *mount) Mkdir(_ interrupt, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return m.make(&in.InHeader, name, unix.S_IFDIR|in.Mode, "", out)
}

func (m *mount) Symlink(_ interrupt, in *fuse.InHeader, text, name string, out *fuse.EntryOut) fuse.Status {
	return m.make(in, name, unix.S_IFLNK|0o777, text, out)
}

func (m *mount) Create(_ interrupt, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	m.paths.RLock()
	defer m.paths.RUnlock()
	switch result := status(m.enter(in.NodeId, name, makeRequest(&in.InHeader, unix.S_IFREG|in.Mode, ""), &out.EntryOut)); {
	case result == fuse.Status(unix.EEXIST) && in.Flags&unix.O_EXCL == 0:
		return fuse.Status(unix.ESTALE) // Someone else has just made it. The kernel looks again, and opens that.
	case result != fuse.OK:
		return result
	}
	return status(m.nodes.open(out.NodeId))
}

func (m *mount) Link(_ interrupt, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	m.paths.RLock()
	defer m.paths.RUnlock()
	old, err := m.nodes.locate(in.Oldnodeid)
	if err != nil || old.orphan != nil {
		return fuse.ENOENT
	}
	if err := m.enter(in.NodeId, name, wire.Request{Args: wire.Args{Op: wire.Link}, Path: old.path}, out); err != nil {
		return status(err)
	}
	m.nodes.pair(in.Oldnodeid, out.NodeId)
	return fuse.OK
}

func (m *mount) Unlink(_ interrupt, in *fuse.InHeader, name string) fuse.Status {
	return status(m.remove(in.NodeId, name, unix.S_IFREG))
}

func (m *mount) Rmdir(_ interrupt, in *fuse.InHeader, name string) fuse.Status {
	return status(m.remove(in.NodeId, name, unix.S_IFDIR))
}

func (m *mount) remove(dir uint64, name string, kind uint32) error {
	m.paths.Lock()
	defer m.paths.Unlock()
	path, err := m.nodes.pathOf(dir, name)
	if err != nil {
		return err
	}
	rescued, err := m.rescue(dir, name, path)
	if err != nil {
		return err
	}
	if _, err := m.call(wire.Request{Args: wire.Args{Op: wire.Remove, Attr: wire.Attr{Mode: kind}}, Path: path}, nil); err != nil {
		rescued.close()
		return err
	}
	m.nodes.remove(dir, name, rescued)
	return nil
}

func (m *mount) Rename(_ interrupt, in *fuse.RenameIn, from, to string) fuse.Status {
	// An exchange that was sent again would undo itself.
	if in.Flags&^unix.RENAME_NOREPLACE != 0 {
		return fuse.EINVAL
	}
	return status(m.rename(in.NodeId, from, in.Newdir, to, in.Flags != 0))
}

func (m *mount) rename(fromDir uint64, from string, toDir uint64, to string, noReplace bool) error {
	m.paths.Lock()
	defer m.paths.Unlock()
	fromPath, err := m.nodes.pathOf(fromDir, from)
	if err != nil {
		return err
	}
	toPath, err := m.nodes.pathOf(toDir, to)
	if err != nil {
		return err
	}
	rescued, err := m.rescue(toDir, to, toPath)
	if err != nil {
		return err
	}
	if _, err := m.call(wire.Request{Args: wire.Args{Op: wire.Rename, NoReplace: noReplace}, Path: fromPath, Data: []byte(toPath)}, nil); err != nil {
		rescued.close()
		return err
	}
	m.nodes.move(fromDir, from, toDir, to, rescued)
	return nil
}

// listings has the entries of each open directory, by its handle. A directory is fetched whole when it is
// read from its start, so a reader misses nothing for removing files as it goes, or for being restored.
type listings struct {
	last    atomic.Uint64
	entries sync.Map // uint64 to []wire.Entry
}

func (m *mount) OpenDir(_ interrupt, _ *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	out.Fh = m.listings.last.Add(1)
	return fuse.OK
}

func (m *mount) ReleaseDir(in *fuse.ReleaseIn) { m.listings.entries.Delete(in.Fh) }

func (m *mount) ReadDir(_ interrupt, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	stored, _ := m.listings.entries.Load(in.Fh)
	entries, ok := stored.([]wire.Entry)
	if !ok || in.Offset == 0 {
		var err error
		if entries, err = m.list(in.NodeId); err != nil {
			return status(err)
		}
		m.listings.entries.Store(in.Fh, entries)
	}
	for i := in.Offset; i < uint64(len(entries)); i++ {
		e := entries[i]
		if !out.AddDirEntry(fuse.DirEntry{Name: e.Name, Ino: e.Inode, Mode: uint32(e.Type) << 12, Off: i + 1}) {
			break
		}
	}
	return fuse.OK
}

func (m *mount) list(id uint64) (entries []wire.Entry, err error) {
	var reply wire.Reply
	for {
		reply, err = m.callOn(id, wire.Request{Args: wire.Args{Op: wire.List, Offset: reply.Next}}, reply.Data[:0])
		if err != nil || len(reply.Data) == 0 {
			return entries, err
		}
		if entries, err = wire.ParseEntries(entries, reply.Data); err != nil {
			return nil, err
		}
	}
}
