package sentry

import (
	"errors"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/hostarch"
	"gvisor.dev/gvisor/pkg/safecopy"
	"gvisor.dev/gvisor/pkg/sentry/arch"
	"gvisor.dev/gvisor/pkg/sentry/fsimpl/gofer"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/platform"
	"gvisor.dev/gvisor/pkg/sentry/vfs"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
)

// fullUnder is the free space under which a file system may refuse a page. It allows for a huge one.
const fullUnder = 4 << 20

// diskWatch counts what fails in the guest because a disk of the node is full.
//
// The guest sees the same errors at its own limit. But gVisor makes those itself, as a linuxerr, and passes the
// host's on as a unix.Errno.
type diskWatch struct {
	errors *atomic.Uint32
	// disks has a descriptor on each file system that the guest writes to.
	disks []int
	// limit is the sandbox's disk_mb, in bytes.
	limit uint64
}

// writtenFile gives the place of the argument that names the file, for the calls that add to one.
var writtenFile = map[string]int{
	"write": 0, "writev": 0, "pwrite64": 0, "pwritev": 0, "pwritev2": 0, "fallocate": 0, "sendfile": 0,
	"splice": 2, "copy_file_range": 2,
}

// watch wraps a system call. Most calls can need the disk, since a change to a file of the image copies it first.
func (w *diskWatch) watch(name string, call kernel.SyscallFn) kernel.SyscallFn {
	// A program need not try again after a short write, and would then never be given the error.
	mayBeShort := name == "write" || name == "pwrite64"
	return func(t *kernel.Task, number uintptr, args arch.SyscallArguments) (uintptr, *kernel.SyscallControl, error) {
		result, control, err := call(t, number, args)
		short := mayBeShort && result < args[2].Value
		if (err != nil || short) && w.isToBlame(t, name, args, err) {
			w.errors.Add(1)
		}
		return result, control, err
	}
}

func (w *diskWatch) isToBlame(t *kernel.Task, name string, args arch.SyscallArguments, err error) bool {
	if _, faulted := err.(safecopy.BusError); faulted || linuxerr.Equals(linuxerr.EFAULT, err) { //nolint:errorlint // gVisor never wraps it.
		return w.full() // The call's buffer may be a mapping of a file.
	}
	if err != nil && !errors.Is(err, unix.ENOSPC) {
		return false
	}
	place, writes := writtenFile[name]
	if !writes {
		// A file system also says this of an attribute that is too large for it.
		return !strings.HasSuffix(name, "setxattr") || w.full()
	}
	file := t.GetFile(args[place].Int())
	if file == nil {
		return false
	}
	defer file.DecRef(t)
	stat, statErr := file.Stat(t, vfs.StatOptions{Mask: linux.STATX_TYPE | linux.STATX_SIZE, Sync: linux.AT_STATX_DONT_SYNC})
	if statErr != nil || stat.Mode&linux.S_IFMT != linux.S_IFREG {
		return false
	}
	if name == "fallocate" {
		stat.Size = args[2].Uint64() + args[3].Uint64()
	}
	// A volume has no limit of its own, so a guest could ask it for more than any node has.
	if stat.Size > w.limit && file.Mount().Filesystem().FilesystemType().Name() == gofer.Name {
		return false
	}
	return err != nil || w.full()
}

func (w *diskWatch) full() bool {
	return slices.ContainsFunc(w.disks, func(fd int) bool {
		var stat unix.Statfs_t
		// A file system that has no size reports no blocks.
		return unix.Fstatfs(fd, &stat) == nil && stat.Blocks > 0 && stat.Bavail*uint64(stat.Bsize) < fullUnder
	})
}

// watchFaults puts the watch between gVisor and systrap. A write to a mapping makes no system call: the host
// answers it with SIGBUS, which gVisor hands to the guest.
func (w *diskWatch) watchFaults() error {
	systrap, err := platform.Lookup(protocol.Systrap)
	if err != nil {
		return err
	}
	platform.Register(protocol.Systrap, watchedConstructor{systrap, w})
	return nil
}

type watchedConstructor struct {
	platform.Constructor
	watch *diskWatch
}

func (c watchedConstructor) New(options platform.Options) (platform.Platform, error) {
	p, err := c.Constructor.New(options)
	return &watchedPlatform{p, c.watch}, err
}

type watchedPlatform struct {
	platform.Platform
	watch *diskWatch
}

func (p *watchedPlatform) NewContext(ctx context.Context) platform.Context {
	return &watchedContext{p.Platform.NewContext(ctx), p.watch}
}

type watchedContext struct {
	platform.Context
	watch *diskWatch
}

func (c *watchedContext) Switch(
	ctx context.Context, mm platform.MemoryManager, registers *arch.Context64, cpu int32,
) (*linux.SignalInfo, hostarch.AccessType, error) {
	signal, access, err := c.Context.Switch(ctx, mm, registers, cpu)
	// A guest gets the same signal for reading past the end of a file.
	if signal != nil && linux.Signal(signal.Signo) == linux.SIGBUS && c.watch.full() {
		c.watch.errors.Add(1)
	}
	return signal, access, err
}
