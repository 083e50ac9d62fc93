package imagefs

import (
	"path"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/sentry/vfs"
)

// file is an open regular file or directory of the image.
type file struct {
	vfs.FileDescriptionImpl
	vfsfd vfs.FileDescription
	// opened is the same file in the host's file system, which serves every call that is not below.
	opened *vfs.FileDescription
	fs     *filesystem
}

func (f *file) Release(ctx context.Context) { f.opened.DecRef(ctx) }

func (f *file) Stat(ctx context.Context, opts vfs.StatOptions) (linux.Statx, error) {
	stat, err := f.opened.Stat(ctx, opts)
	if err != nil {
		return stat, err
	}
	return f.fs.restate(ctx, f.opened.Dentry(), stat, opts)
}

// IterDirents gives each entry the number of its own path. Only stat tells that two names are hard links.
func (f *file) IterDirents(ctx context.Context, each vfs.IterDirentsCallback) error {
	dir, err := f.fs.pathOf(ctx, f.opened.Dentry())
	if err != nil {
		return err
	}
	return f.opened.IterDirents(ctx, vfs.IterDirentsCallbackFunc(func(entry vfs.Dirent) error {
		entry.Ino = number(path.Join(dir, entry.Name))
		return each.Handle(entry)
	}))
}
