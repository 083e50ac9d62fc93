package image

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/xattr"
)

// ImportTar stores a tar as [PutLayer] does, and saves a template that is defaults with that layer
// on top of any that it has. It returns the template's digest.
func ImportTar(ctx context.Context, s *store.Store, rootTar io.Reader, defaults Manifest) (digest string, err error) {
	if err := defaults.Validate(); err != nil {
		return "", err
	}
	layer, err := PutLayer(ctx, s, rootTar)
	if err != nil {
		return "", err
	}
	if layer.Size == 0 {
		return "", invalid("the archive has no bytes")
	}
	defaults.Layers = append(slices.Clip(defaults.Layers), layer)
	return defaults.Save(ctx, s)
}

// ImportDir is [ImportTar] for the files under dir.
func ImportDir(ctx context.Context, s *store.Store, dir string, defaults Manifest) (digest string, err error) {
	r := TarDir(dir)
	defer r.Close()
	if digest, err = ImportTar(ctx, s, r, defaults); err != nil {
		return "", fmt.Errorf("import %s: %w", dir, err)
	}
	return digest, nil
}

// TarDir streams the files under dir as a layer. The same files always give the same bytes.
// Times are cut to seconds. Sockets, devices and the contents of a mounted proc or sysfs are left out.
func TarDir(dir string) io.ReadCloser {
	r, w := io.Pipe()
	stream := &tarStream{PipeReader: r, done: make(chan struct{})}
	go func() {
		defer close(stream.done)
		w.CloseWithError(writeTar(w, dir))
	}()
	return stream
}

type tarStream struct {
	*io.PipeReader
	done chan struct{}
}

func (s *tarStream) Close() error {
	err := s.PipeReader.Close()
	<-s.done
	return err
}

type inode struct{ device, number uint64 }

type archiver struct {
	tar    *tar.Writer
	buffer []byte
	linked map[inode]string
}

func writeTar(w io.Writer, dir string) error {
	buffered := bufio.NewWriterSize(w, 256<<10)
	a := archiver{tar: tar.NewWriter(buffered), buffer: make([]byte, 256<<10), linked: make(map[inode]string)}
	if err := a.addChildren(dir, ""); err != nil {
		return err
	}
	if err := a.tar.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}

func (a *archiver) addChildren(dir, prefix string) error {
	var system unix.Statfs_t
	if unix.Statfs(dir, &system) == nil && (system.Type == unix.PROC_SUPER_MAGIC || system.Type == unix.SYSFS_MAGIC) {
		return nil
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := a.add(filepath.Join(dir, entry.Name()), prefix+entry.Name()); err != nil {
			return err
		}
	}
	return nil
}

func (a *archiver) add(path, name string) error {
	var st unix.Stat_t
	if err := unix.Lstat(path, &st); err != nil {
		return &fs.PathError{Op: "lstat", Path: path, Err: err}
	}
	h, err := a.header(path, name, &st)
	if h == nil {
		return err
	}
	if err := a.tar.WriteHeader(h); err != nil {
		return fmt.Errorf("archive %s: %w", path, err)
	}
	switch {
	case h.Typeflag == tar.TypeDir:
		return a.addChildren(path, h.Name)
	case h.Size > 0:
		return a.addContent(path, h.Size)
	}
	return nil
}

// header returns nil for a file that is left out.
func (a *archiver) header(path, name string, st *unix.Stat_t) (h *tar.Header, err error) {
	h = &tar.Header{Name: name, Mode: int64(st.Mode & 0o7777), Uid: int(st.Uid), Gid: int(st.Gid), ModTime: time.Unix(st.Mtim.Sec, 0)}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		h.Typeflag, h.Name = tar.TypeDir, name+"/"
	case unix.S_IFREG:
		h.Typeflag, h.Size = tar.TypeReg, st.Size
	case unix.S_IFIFO:
		h.Typeflag = tar.TypeFifo
	case unix.S_IFLNK:
		h.Typeflag = tar.TypeSymlink
		if h.Linkname, err = os.Readlink(path); err != nil {
			return nil, err
		}
	default:
		return nil, nil
	}
	if h.Typeflag != tar.TypeDir && st.Nlink > 1 {
		id := inode{st.Dev, st.Ino}
		if first, ok := a.linked[id]; ok {
			h.Typeflag, h.Linkname, h.Size = tar.TypeLink, first, 0
			return h, nil
		}
		a.linked[id] = name
	}
	xattrs, err := xattr.Read(path)
	if err != nil {
		return nil, err
	}
	h.PAXRecords = xattrs.Records()
	return h, nil
}

func (a *archiver) addContent(path string, size int64) error {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	// Hiding the file's WriteTo makes the copy use our buffer.
	n, err := io.CopyBuffer(a.tar, struct{ io.Reader }{f}, a.buffer)
	if errors.Is(err, tar.ErrWriteTooLong) || err == nil && n != size {
		return fmt.Errorf("%s changed while it was read", path)
	}
	return err
}
