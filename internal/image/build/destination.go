package build

import (
	"archive/tar"
	"context"
	"io"
	"path"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/xattr"
)

// maxWrittenBytes bounds the names that a destination remembers.
const maxWrittenBytes = 256 << 20

// destination writes files into a sandbox, as one tar that is unpacked at its root. It asks the sandbox
// only about paths that it has not written to, so no answer depends on how far the unpacking has come.
type destination struct {
	out    *tar.Writer
	before *sandboxTree
	// written has the tar's new directories and symlinks, and the files that replace known ones.
	written      map[string]*tar.Header
	writtenBytes int
}

// writeFiles puts what write gives the destination into the sandbox.
func writeFiles(ctx context.Context, sandbox Sandbox, write func(*destination) error) error {
	return pipeTar(func(out *tar.Writer) error {
		return write(&destination{out: out, before: newSandboxTree(sandbox), written: map[string]*tar.Header{}})
	}, func(r io.Reader) error {
		return sandbox.WriteArchive(ctx, "/", r)
	})
}

// lstat shows the sandbox as it will be.
func (d *destination) lstat(ctx context.Context, name string) (*tar.Header, error) {
	if h := d.written[name]; h != nil || d.written[path.Dir(name)] != nil {
		return h, nil
	}
	return d.before.lstat(ctx, name)
}

// makeDirs makes sure of a directory, and returns its path with symlinks followed. What is missing is
// made for who: the directory with mode, and those above it with 0755.
func (d *destination) makeDirs(ctx context.Context, dir string, who owner, mode int64) (string, error) {
	at, old, err := d.findDir(ctx, dir)
	if err != nil || old != nil {
		return at, err
	}
	if _, err := d.makeDirs(ctx, path.Dir(at), who, 0o755); err != nil {
		return "", err
	}
	return at, d.write(at, &tar.Header{Typeflag: tar.TypeDir, Mode: mode, Uid: who.UID, Gid: who.GID, ModTime: time.Now()}, nil)
}

// findDir returns where dir leads, and the directory that is there, or nil.
func (d *destination) findDir(ctx context.Context, dir string) (string, *tar.Header, error) {
	at, old, err := resolve(ctx, d, dir)
	if err == nil && old != nil && old.Typeflag != tar.TypeDir {
		return "", nil, refuse("%.200q is in the image already, and is not a directory", dir)
	}
	return at, old, err
}

// keep says what a directory of the image keeps when another is copied onto it.
type keep struct{ mode, owner bool }

// place writes an entry of any kind.
func (d *destination) place(ctx context.Context, name string, h *tar.Header, content io.Reader, k keep) error {
	dir, err := d.makeDirs(ctx, path.Dir(name), owner{}, 0o755)
	if err != nil {
		return err
	}
	name = path.Join(dir, path.Base(name))
	if h.Typeflag != tar.TypeDir {
		return d.write(name, h, content)
	}
	name, old, err := d.findDir(ctx, name)
	if err != nil {
		return err
	}
	if old == nil || d.written[name] != nil {
		return d.write(name, h, nil)
	}
	if k.mode {
		h.Mode = old.Mode
	}
	if k.owner {
		h.Uid, h.Gid = old.Uid, old.Gid
	}
	if name == "/" || h.Mode == old.Mode && h.Uid == old.Uid && h.Gid == old.Gid && h.PAXRecords == nil {
		return nil
	}
	h.Name = name[1:]
	return d.out.WriteHeader(h)
}

func (d *destination) writeText(name, text string, who owner, mode int64) error {
	h := &tar.Header{Typeflag: tar.TypeReg, Size: int64(len(text)), Mode: mode, Uid: who.UID, Gid: who.GID, ModTime: time.Now()}
	return d.write(name, h, strings.NewReader(text))
}

// write adds an entry that is not a directory of the image. Its path leads through no symlink.
func (d *destination) write(name string, h *tar.Header, content io.Reader) error {
	// In a layer, that prefix would delete a file instead.
	if strings.HasPrefix(path.Base(name), ".wh.") {
		return refuse("%.200q cannot be in an image, since its name begins with .wh.", name)
	}
	if h.Typeflag == tar.TypeDir || h.Typeflag == tar.TypeSymlink || d.written[name] != nil || d.before.seen[name] != nil {
		d.writtenBytes += len(name) + len(h.Linkname) + xattr.Set(h.PAXRecords).Bytes() + blockSize
		if d.writtenBytes > maxWrittenBytes {
			return refuse("there are too many directories and symlinks for one step")
		}
		d.written[name] = h
	}
	h.Name = name[1:]
	return writeEntry(d.out, h, content)
}
