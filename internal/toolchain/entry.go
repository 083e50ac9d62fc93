package toolchain

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
)

// layout is the version of the cache's own format. An entry is a directory layout/KEY, which
// appears by rename once it is whole and never changes after that.
const layout = "v1"

// find returns the path of a file in a finished entry, or ErrMissing.
func (c Cache) find(key, file string) (string, error) {
	top, err := c.Path()
	if err != nil {
		return "", err
	}
	path := filepath.Join(top, layout, key, file)
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return "", ErrMissing
	} else if err != nil {
		return "", fmt.Errorf("read the cache (PADDOCK_CACHE moves it): %w", err)
	}
	return path, nil
}

// Ensure returns the path of a file in the entry key. If the entry is missing, fill makes its contents
// in dir, and may keep temporary files in scratch. One process at a time may fill a key.
func (c Cache) Ensure(ctx context.Context, key, file string, fill func(dir, scratch string) error) (string, error) {
	if path, err := c.find(key, file); !errors.Is(err, ErrMissing) {
		return path, err
	}
	top, err := c.Path()
	if err != nil {
		return "", err
	}
	entry := filepath.Join(top, layout, key)
	if err := os.MkdirAll(filepath.Dir(entry), 0o755); err != nil {
		return "", fmt.Errorf("make the cache (PADDOCK_CACHE moves it): %w", err)
	}
	held, err := c.lock(ctx, entry)
	if err != nil {
		return "", err
	}
	defer held.Close()
	if path, err := c.find(key, file); !errors.Is(err, ErrMissing) {
		return path, err
	}

	// Either may be there: the work of a process that was killed, or an entry that lost its file.
	partial := entry + ".partial"
	if err := errors.Join(os.RemoveAll(partial), os.RemoveAll(entry)); err != nil {
		return "", err
	}
	defer os.RemoveAll(partial)
	dir, scratch := filepath.Join(partial, "entry"), filepath.Join(partial, "scratch")
	if err := errors.Join(os.Mkdir(partial, 0o755), os.Mkdir(dir, 0o755), os.Mkdir(scratch, 0o755)); err != nil {
		return "", err
	}
	if err := fill(dir, scratch); err != nil {
		return "", err
	}
	if err := os.Rename(dir, entry); err != nil {
		return "", err
	}
	return c.find(key, file)
}

// lock holds an entry until the lock is closed.
func (c Cache) lock(ctx context.Context, entry string) (*flock.Flock, error) {
	lock := flock.New(entry+".lock", flock.SetFlag(os.O_CREATE|os.O_RDWR), flock.SetPermissions(0o644))
	locked, err := lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("lock the cache (PADDOCK_CACHE moves it): %w", err)
	}
	if !locked {
		c.say("Waiting for another process to get %s", filepath.Base(entry))
		if _, err := lock.TryLockContext(ctx, 100*time.Millisecond); err != nil {
			return nil, fmt.Errorf("wait for %s: %w", lock, err)
		}
	}
	return lock, nil
}

func (c Cache) say(format string, args ...any) {
	if c.Progress != nil {
		fmt.Fprintf(c.Progress, format+"\n", args...)
	}
}

// recipeKey names an entry that has no version by everything that goes into it.
func recipeKey(name string, recipe ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", recipe))
	return fmt.Sprintf("%s-%x", name, sum[:6])
}
