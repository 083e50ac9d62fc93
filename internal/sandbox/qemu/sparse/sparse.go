// Package sparse copies files without filling their holes. Where the file system can share blocks
// between files, as XFS and Btrfs can, a copy takes neither time nor room.
package sparse

import (
	"context"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// stepBytes is how much is copied before a cancellation is noticed.
const stepBytes = 64 << 20

// Extents calls visit, in order, for each range below size in which f has data.
func Extents(f *os.File, size int64, visit func(start, end int64) error) error {
	for end := int64(0); end < size; {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) || err == nil && start >= size {
			return nil
		}
		if err == nil {
			end, err = f.Seek(start, unix.SEEK_HOLE)
		}
		if err == nil {
			err = visit(start, min(end, size))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// CopyRange copies a range of src to the same place in dst. It moves dst's offset.
func CopyRange(ctx context.Context, dst, src *os.File, start, end int64) error {
	for start < end {
		if err := ctx.Err(); err != nil {
			return err
		}
		n, err := copyStep(dst, src, start, int(min(end-start, stepBytes)))
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return &os.LinkError{Op: "copy", Old: src.Name(), New: dst.Name(), Err: err}
		case n == 0:
			return &os.PathError{Op: "read", Path: src.Name(), Err: io.ErrUnexpectedEOF}
		default:
			start += int64(n)
		}
	}
	return nil
}

func copyStep(dst, src *os.File, offset int64, length int) (int, error) {
	from, to := offset, offset
	n, err := unix.CopyFileRange(int(src.Fd()), &from, int(dst.Fd()), &to, length, 0)
	if !errors.Is(err, unix.EXDEV) && !errors.Is(err, unix.EOPNOTSUPP) && !errors.Is(err, unix.EINVAL) {
		return n, err
	}
	if _, err := dst.Seek(offset, io.SeekStart); err != nil {
		return 0, err
	}
	return unix.Sendfile(int(dst.Fd()), int(src.Fd()), &offset, length)
}

// Copy makes the empty file dst a copy of the first size bytes of src.
func Copy(ctx context.Context, dst, src *os.File, size int64) error {
	if err := dst.Truncate(size); err != nil {
		return err
	}
	return Extents(src, size, func(start, end int64) error { return CopyRange(ctx, dst, src, start, end) })
}

// CopyFile is Copy into a new file, which only its owner can read.
func CopyFile(ctx context.Context, dst, src string, size int64) error {
	in, err := os.Open(src)
	if err != nil {
		return err
	}
	defer func() { _ = in.Close() }()
	out, err := os.OpenFile(dst, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(Copy(ctx, out, in, size), out.Close())
}

// Share gives a file that never changes another name: a hard link if it can, and else a copy.
func Share(ctx context.Context, dst, src string, size int64) error {
	err := os.Link(src, dst)
	if errors.Is(err, unix.EXDEV) || errors.Is(err, unix.EMLINK) || errors.Is(err, unix.EPERM) {
		return CopyFile(ctx, dst, src, size)
	}
	return err
}
