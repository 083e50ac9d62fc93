package build

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/xattr"
)

// sandboxTree looks at a sandbox's files through their archives, so it needs no program from the image.
// It asks about each path once.
type sandboxTree struct {
	sandbox Sandbox
	seen    map[string]*tar.Header
}

func newSandboxTree(sandbox Sandbox) *sandboxTree {
	return &sandboxTree{sandbox: sandbox, seen: map[string]*tar.Header{}}
}

func (t *sandboxTree) lstat(ctx context.Context, name string) (*tar.Header, error) {
	found, ok := t.seen[name]
	if ok {
		return found, nil
	}
	err := readArchive(ctx, t.sandbox, name, func(h *tar.Header, _ io.Reader) error {
		found = essentials(h)
		found.PAXRecords = nil // which may be large
		return fs.SkipAll
	})
	if err != nil && api.CodeOf(err) != api.CodeNotFound {
		return nil, err
	}
	t.seen[name] = found
	return found, nil
}

func (t *sandboxTree) list(ctx context.Context, dir string) ([]string, error) {
	var names []string
	err := readArchive(ctx, t.sandbox, dir, func(h *tar.Header, _ io.Reader) error {
		name := path.Clean("/" + h.Name)[1:]
		if name == "" || strings.Contains(name, "/") || fromRuntime(path.Join(dir, name)) {
			return nil
		} else if len(names) == maxMatches {
			return refuse("%.200q has more than %d files, too many for a wildcard", dir, maxMatches)
		}
		names = append(names, strings.Clone(name))
		return nil
	})
	slices.Sort(names)
	return names, err
}

// excerpt writes a tar of the files and directories that were matched, each under its own path.
func (t *sandboxTree) excerpt(ctx context.Context, out *tar.Writer, matches []match) error {
	for _, m := range matches {
		isDir, first := false, true
		err := readArchive(ctx, t.sandbox, m.path, func(h *tar.Header, content io.Reader) error {
			if first {
				isDir, first = h.Typeflag == tar.TypeDir, false
			} else if !isDir {
				return refuse("the sandbox gave more than one entry for the file %.200q", m.path)
			}
			entry := essentials(h)
			entry.Name = "." + m.path
			if isDir {
				entry.Name = "." + path.Join(m.path, path.Clean("/"+h.Name))
			}
			if fromRuntime(entry.Name[1:]) {
				return nil
			}
			if h.Typeflag == tar.TypeLink {
				entry.Linkname = "." + path.Join(m.path, path.Clean("/"+h.Linkname))
			}
			return writeEntry(out, entry, content)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// fromRuntime reports whether every sandbox has this file from its runtime, and not from its image.
func fromRuntime(name string) bool {
	return strings.HasPrefix(name+"/", "/.paddock/") || strings.HasPrefix(name, "/dev/")
}

// readArchive calls each for the entries of a path's archive, until it returns fs.SkipAll.
func readArchive(ctx context.Context, sandbox Sandbox, name string, each func(*tar.Header, io.Reader) error) error {
	body, err := sandbox.ReadArchive(ctx, name)
	if err == nil {
		defer body.Close()
		err = eachEntry(body, each)
	}
	if err != nil {
		return fmt.Errorf("read %.200q: %w", name, err)
	}
	return nil
}

// eachEntry reads an untrusted tar within the limits of a layer, until each returns fs.SkipAll.
func eachEntry(r io.Reader, each func(*tar.Header, io.Reader) error) error {
	limited := &io.LimitedReader{R: r, N: image.MaxLayerBytes}
	archive := tar.NewReader(bufio.NewReaderSize(limited, 32<<10))
	for entries, room := 0, int64(image.MaxLayerBytes); ; entries++ {
		h, err := archive.Next()
		switch {
		case limited.N == 0 || h != nil && h.Size > room:
			return refuse("the archive expands past the limit of %d bytes", int64(image.MaxLayerBytes))
		case err == io.EOF:
			return nil
		case errors.Is(err, tar.ErrHeader) || errors.Is(err, tar.ErrFieldTooLong):
			return fmt.Errorf("%w: the archive is damaged: %w", image.ErrInvalid, err)
		case err != nil && !errors.Is(err, tar.ErrInsecurePath):
			return err
		case entries == image.MaxLayerEntries:
			return refuse("the archive has more than the limit of %d entries", image.MaxLayerEntries)
		case len(h.Name) > api.MaxPathBytes || len(h.Linkname) > api.MaxPathBytes:
			return refuse("the archive has a path of more than %d bytes", api.MaxPathBytes)
		case h.Typeflag == tar.TypeXGlobalHeader:
			continue
		}
		room -= max(h.Size, 0)
		if err := each(h, archive); errors.Is(err, fs.SkipAll) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// essentials returns what is copied of an entry, less its name.
func essentials(h *tar.Header) *tar.Header {
	e := &tar.Header{Typeflag: h.Typeflag, Mode: h.Mode & 0o7777, Uid: h.Uid, Gid: h.Gid, ModTime: h.ModTime}
	e.PAXRecords = xattr.FromRecords(h.PAXRecords).Records()
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		e.Typeflag, e.Size = tar.TypeReg, h.Size
	case tar.TypeSymlink, tar.TypeLink:
		e.Linkname = strings.Clone(h.Linkname)
	}
	return e
}

func writeEntry(out *tar.Writer, h *tar.Header, content io.Reader) error {
	err := out.WriteHeader(h)
	if err == nil && h.Size > 0 {
		_, err = io.Copy(out, content)
	}
	return err
}

// writeTar writes the entries that produce makes to w as a whole tar.
func writeTar(w io.Writer, produce func(*tar.Writer) error) error {
	buffered := bufio.NewWriterSize(w, 64<<10)
	out := tar.NewWriter(buffered)
	if err := produce(out); err != nil {
		return err
	}
	if err := out.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}

// pipeTar streams the tar that produce writes to consume, and returns the error that came first.
// If nothing is written, consume gets an empty tar.
func pipeTar(produce func(*tar.Writer) error, consume func(io.Reader) error) error {
	r, w := io.Pipe()
	consumed := make(chan error, 1)
	go func() {
		consumed <- consume(r)
		_ = r.Close()
	}()
	err := writeTar(w, produce)
	_ = w.CloseWithError(err)
	if cause := <-consumed; err == nil || cause != nil && errors.Is(err, io.ErrClosedPipe) {
		return cause
	}
	return err
}
