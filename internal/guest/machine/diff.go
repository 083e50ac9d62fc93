package machine

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	whiteoutPrefix = ".wh."
	opaqueName     = ".wh..wh..opq"

	opaqueXattr   = "trusted.overlay.opaque"
	redirectXattr = "trusted.overlay.redirect"
)

// differ writes overlayfs's upper directory as an OCI layer. The guest may be changing it meanwhile: a
// file that vanishes is left out, and one that changes size is cut or padded to the size first seen.
type differ struct {
	out *tar.Writer
	// merged is the overlay itself.
	merged int
	// omit lists the paths that are left out, with all under them.
	omit []string
	// linked names the first of the entries for each file that has several names.
	linked map[[2]uint64]string
	buf    []byte
}

// withOverlay opens an overlay's upper directory, and the overlay itself, for as long as f runs.
func withOverlay(upper, merged string, f func(upper *os.File, merged int) error) error {
	mergedFD, err := unix.Open(merged, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", merged, err)
	}
	defer func() { _ = unix.Close(mergedFD) }()
	dir, err := os.Open(upper)
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	return f(dir, mergedFD)
}

func writeDiff(w io.Writer, upper, merged string, omit []string) error {
	return withOverlay(upper, merged, func(dir *os.File, mergedFD int) error {
		d := &differ{out: tar.NewWriter(w), merged: mergedFD, omit: omit, linked: map[[2]uint64]string{}, buf: make([]byte, 64<<10)}
		if err := d.addEntries(dir, ""); err != nil {
			return err
		}
		return d.out.Close()
	})
}

// addEntries adds all that lies in dir. Names are relative to the root.
func (d *differ) addEntries(dir *os.File, name string) error {
	bases, err := dir.Readdirnames(0)
	if err != nil && !vanished(err) {
		return fmt.Errorf("list %q: %w", "/"+name, err)
	}
	slices.Sort(bases)
	for _, base := range bases {
		if child := path.Join(name, base); !slices.Contains(d.omit, "/"+child) {
			if err := d.add(int(dir.Fd()), child); err != nil {
				return err
			}
		}
	}
	return nil
}

func vanished(err error) bool { return errors.Is(err, unix.ENOENT) }

func (d *differ) add(dir int, name string) error {
	base := path.Base(name)
	if strings.HasPrefix(base, whiteoutPrefix) {
		return fmt.Errorf("a layer cannot hold %q, since names that start with %s mark deletions: remove it", "/"+name, whiteoutPrefix)
	}
	if len(name) >= unix.PathMax {
		return fmt.Errorf("a layer cannot hold %.200q..., which is longer than %d bytes: remove it", "/"+name, unix.PathMax-1)
	}
	// All that follows goes through this descriptor, so it is about one file whatever the guest does.
	fd, err := unix.Openat(dir, base, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if vanished(err) {
		return nil
	} else if err != nil {
		return fmt.Errorf("open %q: %w", "/"+name, err)
	}
	defer func() { _ = unix.Close(fd) }()
	header, err := d.describe(fd, name)
	if err != nil {
		return fmt.Errorf("read %q: %w", "/"+name, err)
	}
	if header == nil {
		return nil
	}
	if err := d.out.WriteHeader(header); err != nil {
		return fmt.Errorf("describe %q: %w", "/"+name, err)
	}
	switch {
	case header.Typeflag == tar.TypeDir:
		return d.addDir(fd, name)
	case header.Size > 0:
		if err := d.copy(fd, header.Size); err != nil {
			return fmt.Errorf("read %q: %w", "/"+name, err)
		}
	}
	return nil
}

func byDescriptor(fd int) string { return fmt.Sprint("/proc/self/fd/", fd) }

// describe returns nil for a socket, which a layer cannot hold.
func (d *differ) describe(fd int, name string) (h *tar.Header, err error) {
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return nil, err
	}
	h = &tar.Header{Name: name, Mode: int64(st.Mode & 0o7777), Uid: int(st.Uid), Gid: int(st.Gid), ModTime: time.Unix(st.Mtim.Sec, 0)}
	switch kind := st.Mode & unix.S_IFMT; kind {
	case unix.S_IFCHR, unix.S_IFBLK:
		if kind == unix.S_IFCHR && st.Rdev == 0 {
			return mark(path.Dir(name), whiteoutPrefix+path.Base(name)), nil
		}
		h.Typeflag, h.Devmajor, h.Devminor = tar.TypeChar, int64(unix.Major(st.Rdev)), int64(unix.Minor(st.Rdev))
		if kind == unix.S_IFBLK {
			h.Typeflag = tar.TypeBlock
		}
		return h, nil
	case unix.S_IFIFO:
		h.Typeflag = tar.TypeFifo
		return h, nil
	case unix.S_IFLNK:
		n, err := unix.Readlinkat(fd, "", d.buf)
		h.Typeflag, h.Linkname = tar.TypeSymlink, string(d.buf[:max(n, 0)])
		return h, err
	case unix.S_IFDIR:
		h.Typeflag, h.Name = tar.TypeDir, name+"/"
	case unix.S_IFREG:
		if id := [2]uint64{st.Dev, st.Ino}; st.Nlink > 1 {
			if first, ok := d.linked[id]; ok {
				h.Typeflag, h.Linkname = tar.TypeLink, first
				return h, nil
			}
			d.linked[id] = name
		}
		h.Typeflag, h.Size = tar.TypeReg, st.Size
	default:
		return nil, nil
	}
	h.PAXRecords, err = d.xattrs(byDescriptor(fd))
	return h, err
}

