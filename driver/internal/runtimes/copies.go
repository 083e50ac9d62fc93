package runtimes

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// family is how the builds of one runtime are copied, opened and cleaned up after.
type family struct {
	name string
	// prefix begins the name of a directory of copies, and stands for its format. A digest follows.
	prefix string
	// earlierPrefixes are those of the formats that are still opened, and no longer written.
	earlierPrefixes []string
	// describe writes all that tells the configured build from another, and fill copies it to a directory.
	describe func(io.Writer) error
	fill     func(programs string) error
	open     func(ctx context.Context, programs, state string) (Runtime, error)
	purge    func(ctx context.Context, state string) error
}

// owns reports whether a directory of copies is of this family.
func (f family) owns(dir string) bool {
	return strings.HasPrefix(dir, f.prefix) || slices.ContainsFunc(f.earlierPrefixes, func(prefix string) bool { return strings.HasPrefix(dir, prefix) })
}

// install copies the configured build into programDir, unless it has before, and returns the name of its directory.
func install(programDir string, f family) (dir string, fresh bool, err error) {
	hash := sha256.New()
	if err := f.describe(hash); err != nil {
		return "", false, err
	}
	dir = f.prefix + hex.EncodeToString(hash.Sum(nil)[:8])
	final, partial := filepath.Join(programDir, dir), filepath.Join(programDir, "partial-"+f.name)
	if _, err := os.Stat(final); err == nil {
		return dir, false, nil
	}
	if err = errors.Join(os.RemoveAll(partial), os.MkdirAll(partial, 0o755)); err == nil {
		err = errors.Join(f.fill(partial), syncTree(partial))
	}
	if err == nil {
		err = os.Rename(partial, final)
	}
	if err != nil {
		return "", false, fmt.Errorf("copying the programs of %s to %s: %w", f.name, programDir, errors.Join(err, os.RemoveAll(partial)))
	}
	return dir, true, nil
}

func syncTree(dir string) error {
	return filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		return errors.Join(file.Sync(), file.Close())
	})
}

func copyFile(w io.Writer, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(w, file)
	return err
}

// program is a configured program: a path, or a name to look for on PATH.
type program struct{ name, source string }

func (p program) find() (string, error) {
	path, err := exec.LookPath(p.source)
	if err != nil {
		return "", fmt.Errorf("reading %s: %w", p.name, err)
	}
	return path, nil
}

func (p program) writeTo(w io.Writer) error {
	path, err := p.find()
	if err != nil {
		return err
	}
	return copyFile(w, path)
}

func (p program) copyInto(dir string) error {
	path := filepath.Join(dir, p.name)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o755)
	if err != nil {
		return err
	}
	return errors.Join(p.writeTo(file), file.Close())
}
