package store

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/atomicfile"
)

const (
	spoolDir    = "tmp"
	spoolPrefix = "paddock-blob-"
	lockName    = "paddock-store.lock"
	// The umask decides whether a group shares the store. Others never do.
	dirMode  = 0o770
	fileMode = 0o660
)

// directory keeps objects as files. Go CDK's file back end is not used, because it neither syncs
// what it writes nor can make a file young again.
type directory string

func openDirectory(path string) (backend, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	for _, sub := range []string{spoolDir, blobPrefix} {
		if err := os.MkdirAll(filepath.Join(path, sub), dirMode); err != nil {
			return nil, err
		}
	}
	return directory(path), nil
}

func (d directory) path(name string) string {
	return filepath.Join(string(d), name)
}

func (d directory) spool() (*os.File, error) {
	return os.OpenFile(d.path(spoolDir+"/"+spoolPrefix+rand.Text()), os.O_RDWR|os.O_CREATE|os.O_EXCL, fileMode)
}

// discard leaves to sweep what it cannot remove.
func (d directory) discard(f *os.File) {
	_ = f.Close()
	_ = os.Remove(f.Name())
}

func (d directory) commit(_ context.Context, f *os.File, name string) error {
	if err := f.Sync(); err != nil {
		return err
	}
	parent := filepath.Dir(d.path(name))
	if err := d.makeDir(parent); err != nil {
		return err
	}
	if err := d.locked(unix.LOCK_SH, func() error { return os.Rename(f.Name(), d.path(name)) }); err != nil {
		return err
	}
	return atomicfile.SyncDir(parent)
}

// makeDir makes a directory durably, with its parents below the store's own.
func (d directory) makeDir(path string) error {
	err := os.Mkdir(path, dirMode)
	if parent := filepath.Dir(path); errors.Is(err, fs.ErrNotExist) && parent != string(d) {
		if err = d.makeDir(parent); err == nil {
			err = os.Mkdir(path, dirMode)
		}
	}
	switch {
	case errors.Is(err, fs.ErrExist):
		return nil
	case err != nil:
		return err
	}
	return atomicfile.SyncDir(filepath.Dir(path))
}

// locked orders expire against commit and touch, across processes. Nobody holds the lock for more
// than two system calls, so the wait needs no context.
func (d directory) locked(how int, do func() error) error {
	f, err := os.OpenFile(d.path(lockName), os.O_RDWR|os.O_CREATE, fileMode)
	if err != nil {
		return err
	}
	defer f.Close()
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(f.Fd()), how)
	}
	if err != nil {
		return &fs.PathError{Op: "lock", Path: f.Name(), Err: err}
	}
	return do()
}

func (d directory) open(_ context.Context, name string, _ int64) (io.ReadCloser, error) {
	f, err := os.Open(d.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNotFound
	} else if err != nil {
		return nil, err
	}
	return f, nil
}

func (d directory) touch(_ context.Context, name string) error {
	// Unlike a given time, "now" may be set by any user who can write the file.
	err := d.locked(unix.LOCK_SH, func() error { return unix.UtimesNano(d.path(name), nil) })
	if errors.Is(err, fs.ErrNotExist) {
		return ErrNotFound
	}
	return err
}

// touchAndFingerprint reads the file, since a disk can damage one and leave its size and times as they were.
func (d directory) touchAndFingerprint(ctx context.Context, name string) (string, error) {
	if err := d.touch(ctx, name); err != nil {
		return "", err
	}
	f, err := d.open(ctx, name, -1)
	if err != nil {
		return "", err
	}
	defer f.Close()
	return d.expectedFingerprint(f)
}

func (directory) expectedFingerprint(object io.Reader) (string, error) {
	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	size, err := io.Copy(sum, object)
	return fmt.Sprintf("%x-%x", size, sum.Sum32()), err
}

func (d directory) list(ctx context.Context, each func(string, int64, time.Time) error) error {
	root := os.DirFS(string(d))
	return fs.WalkDir(root, strings.TrimSuffix(blobPrefix, "/"), func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return errors.Join(err, ctx.Err())
		}
		info, err := entry.Info()
		if err != nil {
			return unlessGone(err)
		}
		return each(name, info.Size(), info.ModTime())
	})
}

func (d directory) expire(_ context.Context, name string, cutoff time.Time) (removed bool, err error) {
	err = d.locked(unix.LOCK_EX, func() error {
		removed, err = removeIfOld(d.path(name), cutoff)
		return err
	})
	return removed, err
}

func (d directory) sweep(_ context.Context, cutoff time.Time) (int, error) {
	entries, err := os.ReadDir(d.path(spoolDir))
	if err != nil {
		return 0, err
	}
	count := 0
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), spoolPrefix) {
			continue
		}
		removed, err := removeIfOld(d.path(spoolDir+"/"+entry.Name()), cutoff)
		if err != nil {
			return count, err
		}
		if removed {
			count++
		}
	}
	return count, nil
}

func removeIfOld(path string, cutoff time.Time) (bool, error) {
	info, err := os.Lstat(path)
	if err != nil || info.ModTime().After(cutoff) {
		return false, unlessGone(err)
	}
	err = os.Remove(path)
	return err == nil, unlessGone(err)
}

// unlessGone forgives a file that another process has just removed.
func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (d directory) entries(_ context.Context, folder, prefix string) (names []string, _ error) {
	entries, err := os.ReadDir(d.path(folder))
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, prefix) && entry.IsDir() {
			names = append(names, name+"/")
		} else if strings.HasPrefix(name, prefix) {
			names = append(names, name)
		}
	}
	return names, unlessGone(err)
}

func (d directory) removeFolder(_ context.Context, folder string) error {
	return os.RemoveAll(d.path(folder))
}

func (d directory) close() error { return nil }