func mark(dir, base string) *tar.Header {
	return &tar.Header{Typeflag: tar.TypeReg, Name: path.Join(dir, base)}
}

// xattrs leaves out overlayfs's own, and those whose names a tar cannot hold.
func (d *differ) xattrs(path string) (map[string]string, error) {
	n, err := unix.Listxattr(path, d.buf)
	if err != nil || n == 0 {
		return nil, err
	}
	records := map[string]string{}
	for name := range strings.SplitSeq(string(d.buf[:n-1]), "\x00") {
		if strings.HasPrefix(name, "trusted.") || strings.Contains(name, "=") {
			continue
		}
		if n, err := unix.Getxattr(path, name, d.buf); err == nil {
			records["SCHILY.xattr."+name] = string(d.buf[:n])
		} else if !errors.Is(err, unix.ENODATA) {
			return nil, err
		}
	}
	return records, nil
}

func (d *differ) addDir(fd int, name string) error {
	has := func(xattr string) bool {
		_, err := unix.Getxattr(byDescriptor(fd), xattr, nil)
		return err == nil
	}
	renamed := has(redirectXattr)
	if renamed || has(opaqueXattr) {
		if err := d.out.WriteHeader(mark(name, opaqueName)); err != nil {
			return err
		}
	}
	// A layer cannot say that a directory has moved, so it gets all that the guest sees there.
	from, relative := fd, "."
	if renamed {
		from, relative = d.merged, name
	}
	opened, err := unix.Openat2(from, relative, &unix.OpenHow{Flags: unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if vanished(err) {
		return nil
	} else if err != nil {
		return fmt.Errorf("open %q: %w", "/"+name, err)
	}
	dir := os.NewFile(uintptr(opened), name)
	defer func() { _ = dir.Close() }()
	return d.addEntries(dir, name)
}

func (d *differ) copy(fd int, size int64) error {
	file, err := unix.Open(byDescriptor(fd), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(file) }()
	for size > 0 {
		piece := d.buf[:min(size, int64(len(d.buf)))]
		n, err := unix.Read(file, piece)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return err
		case n == 0:
			clear(piece)
			n = len(piece)
		}
		if _, err := d.out.Write(piece[:n]); err != nil {
			return err
		}
		size -= int64(n)
	}
	return nil
}
