package share

import (
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/paddock-rl/paddock/internal/guest/machine/share/wire"
)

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
