package agent

import (
	"archive/tar"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/xattr"
)

// packer writes files into a tar, in the order of their names.
type packer struct {
	archive *tar.Writer
	// linked has the first name of each file that has several.
	linked map[[2]uint64]string
}

func (*agent) readArchive(req *request, f guest.FileArgs) error {
	given, err := pathOf(f)
	if err != nil {
		return err
	}
	info, err := os.Lstat(given)
	if err != nil {
		return err
	}
	if info.Mode()&(fs.ModeDevice|fs.ModeSocket) != 0 {
		return refuse(guest.KindInvalid, "%s is a device or a socket", given)
	}
	path, name := given, filepath.Base(given)
	if info.IsDir() {
		name = "."
		if path, err = followLinks(given); err != nil {
			return err
		}
	}
	req.PutJSON(wire.TypeValue, -1)
	p := &packer{archive: tar.NewWriter(&limitedWriter{w: req, left: f.Limit, path: given}), linked: map[[2]uint64]string{}}
	if err = p.pack(path, name); err == nil {
		err = p.archive.Close()
	}
	if err == nil {
		req.Put(wire.TypeEnd, nil)
	}
	return err
}

func (p *packer) packContents(dir, prefix string) error {
	file, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	if synthetic(int(file.Fd())) {
		return file.Close()
	}
	names, err := file.Readdirnames(-1)
	_ = file.Close()
	if err != nil {
		return err
	}
	slices.Sort(names)
	for _, name := range names {
		// A file that a running command has removed since the listing is simply not there.
		if err := p.pack(filepath.Join(dir, name), prefix+name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// pack leaves out sockets and devices, which mean nothing elsewhere.
func (p *packer) pack(path, name string) (err error) {
	var info unix.Stat_t
	if err := unix.Lstat(path, &info); err != nil {
		return &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	h := &tar.Header{
		Name:    name,
		Mode:    int64(info.Mode & permissionBits),
		Uid:     int(info.Uid),
		Gid:     int(info.Gid),
		ModTime: time.Unix(info.Mtim.Sec, 0),
	}
	attributes, _ := xattr.Read(path) // as far as the file system allows
	h.PAXRecords = attributes.Records()
	switch info.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		return p.packFile(path, h)
	case unix.S_IFDIR:
		h.Typeflag, h.Name = tar.TypeDir, name+"/"
		if err := p.archive.WriteHeader(h); err != nil {
			return err
		}
		return p.packContents(path, strings.TrimPrefix(h.Name, "./"))
	case unix.S_IFLNK:
		h.Typeflag = tar.TypeSymlink
		if h.Linkname, err = os.Readlink(path); err != nil {
			return err
		}
	case unix.S_IFIFO:
		h.Typeflag = tar.TypeFifo
	default:
		return nil
	}
	return p.archive.WriteHeader(h)
}

func (p *packer) packFile(path string, h *tar.Header) error {
	file, info, err := openRegular(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if info.Nlink > 1 {
		inode := [2]uint64{info.Dev, info.Ino}
		if first, seen := p.linked[inode]; seen {
			h.Typeflag, h.Linkname = tar.TypeLink, first
			return p.archive.WriteHeader(h)
		}
		p.linked[inode] = h.Name
	}
	h.Typeflag, h.Size = tar.TypeReg, info.Size
	if err := p.archive.WriteHeader(h); err != nil {
		return err
	}
	return copyExactly(p.archive, file, h.Size, path)
}
