package build

import (
	"archive/tar"
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/xattr"
)

// maxXattrBytes bounds the extended attributes that an index holds in memory.
const maxXattrBytes = 256 << 20

// index describes the files of a stored tar: a build context, or an excerpt of a stage.
// Their contents stay in the store.
type index struct {
	blob string
	root *file
	// xattrBytes is the size of all its files' extended attributes.
	xattrBytes int
}

// file is what an index knows of an entry. The names of a hard link share one.
type file struct {
	kind       byte
	mayUnpack  bool
	mode, size int64
	owner      owner
	modified   int64
	target     string
	xattrs     xattr.Set
	// position counts the tar's entries from 1.
	position int
	digest   [sha256.Size]byte
	children map[string]*file
}

func (f *file) header() *tar.Header {
	return &tar.Header{
		Typeflag: f.kind, Mode: f.mode, Size: f.size, Linkname: f.target,
		Uid: f.owner.UID, Gid: f.owner.GID, ModTime: time.Unix(f.modified, 0), PAXRecords: f.xattrs.Records(),
	}
}

// walk visits f and all that is under it, parents first and in the order of their names.
func (f *file) walk(name string, visit func(name string, f *file)) {
	visit(name, f)
	for _, child := range slices.Sorted(maps.Keys(f.children)) {
		f.children[child].walk(path.Join(name, child), visit)
	}
}

func impliedDir() *file {
	return &file{kind: tar.TypeDir, mode: 0o755, children: map[string]*file{}}
}

// readIndex reads a layer, whose limits image.PutLayer has checked. Nil is an empty one.
func readIndex(ctx context.Context, s *store.Store, layer *image.Layer) (*index, error) {
	if layer == nil {
		return &index{root: impliedDir()}, nil
	}
	body, err := s.Get(ctx, layer.Digest)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	x := &index{blob: layer.Digest, root: impliedDir()}
	position, buffer := 0, bufio.NewReaderSize(nil, 32<<10)
	err = eachEntry(body, func(h *tar.Header, content io.Reader) error {
		position++
		buffer.Reset(content)
		return cmp.Or(ctx.Err(), x.add(h, position, buffer))
	})
	// The store finds damage only at the end of a blob, and damage makes a good tar look like a bad one.
	if _, damage := io.Copy(io.Discard, body); damage != nil {
		return nil, damage
	}
	return x, err
}

func (x *index) add(h *tar.Header, position int, content *bufio.Reader) error {
	e := essentials(h)
	f := &file{kind: e.Typeflag, mode: e.Mode, size: e.Size, owner: owner{e.Uid, e.Gid}, modified: e.ModTime.Unix(), position: position}
	f.xattrs = xattr.FromRecords(h.PAXRecords)
	x.xattrBytes += f.xattrs.Bytes()
	if x.xattrBytes > maxXattrBytes {
		return refuse("the files have more than the limit of %d MiB of extended attributes", maxXattrBytes>>20)
	}
	switch f.kind {
	case tar.TypeReg:
		head, _ := content.Peek(blockSize) // an error comes again below
		f.mayUnpack = mayBeArchive(head)
		hash := sha256.New()
		if _, err := content.WriteTo(hash); err != nil {
			return err
		}
		hash.Sum(f.digest[:0])
	case tar.TypeSymlink:
		f.target = cmp.Or(strings.Clone(h.PAXRecords[paxLink]), e.Linkname)
		if len(f.target) > api.MaxPathBytes {
			return refuse("the target of the symlink %.200q is too long", h.Name)
		}
	case tar.TypeLink:
		f = x.find(path.Clean("/" + h.Linkname))
		if f == nil || f.kind == tar.TypeDir {
			return refuse("%.200q is a hard link to %.200q, which is no file in the archive", h.Name, h.Linkname)
		}
	case tar.TypeDir:
		f.children = map[string]*file{}
	case tar.TypeFifo:
	default:
		return nil
	}
	return x.put(path.Clean("/"+h.Name), f)
}

func (x *index) put(name string, f *file) error {
	if name == "/" {
		return nil
	}
	dir, parts := x.root, strings.Split(name[1:], "/")
	for _, part := range parts[:len(parts)-1] {
		if dir.children[part] == nil {
			dir.children[strings.Clone(part)] = impliedDir()
		}
		dir = dir.children[part]
		if dir.kind != tar.TypeDir {
			return refuse("%.200q is under something that is not a directory", name)
		}
	}
	base := strings.Clone(parts[len(parts)-1])
	if old := dir.children[base]; old != nil && old.kind == tar.TypeDir && f.kind == tar.TypeDir {
		f.children = old.children
	}
	dir.children[base] = f
	return nil
}

// find returns nil for a missing file.
func (x *index) find(name string) *file {
	f := x.root
	for part := range strings.SplitSeq(name, "/") {
		if f != nil && part != "" {
			f = f.children[part]
		}
	}
	return f
}

func (x *index) lstat(ctx context.Context, name string) (*tar.Header, error) {
	if f := x.find(name); f != nil {
		return f.header(), ctx.Err()
	}
	return nil, ctx.Err()
}

func (x *index) list(_ context.Context, dir string) ([]string, error) {
	return slices.Sorted(maps.Keys(x.find(dir).children)), nil
}

// cursor reads the contents of an index's files. It is quick if they are asked for in the tar's order,
// and else starts again.
type cursor struct {
	store    *store.Store
	blob     string
	body     io.ReadCloser
	archive  *tar.Reader
	position int
}

// read hands a file's content to use. It is checked by itself, since the blob is not read to its end.
func (c *cursor) read(ctx context.Context, f *file, use func(io.Reader) error) error {
	if c.body == nil || c.position >= f.position {
		c.close()
		body, err := c.store.Get(ctx, c.blob)
		if err != nil {
			return err
		}
		c.body, c.archive, c.position = body, tar.NewReader(bufio.NewReaderSize(body, 64<<10)), 0
	}
	for c.position < f.position {
		h, err := c.archive.Next()
		if err = cmp.Or(ctx.Err(), err); err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return fmt.Errorf("read blob %s: %w", c.blob, err)
		} else if h.Typeflag != tar.TypeXGlobalHeader {
			c.position++
		}
	}
	hash := sha256.New()
	used := use(io.TeeReader(c.archive, hash))
	if _, err := io.Copy(hash, c.archive); err != nil {
		return fmt.Errorf("read blob %s: %w", c.blob, err)
	} else if [sha256.Size]byte(hash.Sum(nil)) != f.digest {
		return fmt.Errorf("blob %s: %w", c.blob, store.ErrCorrupt)
	}
	return used
}

func (c *cursor) close() {
	if c.body != nil {
		_ = c.body.Close()
		c.body = nil
	}
}
