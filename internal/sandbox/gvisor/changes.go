package gvisor

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"github.com/paddock-rl/paddock/internal/guest/rootfs"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/changes"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
)

// Changes wakes a guest that sleeps.
func (b *gvisorSandbox) Changes(ctx context.Context) ([]sandbox.Change, error) {
	list, err := b.changes(ctx)
	if err != nil {
		return nil, fmt.Errorf("list the changes of sandbox %s: %w", b.ID, err)
	}
	return list, nil
}

func (b *gvisorSandbox) changes(ctx context.Context) ([]sandbox.Change, error) {
	b.Still.Lock()
	defer b.Still.Unlock()
	if err := b.wake(); err != nil {
		return nil, err
	}
	root := b.runtime.roots.path(b.record.Root)
	omit, err := rootfs.OwnPaths(root, targets(b.record.Mounts))
	if err != nil {
		return nil, err
	}
	upper, err := b.runtime.engine.listUpper(ctx, b)
	if err != nil {
		return nil, err
	}
	return againstLower(root, slices.DeleteFunc(upper, func(change sandbox.Change) bool {
		return slices.ContainsFunc(omit, func(dir string) bool { return within(change.Path, dir) })
	}))
}

// againstLower drops the whiteouts that hide nothing, which gVisor leaves wherever a file was renamed. It looks
// only through real directories of root, and so follows no link on the host.
func againstLower(root string, upper []sandbox.Change) ([]sandbox.Change, error) {
	merged := map[string]bool{"/": true}
	kept := upper[:0]
	for _, change := range upper {
		var lower fs.FileInfo
		if (change.Deleted || change.Mode.IsDir() && !change.Opaque) && merged[path.Dir(change.Path)] {
			var err error
			lower, err = os.Lstat(filepath.Join(root, change.Path))
			if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENAMETOOLONG) {
				return nil, err
			}
		}
		if change.Mode.IsDir() && lower != nil && lower.IsDir() {
			merged[change.Path] = true
		}
		change.Opaque = change.Mode.IsDir() && !merged[change.Path]
		if !change.Deleted || lower != nil {
			kept = append(kept, change)
		}
	}
	return kept, nil
}

func (*ownSentry) listUpper(ctx context.Context, b *gvisorSandbox) ([]sandbox.Change, error) {
	var list changes.List
	err := throughPipe(ctx, func(w *os.File) error {
		return callSentry(ctx, b.Path(protocol.ControlSocket), protocol.MethodChanges, w)
	}, list.Decode)
	if refused, ok := errors.AsType[refusal](err); ok && refused == unknownMethod {
		return nil, errors.New("it runs on an earlier release of " + sentryName + ", which cannot: start a new sandbox")
	}
	return list.Sorted(), err
}

// listUpper has only runsc's tar to go by, with the contents of every file.
func (r *runsc) listUpper(ctx context.Context, b *gvisorSandbox) ([]sandbox.Change, error) {
	if !r.exactExports {
		takeBack, err := b.lendMemory()
		if err != nil {
			return nil, err
		}
		defer takeBack()
	}
	// The tar fills in the holes of sparse files.
	lister := tarLister{room: 2*int64(b.record.Shape.DiskMB)<<20 + 1<<30, files: map[string]sandbox.Change{}, buf: make([]byte, 64<<10)}
	err := throughPipe(ctx, r.tarUpper(ctx, b), func(upper io.Reader) error { return eachEntry(upper, lister.add) })
	if errors.Is(err, tar.ErrFieldTooLong) {
		err = fmt.Errorf("%w: a name or the attributes of a file take more than a tar can hold", sandbox.ErrTooManyChanges)
	}
	if err != nil {
		return nil, err
	}
	upper := lister.list.Sorted()
	if !r.exactExports {
		err = r.markOpaque(ctx, b, upper)
	}
	return upper, err
}

// markOpaque finds the directories that replaced a lower one, as exportFromOlder does.
func (r *runsc) markOpaque(ctx context.Context, b *gvisorSandbox, upper []sandbox.Change) error {
	lower := newLowerEntries(b.runtime.roots.path(b.record.Root))
	for _, change := range upper {
		if err := lower.note(change.Path, change.Mode.IsDir()); err != nil {
			return err
		}
	}
	hidden, err := r.hiddenDirs(ctx, b, lower)
	for i := range upper {
		_, upper[i].Opaque = slices.BinarySearch(hidden, upper[i].Path)
	}
	return err
}

// stampSeed keeps a guest from making two files with one stamp.
var stampSeed = maphash.MakeSeed()

// tarLister turns gVisor's tar of a writable layer into changes. A tar has neither inodes nor ctimes, so a stamp
// is a hash of the header and the contents.
type tarLister struct {
	list changes.List
	// room is how many more bytes of contents may come.
	room int64
	// files has what a hard link may name.
	files map[string]sandbox.Change
	buf   []byte
}

func (l *tarLister) add(header *tar.Header, body io.Reader) error {
	name := path.Clean("/" + header.Name)
	if name == "/" {
		return nil
	}
	if header.Size > l.room {
		return fmt.Errorf("%w: with %.200q, its files are far larger than its disk", sandbox.ErrTooManyChanges, name)
	}
	l.room -= header.Size
	var change sandbox.Change
	switch {
	case header.Typeflag == tar.TypeLink:
		change = l.files[path.Clean("/"+header.Linkname)]
	case isWhiteout(header):
		change.Deleted = true
	default:
		var hash maphash.Hash
		hash.SetSeed(stampSeed)
		_, _ = fmt.Fprintln(&hash, header.Typeflag, header.Mode, header.Uid, header.Gid, header.ModTime.UnixNano(), header.Linkname)
		if _, err := io.CopyBuffer(&hash, body, l.buf); err != nil {
			return err
		}
		change = sandbox.Change{
			Opaque: header.PAXRecords[opaqueRecord] == "y",
			Mode:   header.FileInfo().Mode(),
			Size:   header.Size + int64(len(header.Linkname)),
			Target: header.Linkname,
			Stamp:  strconv.FormatUint(hash.Sum64(), 36),
		}
	}
	change.Path = name
	if !change.Mode.IsDir() {
		l.files[name] = change
	}
	return l.list.Add(change)
}
