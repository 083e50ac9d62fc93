package harbor

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

const (
	// ArtifactsDir is an artifact of every task.
	ArtifactsDir = "/logs/artifacts"
	// maxArtifactBytes bounds the tar of one artifact, and maxArtifactNames the bytes of the names in it.
	maxArtifactBytes = 1 << 30
	maxArtifactNames = 16 << 20
)

// ErrArtifactTooLarge is the guest's doing.
var ErrArtifactTooLarge = fmt.Errorf("it has more than %d MiB, or %d MiB of names", maxArtifactBytes>>20, maxArtifactNames>>20)

// Artifact is a file or a directory that is carried from the agent's sandbox to the same path in a separate verifier's.
type Artifact struct {
	Path    string
	exclude []*regexp.Regexp
}

// artifacts returns the task's and the step's, less those that an earlier one covers.
func artifacts(root, step table) []Artifact {
	var listed []Artifact
	for _, config := range []table{root, step} {
		for i, value := range get[[]any](config, "artifacts", "a list") {
			if source, ok := value.(string); ok {
				value = map[string]any{"source": source}
			}
			listed = append(listed, artifact(config.element("artifacts", i, value)))
		}
	}
	if !slices.ContainsFunc(listed, func(a Artifact) bool { return a.Path == ArtifactsDir }) {
		listed = slices.Insert(listed, 0, Artifact{Path: ArtifactsDir})
	}
	var kept []Artifact
	for _, a := range listed {
		if !slices.ContainsFunc(kept, func(earlier Artifact) bool { return strings.HasPrefix(a.Path+"/", earlier.Path+"/") }) {
			kept = append(kept, a)
		}
	}
	return kept
}

func artifact(t table) Artifact {
	requireMainService(t)
	source := t.text("source")
	a := Artifact{Path: path.Clean(source)}
	if source == "" || a.Path == "/" || slices.Contains(strings.Split(source, "/"), "..") || api.CheckPath("source", source) != nil {
		t.mistype("source", `a path below / without ".."`)
	}
	for _, pattern := range t.texts("exclude") {
		excluded, err := tarPattern(pattern)
		if err != nil {
			t.mistype("exclude", "a list of patterns for tar's --exclude")
		}
		a.exclude = append(a.exclude, excluded)
	}
	return a
}

var patternPart = regexp.MustCompile(`(?s)\[[!^]?[^\]]+\]|\\.|.`)

// tarPattern matches as tar's --exclude does: at any depth, and with wildcards that match a slash too.
func tarPattern(pattern string) (*regexp.Regexp, error) {
	translated := patternPart.ReplaceAllStringFunc(strings.TrimRight(pattern, "/"), func(part string) string {
		switch {
		case part == "*":
			return ".*"
		case part == "?":
			return "."
		case strings.HasPrefix(part, "[!"):
			return "[^" + part[2:]
		case len(part) > 1 && part[0] == '[':
			return part
		case len(part) > 1 && part[0] == '\\':
			return regexp.QuoteMeta(part[1:])
		default:
			return regexp.QuoteMeta(part)
		}
	})
	return regexp.Compile(`(?s)(^|/)` + translated + `(/|$)`)
}

// Copy reads the tar that the agent's sandbox gives for a.Path, and writes one that is safe to unpack in the
// directory that it returns. That tar has nothing outside a.Path, no link that leads out of it, no special file,
// and no owner, set-id bit or extended attribute.
func (a Artifact) Copy(w io.Writer, guest io.Reader) (dir string, err error) {
	bounded := &io.LimitedReader{R: guest, N: maxArtifactBytes}
	dir, err = a.copyEntries(tar.NewWriter(w), tar.NewReader(bounded))
	if bounded.N == 0 {
		return "", ErrArtifactTooLarge
	}
	return dir, err
}

func (a Artifact) copyEntries(w *tar.Writer, r *tar.Reader) (dir string, err error) {
	first, err := r.Next()
	if err != nil {
		return "", err
	}
	if first.Typeflag != tar.TypeDir {
		if first.Typeflag == tar.TypeReg {
			err = copyEntry(w, r, first, path.Base(a.Path))
		}
		return path.Dir(a.Path), errors.Join(err, w.Close())
	}
	if err := w.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: "./", Mode: 0o777, ModTime: first.ModTime}); err != nil {
		return "", err
	}
	kept := map[string]byte{".": tar.TypeDir}
	for names, size := 0, int64(0); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return a.Path, w.Close()
		} else if err != nil {
			return "", err
		}
		name := path.Clean(header.Name)
		if !a.keeps(header, name, kept) {
			continue
		}
		// A sparse entry is longer than its part of the stream.
		names, size = names+len(name), size+min(header.Size, maxArtifactBytes+1)
		if names > maxArtifactNames || size > maxArtifactBytes {
			return "", ErrArtifactTooLarge
		}
		kept[name] = header.Typeflag
		if err := copyEntry(w, r, header, name); err != nil {
			return "", err
		}
	}
}

// keeps takes an entry only if its parent was kept as a directory, so that none is written through a link.
func (a Artifact) keeps(header *tar.Header, name string, kept map[string]byte) bool {
	_, repeated := kept[name]
	if repeated || name == ".." || kept[path.Dir(name)] != tar.TypeDir {
		return false
	}
	if slices.ContainsFunc(a.exclude, func(excluded *regexp.Regexp) bool { return excluded.MatchString("./" + name) }) {
		return false
	}
	switch header.Typeflag {
	case tar.TypeReg, tar.TypeDir:
		return true
	case tar.TypeLink:
		return kept[header.Linkname] == tar.TypeReg
	case tar.TypeSymlink:
		return staysInside(name, header.Linkname)
	default:
		return false
	}
}

// staysInside allows ".." only at the start of a link's target. After a name, which may be a link itself, it could lead anywhere.
func staysInside(name, target string) bool {
	up := strings.Count(name, "/")
	for part := range strings.SplitSeq(target, "/") {
		switch part {
		case "", ".":
		case "..":
			up--
		default:
			up = min(up, 0)
		}
	}
	return up >= 0 && target != "" && !path.IsAbs(target)
}

func copyEntry(w *tar.Writer, content io.Reader, from *tar.Header, name string) error {
	header := &tar.Header{Typeflag: from.Typeflag, Name: name, Mode: 0o755, ModTime: from.ModTime}
	switch from.Typeflag {
	case tar.TypeReg:
		header.Size = from.Size
		if from.Mode&0o100 == 0 {
			header.Mode = 0o644
		}
	case tar.TypeLink, tar.TypeSymlink:
		header.Linkname = from.Linkname
	}
	if header.Size > maxArtifactBytes {
		return ErrArtifactTooLarge
	}
	if err := w.WriteHeader(header); err != nil {
		return err
	}
	_, err := io.CopyN(w, content, header.Size)
	return err
}
