package steps

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

// Copies reports whether the step has files.
func (s Step) Copies() bool { return strings.EqualFold(s.Type, "COPY") }

// sourceDir is the directory of the context that has a step's one source: a file, or a directory.
func sourceDir(index int) string { return strconv.Itoa(index + 1) }

// WriteContext writes the tar that the Dockerfile of steps copies from. open returns the plain tar
// that was uploaded under a hash.
func WriteContext(w io.Writer, steps []Step, open func(hash string) (io.ReadCloser, error)) error {
	out := tar.NewWriter(w)
	for i, step := range steps {
		if !step.Copies() {
			continue
		}
		upload, err := open(step.FilesHash)
		if err == nil {
			err = copyBelow(out, tar.NewReader(upload), sourceDir(i), step.arg(0))
		}
		if err == nil { // The store verifies a blob at its end.
			_, err = io.Copy(io.Discard, upload)
		}
		if upload != nil {
			_ = upload.Close()
		}
		if err != nil {
			return fmt.Errorf("step %d (COPY %.200s): %w", i+1, step.arg(0), err)
		}
	}
	return out.Close()
}

// copyBelow moves the entries of an upload below dir. The client has matched the source's pattern
// already, so the upload holds what is to be copied and nothing else.
func copyBelow(out *tar.Writer, upload *tar.Reader, dir, source string) error {
	source, found := clean(source), false
	for {
		h, err := upload.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return err
		}
		if clean(h.Name) == source && h.Typeflag == tar.TypeSymlink {
			return api.Errorf(api.CodeInvalid, "the source is a symbolic link; copy its directory, or have the SDK resolve links")
		}
		name, ok := place(source, h.Name, h.Typeflag == tar.TypeDir)
		if !ok {
			continue
		}
		// Owners and the other times would only keep equal builds from being shared.
		entry := &tar.Header{
			Typeflag: h.Typeflag, Name: dir + "/" + name, Linkname: h.Linkname, Size: h.Size, Mode: h.Mode, ModTime: h.ModTime,
		}
		if h.Typeflag == tar.TypeLink {
			target, _ := place(source, h.Linkname, false)
			entry.Linkname = dir + "/" + target
		}
		if err := out.WriteHeader(entry); err != nil {
			return err
		}
		if _, err := io.Copy(out, upload); err != nil {
			return err
		}
		found = true
	}
	if !found {
		return api.Errorf(api.CodeInvalid, "the upload has no such file")
	}
	return nil
}

// place returns an entry's name in the directory of its step. As in E2B, a pattern stands for the directory before
// its first wildcard, with only the matches in it.
func place(source, name string, isDir bool) (string, bool) {
	const directory = "files"
	name = clean(name)
	if name == source && !isDir {
		return path.Base(name), true
	}
	parts := strings.Split(source, "/")
	roots := []string{source}
	if i := slices.IndexFunc(parts, func(part string) bool { return strings.ContainsAny(part, "*?[{") }); i >= 0 {
		roots = append(roots, clean(strings.Join(parts[:i], "/")))
	}
	for _, root := range roots {
		if rest, ok := strings.CutPrefix(name+"/", strings.TrimSuffix(root, "/")+"/"); ok {
			return path.Join(directory, rest), true
		}
	}
	return "", false
}

func clean(name string) string { return path.Clean("/" + name) }
