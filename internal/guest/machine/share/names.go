package share

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/machine/share/wire"
)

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
