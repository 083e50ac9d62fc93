package harbor

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode/utf8"
)

// Tree is a directory of a task, as it goes into a sandbox.
type Tree struct {
	dir string
	// script is the file that is run. It is executable whatever its mode.
	script string
	// filtered leaves out what .harborignore files name.
	filtered bool
	// under, if set, supplies the paths that this tree lacks.
	under *Tree
}

// Open returns a tar of the tree, in a file that has no name. Everyone can read its files, whatever the umask was.
func (t Tree) Open() (*os.File, error) {
	file, err := os.CreateTemp("", "paddock-harbor-")
	if err != nil {
		return nil, err
	}
	err = errors.Join(os.Remove(file.Name()), t.pack(file, true))
	if err == nil {
		_, err = file.Seek(0, io.SeekStart)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Archive returns the tree as a tar, compressed with gzip.
func (t Tree) Archive() ([]byte, error) {
	var archive bytes.Buffer
	w := gzip.NewWriter(&archive)
	err := errors.Join(t.pack(w, true), w.Close())
	return archive.Bytes(), err
}

// Limits on what Texts returns: for one file, and for all.
const maxSmallBytes, maxTextsBytes = 1 << 20, 8 << 20

// Texts returns the small text files of the tree by their paths in it.
func (t Tree) Texts() (map[string]string, error) {
	texts, left := map[string]string{}, int64(maxTextsBytes)
	root := os.DirFS(t.dir)
	err := fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		if !utf8.ValidString(name) {
			return nil // JSON cannot name it
		}
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		info, err := entry.Info()
		if err != nil || info.Size() > min(maxSmallBytes, left) {
			return err
		}
		text, err := fs.ReadFile(root, name)
		if utf8.Valid(text) && bytes.IndexByte(text, 0) < 0 {
			texts[name], left = string(text), left-info.Size()
		}
		return err
	})
	return texts, err
}

// digest names what git would keep of the tree. It is empty if the directory is missing.
func (t Tree) digest() (string, error) {
	if _, err := os.Lstat(t.dir); errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	hash := sha256.New()
	err := t.pack(hash, false)
	return hex.EncodeToString(hash.Sum(nil)), err
}

func (t Tree) pack(w io.Writer, withTimes bool) error {
	archive, packed := tar.NewWriter(w), map[string]bool{}
	for tree := &t; tree != nil; tree = tree.under {
		p := packer{Tree: *tree, archive: archive, withTimes: withTimes, packed: packed}
		if err := p.addChildren("", nil); err != nil {
			return err
		}
	}
	return archive.Close()
}

type packer struct {
	Tree
	archive   *tar.Writer
	withTimes bool
	// packed says of each path in the archive whether it is a directory.
	packed map[string]bool
}

func (p packer) addChildren(dir string, rules ignoreRules) error {
	entries, err := os.ReadDir(filepath.Join(p.dir, dir))
	if err != nil {
		return err
	}
	if p.filtered {
		if rules, err = rules.with(p.dir, dir); err != nil {
			return err
		}
	}
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		if p.filtered && (entry.Name() == ignoreFile || rules.ignore(name, entry.IsDir())) {
			continue
		}
		if err := p.add(name, rules); err != nil {
			return err
		}
	}
	return nil
}

// add keeps a link as a link, so that a task cannot have the files of this machine sent to it.
func (p packer) add(name string, rules ignoreRules) error {
	local := filepath.Join(p.dir, name)
	info, err := os.Lstat(local)
	if err != nil {
		return err
	}
	if wasDir, taken := p.packed[name]; taken && wasDir && info.IsDir() {
		return p.addChildren(name, rules)
	} else if taken {
		return nil
	}
	p.packed[name] = info.IsDir()
	header := &tar.Header{Name: name, Mode: 0o755, ModTime: time.Unix(0, 0)}
	if p.withTimes {
		header.ModTime = info.ModTime().Truncate(time.Second)
	}
	switch info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag, header.Name = tar.TypeDir, name+"/"
		if err := p.archive.WriteHeader(header); err != nil {
			return err
		}
		return p.addChildren(name, rules)
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = os.Readlink(local); err != nil {
			return err
		}
		return p.archive.WriteHeader(header)
	case 0:
		header.Size = info.Size()
		if info.Mode()&0o100 == 0 && name != p.script {
			header.Mode = 0o644
		}
		return p.addFile(header, local)
	default:
		return nil
	}
}

func (p packer) addFile(header *tar.Header, local string) error {
	file, err := os.Open(local)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := p.archive.WriteHeader(header); err != nil {
		return err
	}
	if _, err := io.CopyN(p.archive, file, header.Size); err != nil {
		return fmt.Errorf("reading %s: %w", local, err)
	}
	return nil
}

// ignoreFile has the syntax of .gitignore.
const ignoreFile = ".harborignore"

type ignoreRule struct {
	// dir is where the rule's file lies, with a slash at its end unless it is the top.
	dir string
	// parts are the elements of the pattern. "**" stands for any number of directories.
	parts             []string
	negated, onlyDirs bool
}

// ignoreRules are those of a directory and of all above it. The last that matches decides.
type ignoreRules []ignoreRule

// with returns r, and after it the rules in the directory dir of root.
func (r ignoreRules) with(root, dir string) (ignoreRules, error) {
	text, err := readText(filepath.Join(root, dir, ignoreFile))
	if errors.Is(err, fs.ErrNotExist) {
		return r, nil
	} else if err != nil {
		return nil, err
	}
	r = slices.Clip(r)
	for line := range strings.Lines(text) {
		pattern := strings.TrimRight(line, " \r\n")
		if pattern == "" || pattern[0] == '#' {
			continue
		}
		if strings.HasSuffix(pattern, `\`) {
			pattern += " "
		}
		rule := ignoreRule{dir: strings.TrimPrefix(dir+"/", "/")}
		pattern, rule.negated = strings.CutPrefix(pattern, "!")
		pattern, rule.onlyDirs = strings.CutSuffix(pattern, "/")
		if !strings.Contains(pattern, "/") {
			pattern = "**/" + pattern
		}
		if strings.HasSuffix(pattern, "/**") {
			pattern += "/*" // what is in the directory, and not itself
		}
		rule.parts = strings.Split(strings.ReplaceAll(strings.TrimPrefix(pattern, "/"), "[!", "[^"), "/")
		r = append(r, rule)
	}
	return r, nil
}

func (r ignoreRules) ignore(name string, isDir bool) bool {
	for _, rule := range slices.Backward(r) {
		if (isDir || !rule.onlyDirs) && rule.matches(strings.Split(strings.TrimPrefix(name, rule.dir), "/")) {
			return !rule.negated
		}
	}
	return false
}

func (r ignoreRule) matches(names []string) bool {
	// reached[i] says that the parts so far can stand for names[:i].
	reached := make([]bool, len(names)+1)
	reached[0] = true
	for _, part := range r.parts {
		next := make([]bool, len(reached))
		for i := range next {
			if part == "**" {
				next[i] = reached[i] || i > 0 && next[i-1]
			} else if i > 0 && reached[i-1] {
				next[i], _ = path.Match(part, names[i-1]) // as in git, a malformed pattern matches nothing
			}
		}
		reached = next
	}
	return reached[len(names)]
}
