package build

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"
)

// paxLink holds the target of a symlink that climbs out of the context, which a stored layer may not
// have. It is harmless here, and may well lead somewhere once it is copied.
const paxLink = "PADDOCK.v1.link"

// WriteContext writes the files under dir as a tar, less those that .dockerignore names. A file
// dockerfilePath+".dockerignore" takes the place of the one in dir. The same files always give the same
// bytes. Root owns them all, symlinks are not followed, and sockets, FIFOs and devices are left out.
func WriteContext(w io.Writer, dir, dockerfilePath string) error {
	if info, err := os.Stat(dir); err != nil {
		return fmt.Errorf("build context: %w", err)
	} else if !info.IsDir() {
		return fmt.Errorf("the build context %s is not a directory", dir)
	}
	ignore, err := readIgnore(dir, dockerfilePath)
	if err != nil {
		return err
	}
	return writeTar(w, func(out *tar.Writer) error {
		c := contextWriter{tar: out, root: dir, ignore: ignore}
		if err := c.addChildren(""); err != nil {
			return fmt.Errorf("build context: %w", err)
		}
		return nil
	})
}

func readIgnore(dir, dockerfilePath string) (*patternmatcher.PatternMatcher, error) {
	names := []string{dockerfilePath + ".dockerignore", filepath.Join(dir, ".dockerignore")}
	if dockerfilePath == "" {
		names = names[1:]
	}
	for _, name := range names {
		text, err := os.ReadFile(name)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		// Patterns that silently matched nothing would upload what the user meant to keep out.
		if strings.Contains(string(text), "\x00") {
			return nil, fmt.Errorf("%s is not text in UTF-8", name)
		}
		patterns, err := ignorefile.ReadAll(strings.NewReader(string(text)))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		matcher, err := patternmatcher.New(patterns)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		return matcher, nil
	}
	return patternmatcher.New(nil)
}

type contextWriter struct {
	tar    *tar.Writer
	root   string
	ignore *patternmatcher.PatternMatcher
	// held are the ignored directories above the file in hand. They are written if anything in them is.
	held []*tar.Header
}

func (c *contextWriter) addChildren(dir string) error {
	entries, err := os.ReadDir(filepath.Join(c.root, dir))
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := c.add(path.Join(dir, entry.Name()), entry); err != nil {
			return err
		}
	}
	return nil
}

func (c *contextWriter) add(name string, entry fs.DirEntry) error {
	ignored, err := c.ignore.MatchesOrParentMatches(name)
	if err != nil {
		return fmt.Errorf(".dockerignore: %w", err)
	}
	if ignored && (!entry.IsDir() || !c.mayReturn(name)) || entry.Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 {
		return nil
	}
	h, err := c.header(name, entry)
	if err != nil {
		return err
	}
	c.held = append(c.held, h)
	if ignored {
		err := c.addChildren(name)
		c.held = c.held[:max(len(c.held)-1, 0)]
		return err
	}
	for _, h := range c.held {
		if err := c.tar.WriteHeader(h); err != nil {
			return fmt.Errorf("%s: %w", h.Name, err)
		}
	}
	c.held = nil
	switch h.Typeflag {
	case tar.TypeDir:
		return c.addChildren(name)
	case tar.TypeReg:
		return c.addContent(name, h.Size)
	}
	return nil
}

// mayReturn says whether a pattern with ! could match something in an ignored directory, which is
// otherwise not even read.
func (c *contextWriter) mayReturn(dir string) bool {
	for _, pattern := range c.ignore.Patterns() {
		literal := pattern.String()
		if at := strings.IndexAny(literal, wildcards+`\`); at >= 0 {
			literal = literal[:at]
		}
		if pattern.Exclusion() && (strings.HasPrefix(literal, dir+"/") || strings.HasPrefix(dir+"/", literal)) {
			return true
		}
	}
	return false
}

func (c *contextWriter) header(name string, entry fs.DirEntry) (*tar.Header, error) {
	info, err := entry.Info()
	if err != nil {
		return nil, err
	}
	h := &tar.Header{Name: name, Mode: modeBits(info.Mode()), ModTime: time.Unix(info.ModTime().Unix(), 0)}
	switch {
	case info.IsDir():
		h.Typeflag, h.Name = tar.TypeDir, name+"/"
	case info.Mode().IsRegular():
		h.Typeflag, h.Size = tar.TypeReg, info.Size()
	default:
		h.Typeflag = tar.TypeSymlink
		if h.Linkname, err = os.Readlink(filepath.Join(c.root, name)); err != nil {
			return nil, err
		}
		if !path.IsAbs(h.Linkname) && !filepath.IsLocal(path.Join(path.Dir(name), h.Linkname)) {
			h.PAXRecords, h.Linkname = map[string]string{paxLink: h.Linkname}, path.Join("/", path.Dir(name), h.Linkname)
		}
	}
	return h, nil
}

func (c *contextWriter) addContent(name string, size int64) error {
	f, err := os.Open(filepath.Join(c.root, name))
	if err != nil {
		return err
	}
	defer f.Close()
	n, err := io.Copy(c.tar, f)
	if errors.Is(err, tar.ErrWriteTooLong) || err == nil && n != size {
		return fmt.Errorf("%s changed while it was read", f.Name())
	}
	return err
}
