package build

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/mikelolasagasti/xz"
	"github.com/moby/buildkit/frontend/dockerfile/instructions"

	"github.com/paddock-rl/paddock/internal/image"
)

// copyStep is a COPY or an ADD. Its cache key has the files that it matches, not the patterns.
type copyStep struct {
	Heredocs []instructions.SourceContent
	Dest     string
	// IntoDir says that Dest was written as a directory.
	IntoDir      bool
	Chown, Chmod string
	Unpack       bool
	patterns     []string
	from         *stage // nil for the context
}

func (c copyStep) apply(ctx context.Context, j *job, below []image.Layer) (_ []image.Layer, err error) {
	if c.from != nil {
		return c.applyFrom(ctx, j, below)
	}
	files := &index{}
	if len(c.patterns) > 0 {
		if j.indexed == nil {
			if j.indexed, err = readIndex(ctx, j.store, j.context); err != nil {
				return nil, fmt.Errorf("read the build context: %w", err)
			}
		}
		files = j.indexed
	}
	matches, err := glob(ctx, files, c.patterns, "the build context, or .dockerignore leaves it out")
	if err != nil {
		return nil, err
	}
	return c.copy(ctx, j, below, files, matches)
}

// applyFrom is cached twice: by the source's layers, which needs no sandbox, and by the files in them.
// Those pass through the store, so that a build never holds one sandbox while it waits for another.
func (c copyStep) applyFrom(ctx context.Context, j *job, below []image.Layer) ([]image.Layer, error) {
	key := cacheKey(below, c, c.from.manifest.Layers, c.patterns)
	layers, ok, err := j.lookUp(ctx, key)
	if ok || err != nil {
		return layers, err
	}
	var matches []match
	var excerpt image.Layer
	err = j.inSandbox(ctx, c.from.manifest.Layers, func(sandbox Sandbox) (err error) {
		source := newSandboxTree(sandbox)
		if matches, err = glob(ctx, source, c.patterns, "the stage or image that --from names"); err != nil {
			return err
		}
		return pipeTar(func(out *tar.Writer) error {
			return source.excerpt(ctx, out, matches)
		}, func(r io.Reader) (err error) {
			excerpt, err = image.PutLayer(ctx, j.store, r)
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	files, err := readIndex(ctx, j.store, &excerpt)
	if err != nil {
		return nil, err
	}
	if layers, err = c.copy(ctx, j, below, files, matches); err != nil {
		return nil, err
	}
	return layers, j.remember(ctx, key, layers)
}

func (c copyStep) copy(ctx context.Context, j *job, below []image.Layer, files *index, matches []match) ([]image.Layer, error) {
	if len(matches)+len(c.Heredocs) == 0 {
		j.log.note("no files match")
		return below, nil
	}
	digest, err := c.digest(files, matches)
	if err != nil {
		return nil, err
	}
	return j.layer(ctx, cacheKey(below, c, digest, c.from != nil), below, func(sandbox Sandbox) (err error) {
		w := copier{step: c, cursor: cursor{store: j.store, blob: files.blob}}
		defer w.cursor.close()
		if w.chown, err = lookUpOwner(ctx, sandbox, c.Chown); err != nil {
			return err
		}
		if w.chmod, err = parseChmod(c.Chmod); err != nil {
			return err
		}
		return writeFiles(ctx, sandbox, func(d *destination) error {
			w.dest = d
			return w.all(ctx, files, matches)
		})
	})
}

// digest covers the names, modes, attributes and contents of what is copied, and owners where they are kept.
func (c copyStep) digest(files *index, matches []match) ([]byte, error) {
	hash, entries := sha256.New(), 0
	for _, m := range matches {
		top := files.find(m.path)
		if top == nil {
			return nil, refuse("%.200q is gone from its stage", m.path)
		}
		top.walk(m.name, func(name string, f *file) {
			entries++
			fmt.Fprintf(hash, "%t %q %q %o %q %x %q\n", f == top, name, f.kind, f.mode, f.target, f.digest, f.xattrs)
			if c.from != nil {
				fmt.Fprintln(hash, f.owner)
			}
		})
		if entries > image.MaxLayerEntries {
			return nil, refuse("the sources have more than the limit of %d files", image.MaxLayerEntries)
		}
	}
	return hash.Sum(nil), nil
}

// copier carries out one copyStep.
type copier struct {
	step   copyStep
	cursor cursor
	dest   *destination
	chown  owner
	chmod  func(*tar.Header) int64
	// several says that there is more than one source.
	several bool
}

func (w *copier) all(ctx context.Context, files *index, matches []match) error {
	w.several = len(matches)+len(w.step.Heredocs) > 1
	for _, m := range matches {
		if err := w.one(ctx, m.name, files.find(m.path)); err != nil {
			return err
		}
	}
	for _, heredoc := range w.step.Heredocs {
		name, err := w.fileName(ctx, heredoc.Path)
		if err != nil {
			return err
		}
		if err := w.dest.writeText(name, heredoc.Data, w.chown, w.chmod(&tar.Header{Mode: 0o644})); err != nil {
			return err
		}
	}
	return nil
}

func (w *copier) one(ctx context.Context, name string, f *file) error {
	if f.kind == tar.TypeDir {
		return w.contents(ctx, f)
	}
	if w.step.Unpack && f.mayUnpack {
		if unpacked, err := w.unpack(ctx, name, f); unpacked || err != nil {
			return err
		}
	}
	name, err := w.fileName(ctx, name)
	if err != nil {
		return err
	}
	return w.put(ctx, name, f)
}

// fileName returns where a source that is a single file goes, and makes the directories above.
func (w *copier) fileName(ctx context.Context, source string) (string, error) {
	name, old, err := resolve(ctx, w.dest, w.step.Dest)
	if err != nil {
		return "", err
	}
	dir, base := path.Dir(name), path.Base(name)
	if w.step.IntoDir || old != nil && old.Typeflag == tar.TypeDir {
		dir, base = name, source
	} else if w.several {
		return "", refuse("with more than one source, the destination must be a directory: end it with /")
	}
	dir, err = w.dest.makeDirs(ctx, dir, w.chown, 0o755)
	return path.Join(dir, base), err
}

// contents copies what is in a directory, and not the directory itself.
func (w *copier) contents(ctx context.Context, top *file) error {
	dir, err := w.dest.makeDirs(ctx, w.step.Dest, w.chown, w.chmod(&tar.Header{Typeflag: tar.TypeDir, Mode: 0o755}))
	if err != nil {
		return err
	}
	type named struct {
		name string
		*file
	}
	var entries []named
	top.walk(dir, func(name string, f *file) { entries = append(entries, named{name, f}) })
	// Directories come first, and the rest in the order in which the cursor meets them.
	rank := func(e named) int {
		if e.kind == tar.TypeDir {
			return 0
		}
		return e.position
	}
	entries = entries[1:]
	slices.SortStableFunc(entries, func(a, b named) int { return cmp.Compare(rank(a), rank(b)) })
	var last named
	for _, e := range entries {
		if e.file == last.file {
			link := &tar.Header{Typeflag: tar.TypeLink, Linkname: strings.TrimPrefix(last.name, "/")}
			err = w.dest.place(ctx, e.name, link, nil, keep{})
		} else {
			last, err = e, w.put(ctx, e.name, e.file)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *copier) put(ctx context.Context, name string, f *file) error {
	h := f.header()
	h.Mode = w.chmod(h)
	if w.step.Chown != "" || w.step.from == nil {
		h.Uid, h.Gid = w.chown.UID, w.chown.GID
	}
	k := keep{mode: w.step.Chmod == "", owner: w.step.Chown == "" && w.step.from == nil}
	if h.Size == 0 {
		return w.dest.place(ctx, name, h, nil, k)
	}
	return w.cursor.read(ctx, f, func(content io.Reader) error { return w.dest.place(ctx, name, h, content, k) })
}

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
