// Package imagefs makes the files of a sandbox's image look the same on every node.
//
// gVisor shows a guest the inode numbers and change times that the image's files have on the host. Both come
// from when and where the node unpacked the image, so they differ after a restore on another node. git then
// takes every file of a repository for changed, and gVisor's overlay, which remembers numbers across a
// snapshot, can give two files the same one.
//
// This file system lies between that overlay and the host's files. It derives a file's number from its path,
// and gives its modification time as all of its times. Everything else passes through.
package imagefs

import (
	"reflect"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/sentry/fsimpl/gofer"
	"gvisor.dev/gvisor/pkg/sentry/kernel/auth"
	"gvisor.dev/gvisor/pkg/sentry/vfs"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/internal/field"
)

// Install takes the place of gVisor's file system for the host's files. It must precede the root's mount.
func Install(v *vfs.VirtualFilesystem) {
	registered := field.Of(reflect.ValueOf(v), "fsTypes").MapIndex(reflect.ValueOf(gofer.Name))
	field.Of(registered, "fsType").Set(reflect.ValueOf(&filesystemType{}))
}

// filesystemType mounts the root as a filesystem, and leaves other directories of the host to gVisor.
type filesystemType struct{ gofer.FilesystemType }

func (t *filesystemType) GetFilesystem(
	ctx context.Context, v *vfs.VirtualFilesystem, creds *auth.Credentials, source string, opts vfs.GetFilesystemOptions,
) (*vfs.Filesystem, *vfs.Dentry, error) {
	host, root, err := t.FilesystemType.GetFilesystem(ctx, v, creds, source, opts)
	if options, _ := opts.InternalData.(gofer.InternalFilesystemOptions); err != nil || options.UniqueID.Path != "/" {
		return host, root, err
	}
	defer host.DecRef(ctx)
	fs := &filesystem{FilesystemImpl: host.Impl(), creds: creds}
	if fs.device, err = v.GetAnonBlockDevMinor(); err != nil {
		root.DecRef(ctx)
		return nil, nil, err
	}
	fs.host = v.NewDisconnectedMount(host, root, &vfs.MountOptions{ReadOnly: true})
	fs.vfsfs.Init(v, t, fs)
	return &fs.vfsfs, root, nil
}

// filesystem shares its dentries with the host's file system, which serves every call that is not below.
type filesystem struct {
	vfs.FilesystemImpl
	vfsfs vfs.Filesystem
	// host is a mount of the host's file system, on which alone that can open files.
	host   *vfs.Mount
	creds  *auth.Credentials
	device uint32
	links  hardLinks
}

func (fs *filesystem) Release(ctx context.Context) {
	fs.vfsfs.VirtualFilesystem().PutAnonBlockDevMinor(fs.device)
	fs.host.DecRef(ctx)
}

// at names a dentry in the host's mount.
func (fs *filesystem) at(d *vfs.Dentry) *vfs.PathOperation {
	start := vfs.MakeVirtualDentry(fs.host, d)
	return &vfs.PathOperation{Root: start, Start: start}
}

func (fs *filesystem) pathOf(ctx context.Context, d *vfs.Dentry) (string, error) {
	return fs.vfsfs.VirtualFilesystem().PathnameInFilesystem(ctx, vfs.MakeVirtualDentry(fs.host, d))
}

func (fs *filesystem) StatAt(ctx context.Context, rp *vfs.ResolvingPath, opts vfs.StatOptions) (linux.Statx, error) {
	d, err := fs.GetDentryAt(ctx, rp, vfs.GetDentryOptions{})
	if err != nil {
		return linux.Statx{}, err
	}
	defer d.DecRef(ctx)
	stat, err := fs.vfsfs.VirtualFilesystem().StatAt(ctx, fs.creds, fs.at(d), &opts)
	if err != nil {
		return stat, err
	}
	return fs.restate(ctx, d, stat, opts)
}

// restate replaces what belongs to this node's copy of a file. The overlay asks for a number once for each
// look-up, and never afterwards.
func (fs *filesystem) restate(ctx context.Context, d *vfs.Dentry, stat linux.Statx, opts vfs.StatOptions) (linux.Statx, error) {
	onHost := hostFile{stat.DevMinor, stat.Ino}
	stat.DevMajor, stat.DevMinor = linux.UNNAMED_MAJOR, fs.device
	stat.Atime, stat.Ctime, stat.Btime = stat.Mtime, stat.Mtime, stat.Mtime
	// The overlay uses the number of a lower directory even when it has not asked for it.
	isDir := stat.Mode&linux.S_IFMT == linux.S_IFDIR
	if opts.Mask&linux.STATX_INO == 0 && !isDir {
		stat.Mask, stat.Ino = stat.Mask&^linux.STATX_INO, 0
		return stat, nil
	}
	path, err := fs.pathOf(ctx, d)
	if err != nil {
		return stat, err
	}
	if stat.Nlink > 1 && !isDir {
		path = fs.links.firstName(onHost, path, func(name string) (hostFile, error) { return fs.locate(ctx, name) })
	}
	stat.Ino = number(path)
	return stat, nil
}

func (fs *filesystem) OpenAt(ctx context.Context, rp *vfs.ResolvingPath, opts vfs.OpenOptions) (*vfs.FileDescription, error) {
	d, err := fs.GetDentryAt(ctx, rp, vfs.GetDentryOptions{})
	if err != nil {
		return nil, err
	}
	defer d.DecRef(ctx)
	opened, err := rp.VirtualFilesystem().OpenAt(ctx, rp.Credentials(), fs.at(d), &opts)
	if err != nil {
		return nil, err
	}
	stat, err := opened.Stat(ctx, vfs.StatOptions{Mask: linux.STATX_TYPE})
	// The overlay hands a device or a FIFO to the guest as it is, and gVisor knows those by their Go types.
	if kind := stat.Mode & linux.S_IFMT; err != nil || kind != linux.S_IFREG && kind != linux.S_IFDIR {
		return opened, nil
	}
	f := &file{FileDescriptionImpl: opened.Impl(), opened: opened, fs: fs}
	options := opened.Options()
	if err := f.vfsfd.Init(f, opened.StatusFlags(), rp.Credentials(), rp.Mount(), d, &options); err != nil {
		opened.DecRef(ctx)
		return nil, err
	}
	return &f.vfsfd, nil
}
