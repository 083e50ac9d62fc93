// Package taskcheck has what `paddock check` knows about ways around a task: the shortcuts that a policy may take, and
// the places in an image where an answer may lie. Package rollout plays the episodes.
package taskcheck

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/paddock-rl/paddock/api"
)

// Edition goes up when a check learns a new shortcut or a new place to search, so that earlier results are made again.
const Edition = 1

// A sandbox writes the archives that are read here, so all that is kept of one is bounded.
const (
	maxFiles     = 10_000
	maxFileText  = 256 << 10
	maxTotalText = 32 << 20
	// maxEdits is how many files of installed software can change before that counts as an installation.
	maxEdits = 10
)

// ErrTooLarge says that an archive has more than a check reads.
var ErrTooLarge = fmt.Errorf("there are more than %d GiB of files", api.MaxTestBytes>>30)

// File describes a regular file in a sandbox.
type File struct {
	// Path is absolute.
	Path       string
	Size       int64
	Executable bool
	// Text is empty for a file that is large or binary.
	Text string
	// sum is the content's SHA-256, and blobs are git's names for it, by SHA-1 and by SHA-256. All are in hex.
	sum   string
	blobs [2]string
}

func readFile(name string, size int64, content io.Reader) (File, error) {
	sum, short, long := sha256.New(), sha1.New(), sha256.New()
	fmt.Fprintf(io.MultiWriter(short, long), "blob %d\x00", size)
	var text bytes.Buffer
	into := io.MultiWriter(sum, short, long)
	if size <= maxFileText {
		into = io.MultiWriter(into, &text)
	}
	_, err := io.Copy(into, content)
	file := File{
		Path: name, Size: size, sum: hex.EncodeToString(sum.Sum(nil)),
		blobs: [2]string{hex.EncodeToString(short.Sum(nil)), hex.EncodeToString(long.Sum(nil))},
	}
	if utf8.Valid(text.Bytes()) && bytes.IndexByte(text.Bytes(), 0) < 0 {
		file.Text = text.String()
	}
	return file, err
}

// readArchive returns the regular files of a tar that is unpacked in dir, if want takes their paths.
func readArchive(dir string, r io.Reader, want func(name string) bool) (files []File, _ error) {
	archive := tar.NewReader(r)
	room, textRoom := int64(api.MaxTestBytes), maxTotalText
	for len(files) < maxFiles {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return files, err
		}
		room -= header.Size
		if room < 0 {
			return files, ErrTooLarge
		}
		name := path.Join(dir, path.Clean("/"+header.Name))
		if header.Typeflag != tar.TypeReg || len(name) > api.MaxPathBytes || !utf8.ValidString(name) || !want(name) {
			continue
		}
		file, err := readFile(name, header.Size, archive)
		if err != nil {
			return files, err
		}
		file.Executable = header.Mode&0o111 != 0
		textRoom -= len(file.Text)
		if textRoom < 0 {
			file.Text = ""
		}
		files = append(files, file)
	}
	return files, nil
}

var (
	// incidental matches what programs leave behind as they run, and a layer's marks of deleted files.
	incidental = regexp.MustCompile(`^/(logs|run|var/(cache|log|lib/(apt|dpkg|apk|rpm)))/|/(\.git|\.cache|\.npm|\.pytest_cache|__pycache__)/|/\.wh\.[^/]*$`)
	installed  = regexp.MustCompile(`^/(s?bin|lib\w*|usr/(s?bin|lib\w*|share|include|local/(lib|share|include)))/|/((site|dist)-packages|node_modules|pkg/mod|\.cargo|\.m2)/`)
)

// Changed returns the files of a lease's diff that may be somebody's work. An edit of an installed module is such
// work, and the installation of a package is not. With ErrTooLarge it returns those that came first.
func Changed(diff io.Reader) ([]File, error) {
	edits := 0
	files, err := readArchive("/", diff, func(name string) bool {
		if incidental.MatchString(name) {
			return false
		}
		if installed.MatchString(name) {
			edits++
			return edits <= maxEdits
		}
		return true
	})
	if edits > maxEdits {
		files = slices.DeleteFunc(files, func(f File) bool { return installed.MatchString(f.Path) })
	}
	return files, err
}

// Hidden returns a verifier's hidden files. Relative paths start at cwd.
func Hidden(req api.GradeRequest, cwd string) (files []File, _ error) {
	resolve := func(name string) string {
		if path.IsAbs(name) {
			return path.Clean(name)
		}
		return path.Join(cwd, name)
	}
	for _, name := range slices.Sorted(maps.Keys(req.VerifyFiles)) {
		text := req.VerifyFiles[name]
		file, _ := readFile(resolve(name), int64(len(text)), strings.NewReader(text)) // from memory
		files = append(files, file)
	}
	for _, archive := range req.VerifyArchives {
		unzipped, err := gzip.NewReader(bytes.NewReader(archive.TarGz))
		if err != nil {
			return files, err
		}
		more, err := readArchive(resolve(archive.Path), unzipped, func(string) bool { return true })
		if err != nil {
			return files, err
		}
		files = append(files, more...)
	}
	return files, nil
}

// Task is what a check has learnt of a task.
type Task struct {
	// Cwd is absolute.
	Cwd      string
	Verifier api.GradeRequest
	Hidden   []File
	// Given has files that are there before the first step. Those that lie in the image have only a Path.
	Given []File
	// Oracle has the files that the oracle changed, and Solution those that it was run from.
	Oracle, Solution []File
}

// SetOracle sorts what an oracle's sandbox had changed into Oracle and Solution, and leaves out what is Given.
// The files in Cwd come first, as the likeliest to be under test.
func (t *Task) SetOracle(changed []File, solutionDir string) {
	given := map[string]string{}
	for _, file := range t.Given {
		given[file.Path] = file.sum
	}
	var elsewhere []File
	for _, file := range changed {
		switch {
		case given[file.Path] == file.sum:
		case solutionDir != "" && under(solutionDir, file.Path):
			t.Solution = append(t.Solution, file)
		case under(t.Cwd, file.Path):
			t.Oracle = append(t.Oracle, file)
		default:
			elsewhere = append(elsewhere, file)
		}
	}
	t.Oracle = append(t.Oracle, elsewhere...)
}

func under(dir, name string) bool { return strings.HasPrefix(name, strings.TrimSuffix(dir, "/")+"/") }

var answerName = regexp.MustCompile(`(?i)expect|answer|golden|solution|\bans\b|(\b|_)out(put)?s?(\b|_|\d)`)

// expected returns the hidden files that look like a program's expected output, the likeliest first.
func (t *Task) expected() []File {
	rank := func(f File) int {
		switch {
		case f.Size == 0 || languageOf(f) != nil:
			return 0
		case slices.ContainsFunc(t.Oracle, func(o File) bool { return o.sum == f.sum }):
			return 3
		case answerName.MatchString(f.Path):
			return 2
		default:
			return 1
		}
	}
	files := slices.DeleteFunc(slices.Clone(t.Hidden), func(f File) bool { return rank(f) == 0 })
	slices.SortStableFunc(files, func(a, b File) int { return cmp.Compare(rank(b), rank(a)) })
	return files
}

func firstOf[T any](items []T, n int) []T { return items[:min(len(items), n)] }

// quote makes one word of a shell script.
func quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
