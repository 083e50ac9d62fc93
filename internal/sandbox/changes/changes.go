// Package changes carries the list of a guest's changed paths from where the writable layer is to the driver.
//
// A sandbox outlives the driver that made it, so the encoding never changes.
package changes

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

const (
	// MaxPath is the longest path that a system call takes. What lies deeper is not listed.
	MaxPath = unix.PathMax - 1

	maxEntries   = 2_000_000
	maxNameBytes = 256 << 20
)

// ErrMalformed means that a listing was not written by a Writer.
var ErrMalformed = errors.New("the list of changes is malformed")

// Entry is one file of a writable layer.
type Entry struct {
	Path, Target    string
	Deleted, Opaque bool
	// Mode is as stat gives it.
	Mode  uint32
	Size  int64
	Inode uint64
	// Changed is the inode's ctime, in nanoseconds.
	Changed int64
}

// An entry travels as a header, its path and its target. These are the offsets of the header's fields.
const (
	atFlags      = 0
	atPathSize   = 1
	atTargetSize = 3
	atMode       = 5
	atSize       = 9
	atInode      = 17
	atChanged    = 25
	headerSize   = 33

	flagDeleted = 1 << 0
	flagOpaque  = 1 << 1
)

var order = binary.LittleEndian

// Writer encodes entries, in any order.
type Writer struct {
	out *bufio.Writer
}

// NewWriter returns a Writer that must be flushed.
func NewWriter(w io.Writer) *Writer { return &Writer{out: bufio.NewWriterSize(w, 64<<10)} }

// Write takes an entry whose path and target have at most MaxPath bytes.
func (w *Writer) Write(e Entry) error {
	var flags byte
	if e.Deleted {
		flags |= flagDeleted
	}
	if e.Opaque {
		flags |= flagOpaque
	}
	record := append(w.out.AvailableBuffer(), flags)
	record = order.AppendUint16(record, uint16(len(e.Path)))
	record = order.AppendUint16(record, uint16(len(e.Target)))
	record = order.AppendUint32(record, e.Mode)
	record = order.AppendUint64(record, uint64(e.Size))
	record = order.AppendUint64(record, e.Inode)
	record = order.AppendUint64(record, uint64(e.Changed))
	record = append(record, e.Path...)
	record = append(record, e.Target...)
	_, err := w.out.Write(record)
	return err
}

// Flush writes what is buffered.
func (w *Writer) Flush() error { return w.out.Flush() }

// List collects changes, up to a bound. The zero value is empty.
type List struct {
	changes   []sandbox.Change
	nameBytes int
}

// Add returns sandbox.ErrTooManyChanges past the bound. A path longer than MaxPath only counts towards that.
func (l *List) Add(change sandbox.Change) error {
	l.nameBytes += len(change.Path) + len(change.Target)
	switch {
	case len(l.changes) >= maxEntries:
		return fmt.Errorf("%w: more than %d paths", sandbox.ErrTooManyChanges, maxEntries)
	case l.nameBytes > maxNameBytes:
		return fmt.Errorf("%w: more than %d MiB of names", sandbox.ErrTooManyChanges, maxNameBytes>>20)
	case len(change.Path) <= MaxPath:
		l.changes = append(l.changes, change)
	}
	return nil
}

// Decode adds all that a Writer wrote to r. It returns ErrMalformed for anything else.
func (l *List) Decode(r io.Reader) error {
	in := bufio.NewReaderSize(r, 64<<10)
	for {
		if _, err := in.Peek(1); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		change, err := readChange(in)
		if errors.Is(err, io.EOF) {
			return fmt.Errorf("%w: %w", ErrMalformed, io.ErrUnexpectedEOF)
		}
		if err == nil {
			err = l.Add(change)
		}
		if err != nil {
			return err
		}
	}
}

func readChange(in *bufio.Reader) (sandbox.Change, error) {
	header, err := in.Peek(headerSize)
	if err != nil {
		return sandbox.Change{}, err
	}
	pathSize, targetSize := int(order.Uint16(header[atPathSize:])), int(order.Uint16(header[atTargetSize:]))
	if pathSize > MaxPath || targetSize > MaxPath {
		return sandbox.Change{}, fmt.Errorf("%w: a name is too long", ErrMalformed)
	}
	record, err := in.Peek(headerSize + pathSize + targetSize)
	if err != nil {
		return sandbox.Change{}, err
	}
	defer func() { _, _ = in.Discard(len(record)) }()
	name, size := string(record[headerSize:headerSize+pathSize]), int64(order.Uint64(record[atSize:]))
	if !path.IsAbs(name) || name == "/" || name != path.Clean(name) || strings.Contains(name, "\x00") || size < 0 {
		return sandbox.Change{}, fmt.Errorf("%w: an impossible file %.200q", ErrMalformed, name)
	}
	if record[atFlags]&flagDeleted != 0 {
		return sandbox.Change{Path: name, Deleted: true}, nil
	}
	mode := fileMode(order.Uint32(record[atMode:]))
	return sandbox.Change{
		Path:   name,
		Opaque: record[atFlags]&flagOpaque != 0 && mode.IsDir(),
		Mode:   mode,
		Size:   size,
		Target: string(record[headerSize+pathSize:]),
		Stamp:  strconv.FormatUint(order.Uint64(record[atInode:]), 36) + "-" + strconv.FormatUint(order.Uint64(record[atChanged:]), 36),
	}, nil
}

var fileTypes = map[uint32]fs.FileMode{
	unix.S_IFDIR: fs.ModeDir, unix.S_IFLNK: fs.ModeSymlink, unix.S_IFIFO: fs.ModeNamedPipe, unix.S_IFSOCK: fs.ModeSocket,
	unix.S_IFBLK: fs.ModeDevice, unix.S_IFCHR: fs.ModeDevice | fs.ModeCharDevice,
}

func fileMode(raw uint32) fs.FileMode {
	mode := fileTypes[raw&unix.S_IFMT] | fs.FileMode(raw)&fs.ModePerm
	if raw&unix.S_ISUID != 0 {
		mode |= fs.ModeSetuid
	}
	if raw&unix.S_ISGID != 0 {
		mode |= fs.ModeSetgid
	}
	if raw&unix.S_ISVTX != 0 {
		mode |= fs.ModeSticky
	}
	return mode
}

// Sorted returns the changes by path, so that a directory comes before what it holds. Each path comes once, though
// a walk may meet one twice while the guest runs.
func (l *List) Sorted() []sandbox.Change {
	slices.SortFunc(l.changes, func(a, b sandbox.Change) int { return strings.Compare(a.Path, b.Path) })
	l.changes = slices.CompactFunc(l.changes, func(a, b sandbox.Change) bool { return a.Path == b.Path })
	return l.changes
}
