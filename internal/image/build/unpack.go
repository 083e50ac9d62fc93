package build

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/mikelolasagasti/xz"

	"github.com/paddock-rl/paddock/internal/image"
)

const (
	blockSize = 512
	xzMagic   = "\xfd7zXZ\x00"
)

// mayBeArchive looks at a file's first block, and says whether it is compressed or begins like a tar.
func mayBeArchive(head []byte) bool {
	if slices.ContainsFunc([]string{xzMagic, "\x1f\x8b\x08", "BZh", "\x28\xb5\x2f\xfd"}, func(magic string) bool {
		return bytes.HasPrefix(head, []byte(magic))
	}) {
		return true
	}
	if len(head) < blockSize {
		return false
	}
	_, err := tar.NewReader(bytes.NewReader(head)).Next()
	return !errors.Is(err, tar.ErrHeader)
}

// decompress adds xz to what layers may have. Its decoder refuses a dictionary of more than 64 MiB.
func decompress(r io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReader(r)
	if head, _ := buffered.Peek(len(xzMagic)); string(head) != xzMagic {
		return image.Decompress(buffered)
	}
	plain, err := xz.NewReader(buffered, xz.DefaultDictMax)
	return io.NopCloser(plain), err
}

// unpack is what ADD does to a tar. As in Docker, the content decides and not the name: a file that has
// no first entry is no archive.
func (w *copier) unpack(ctx context.Context, name string, f *file) (unpacked bool, err error) {
	// The cursor reports the store's faults by itself, so what goes wrong in decoding is the archive's.
	err = w.cursor.read(ctx, f, func(content io.Reader) error {
		plain, err := decompress(content)
		if err != nil {
			return nil
		}
		defer plain.Close()
		var dir string
		var writing error
		err = eachEntry(plain, func(h *tar.Header, content io.Reader) error {
			if !unpacked {
				unpacked = true
				dir, writing = w.dest.makeDirs(ctx, w.step.Dest, w.chown, 0o755)
			}
			if writing == nil {
				writing = w.unpackEntry(ctx, dir, h, archiveContent{content, name})
			}
			return writing
		})
		if writing != nil {
			return writing
		} else if err == nil && unpacked {
			// A checksum of the compression comes after the tar's end.
			_, err = io.Copy(io.Discard, io.LimitReader(plain, 16<<20))
		}
		if errors.Is(err, xz.ErrMemlimit) {
			return refuse("%.200q needs more than 64 MiB to unpack: compress it with xz -9 at most", name)
		} else if _, pastLimit := errors.AsType[*Error](err); pastLimit || err != nil && unpacked {
			return cannotUnpack(name, err)
		}
		return nil
	})
	return unpacked, err
}

func (w *copier) unpackEntry(ctx context.Context, dir string, h *tar.Header, content io.Reader) error {
	e := essentials(h)
	name, err := under(dir, h.Name)
	if err != nil {
		return err
	}
	switch e.Typeflag {
	case tar.TypeLink:
		if e.Linkname, err = under(dir, h.Linkname); err != nil {
			return err
		}
	case tar.TypeReg, tar.TypeDir, tar.TypeSymlink, tar.TypeFifo:
	default:
		return nil // a layer has no devices
	}
	if name == dir {
		return nil
	}
	if w.step.Chown != "" {
		e.Uid, e.Gid = w.chown.UID, w.chown.GID
	}
	return w.dest.place(ctx, name, e, content, keep{mode: true})
}

// under returns the path of an archive's entry.
func under(dir, name string) (string, error) {
	if clean := path.Clean(strings.TrimLeft(name, "/")); clean == ".." || strings.HasPrefix(clean, "../") {
		return "", refuse("the archive names %.200q, which is outside its root", name)
	}
	return path.Join(dir, name), nil
}

// archiveContent tells a damaged archive from a failure to write its files.
type archiveContent struct {
	r    io.Reader
	name string
}

func (a archiveContent) Read(p []byte) (int, error) {
	n, err := a.r.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = cannotUnpack(a.name, err)
	}
	return n, err
}

func cannotUnpack(name string, err error) error {
	return refuse("cannot unpack %.200q: %v", name, err)
}
