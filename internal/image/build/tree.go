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

const (
	wildcards = "*?["
	maxLinks  = 40
	// maxMatches bounds the names that the wildcards of one instruction lead to.
	maxMatches = 100_000
)

// paths is a file system to look at. Its paths are clean and absolute, and lead through no symlink.
type paths interface {
	// lstat returns nil if there is no such file.
	lstat(ctx context.Context, name string) (*tar.Header, error)
}

// tree is a file system whose directories can also be listed.
type tree interface {
	paths
	// list returns the sorted names in a directory.
	list(ctx context.Context, dir string) ([]string, error)
}

// resolve follows the symlinks in name, which cannot lead out of the tree. It returns where they lead,
// and what is there, or nil.
func resolve(ctx context.Context, t paths, name string) (string, *tar.Header, error) {
	root := &tar.Header{Typeflag: tar.TypeDir, Mode: 0o755}
	at, h := "/", root
	for rest, links := name, 0; rest != ""; {
		var part string
		part, rest, _ = strings.Cut(rest, "/")
		if part == "" || part == "." {
			continue
		}
		dir, inDir := at, h != nil && h.Typeflag == tar.TypeDir
		at, h = path.Join(at, part), nil
		if at == "/" {
			h = root
		} else if inDir || part == ".." {
			var err error
			if h, err = t.lstat(ctx, at); err != nil {
				return "", nil, err
			}
		}
		if h == nil || h.Typeflag != tar.TypeSymlink {
			continue
		}
		links++
		if links > maxLinks {
			return "", nil, refuse("%.200q leads through too many symlinks", name)
		}
		if path.IsAbs(h.Linkname) {
			dir = "/"
		}
		at, h, rest = "/", root, dir+"/"+h.Linkname+"/"+rest
	}
	return at, h, nil
}

// match is a source of a COPY.
type match struct {
	// name is the last element of what was asked for, and path where that led.
	name, path string
}

// glob returns what the patterns name, in their order. A wildcard may match nothing, and a plain name
// must exist. Where says what the tree is, for messages.
func glob(ctx context.Context, t tree, patterns []string, where string) ([]match, error) {
	var matches []match
	for _, pattern := range patterns {
		names, err := expandWildcards(ctx, t, pattern, maxMatches-len(matches))
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			at, h, err := resolve(ctx, t, name)
			switch {
			case err != nil:
				return nil, err
			case h != nil:
				matches = append(matches, match{path.Base(name), at})
			case !strings.ContainsAny(pattern, wildcards):
				return nil, refuse("%.200q is not in %s", pattern, where)
			}
		}
	}
	return matches, nil
}

// expandWildcards returns paths that need not exist. As in Docker, a leading ../ is dropped.
func expandWildcards(ctx context.Context, t tree, pattern string, limit int) ([]string, error) {
	names := []string{"/"}
	for part := range strings.SplitSeq(path.Clean("/"+pattern), "/") {
		if !strings.ContainsAny(part, wildcards) {
			for i := range names {
				names[i] = path.Join(names[i], part)
			}
			continue
		}
		if _, err := path.Match(part, ""); err != nil {
			return nil, refuse("%.200q is not a valid pattern: write [[] for a bracket", pattern)
		}
		var deeper []string
		for _, name := range names {
			children, err := childrenOf(ctx, t, name)
			if err != nil {
				return nil, err
			}
			for _, child := range children {
				if ok, _ := path.Match(part, child); ok {
					deeper = append(deeper, path.Join(name, child))
				}
			}
			if len(deeper) > limit {
				return nil, refuse("the wildcards match more than %d files: copy their directory instead", maxMatches)
			}
		}
		names = deeper
	}
	return names, nil
}

func childrenOf(ctx context.Context, t tree, name string) ([]string, error) {
	dir, h, err := resolve(ctx, t, name)
	if err != nil || h == nil || h.Typeflag != tar.TypeDir {
		return nil, err
	}
	return t.list(ctx, dir)
}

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
