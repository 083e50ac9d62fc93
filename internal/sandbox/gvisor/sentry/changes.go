package sentry

import (
	"errors"
	"io"
	"reflect"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/fspath"
	"gvisor.dev/gvisor/pkg/sentry/arch"
	"gvisor.dev/gvisor/pkg/sentry/fsimpl/overlay"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/kernel/auth"
	"gvisor.dev/gvisor/pkg/sentry/vfs"

	"github.com/paddock-rl/paddock/internal/sandbox/changes"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/internal/field"
)

// changeLister walks the upper layer of the guest's root, and reads no file's contents. The guest runs
// meanwhile, so a file that vanishes or changes its type is left out.
type changeLister struct {
	ctx   context.Context
	vfs   *vfs.VirtualFilesystem
	creds *auth.Credentials
	upper vfs.VirtualDentry
	out   *changes.Writer
}

func listChanges(k *kernel.Kernel, w io.Writer) error {
	ctx := k.SupervisorContext()
	namespace := k.GlobalInit().Leader().GetMountNamespace()
	if namespace == nil {
		return errors.New("the guest has ended")
	}
	defer namespace.DecRef(ctx)
	root := namespace.Root(ctx)
	defer root.DecRef(ctx)
	options := field.Of(reflect.ValueOf(root.Mount().Filesystem().Impl()), "opts").Interface().(overlay.FilesystemOptions)
	l := &changeLister{ctx: ctx, vfs: k.VFS(), creds: auth.CredentialsFromContext(ctx), upper: options.UpperRoot, out: changes.NewWriter(w)}
	if err := l.addEntries(l.at(l.upper, "."), ""); err != nil {
		return err
	}
	return l.out.Flush()
}

func (l *changeLister) at(dir vfs.VirtualDentry, base string) *vfs.PathOperation {
	return &vfs.PathOperation{Root: l.upper, Start: dir, Path: fspath.Parse(base)}
}

// addEntries adds all that lies in the directory at place, which the guest calls name.
func (l *changeLister) addEntries(place *vfs.PathOperation, name string) error {
	dir, err := l.vfs.OpenAt(l.ctx, l.creds, place, &vfs.OpenOptions{Flags: linux.O_RDONLY | linux.O_DIRECTORY | linux.O_NOFOLLOW})
	if err != nil {
		return unlessReplaced(err)
	}
	defer dir.DecRef(l.ctx)
	// The callback runs under the file system's lock, so it only collects the names.
	var bases []string
	err = dir.IterDirents(l.ctx, vfs.IterDirentsCallbackFunc(func(entry vfs.Dirent) error {
		if entry.Name != "." && entry.Name != ".." && len(name)+1+len(entry.Name) <= changes.MaxPath {
			bases = append(bases, entry.Name)
		}
		return nil
	}))
	if err != nil {
		return unlessReplaced(err)
	}
	for _, base := range bases {
		if err := l.add(l.at(dir.VirtualDentry(), base), name+"/"+base); err != nil {
			return err
		}
	}
	return nil
}

func (l *changeLister) add(place *vfs.PathOperation, name string) error {
	stat, err := l.vfs.StatAt(l.ctx, l.creds, place, &vfs.StatOptions{Mask: linux.STATX_BASIC_STATS})
	if err != nil {
		return unlessReplaced(err)
	}
	entry := changes.Entry{Path: name, Mode: uint32(stat.Mode), Size: int64(stat.Size), Inode: stat.Ino, Changed: stat.Ctime.ToNsec()}
	switch stat.Mode & linux.S_IFMT {
	case linux.S_IFCHR:
		entry.Deleted = stat.RdevMajor == 0 && stat.RdevMinor == 0
	case linux.S_IFLNK:
		if entry.Target, err = l.vfs.ReadlinkAt(l.ctx, l.creds, place); err != nil {
			return unlessReplaced(err)
		}
	case linux.S_IFDIR:
		value, _ := l.vfs.GetXattrAt(l.ctx, l.creds, place, &vfs.GetXattrOptions{Name: "trusted.overlay.opaque", Size: 1})
		entry.Opaque = value == "y"
		if err := l.out.Write(entry); err != nil {
			return err
		}
		return l.addEntries(place, name)
	}
	return l.out.Write(entry)
}

// unlessReplaced drops the errors which say that a file has gone, or is of another type by now.
func unlessReplaced(err error) error {
	if linuxerr.Equals(linuxerr.ENOENT, err) || linuxerr.Equals(linuxerr.ENOTDIR, err) ||
		linuxerr.Equals(linuxerr.ELOOP, err) || linuxerr.Equals(linuxerr.EINVAL, err) {
		return nil
	}
	return err
}

// touchMapped sets the ctime of a file of the root when it is mapped in a way that can write to it. Linux does that
// at the first write to a page, and gVisor never, which would hide the write from a list of changes.
func touchMapped(mmap kernel.SyscallFn) kernel.SyscallFn {
	return func(t *kernel.Task, number uintptr, args arch.SyscallArguments) (uintptr, *kernel.SyscallControl, error) {
		if flags := args[3].Int(); flags&linux.MAP_SHARED != 0 && flags&linux.MAP_ANONYMOUS == 0 {
			touchIfWritable(t, args[4].Int())
		}
		return mmap(t, number, args)
	}
}

func touchIfWritable(t *kernel.Task, fd int32) {
	file := t.GetFile(fd)
	if file == nil {
		return
	}
	defer file.DecRef(t)
	if file.IsWritable() && file.Mount().Filesystem().FilesystemType().Name() == overlay.Name {
		now := linux.Statx{Mask: linux.STATX_CTIME, Ctime: linux.StatxTimestamp{Nsec: linux.UTIME_NOW}}
		// The task's own rights may no longer be enough. If the file cannot be changed, it cannot be written either.
		_ = file.SetStat(t.Kernel().SupervisorContext(), vfs.SetStatOptions{Stat: now})
	}
}
