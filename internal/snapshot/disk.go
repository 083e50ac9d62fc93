package snapshot

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/internal/store"
)

// A snapshot lies in boot-BOOT/ID-RANDOM/files, and is whole if and only if a record lies beside that.
//
// Nothing here is synced: that would write gigabytes while a fork waits. What a process wrote outlives
// it anyway, but may not outlive the kernel, so all that an earlier boot left is thrown away.
const (
	bootIDFile    = "/proc/sys/kernel/random/boot_id"
	bootPrefix    = "boot-"
	filesName     = "files"
	recordName    = "record.json"
	recordVersion = 1
	dirMode       = 0o700
	fileMode      = 0o600
)

type record struct {
	Version int `json:"version"`
	// Digest is empty until the snapshot is in the store.
	Digest string `json:"digest,omitempty"`
	Bytes  int64  `json:"bytes,omitempty"`
	// Kept is when this cache last made the blobs young.
	Kept time.Time `json:"kept,omitzero"`
}

func (r record) stored() Stored { return Stored{Digest: r.Digest, Bytes: r.Bytes} }

func (e *entry) files() string      { return filepath.Join(e.dir, filesName) }
func (e *entry) recordPath() string { return filepath.Join(e.dir, recordName) }

// save does nothing for a dropped entry, which must not come back after a restart.
// The cache's mutex must be held.
func (e *entry) save() error {
	if e.dropped {
		return nil
	}
	e.record.Version = recordVersion
	data, err := json.Marshal(e.record)
	if err != nil {
		return err
	}
	draft := e.recordPath() + ".new"
	if err := os.WriteFile(draft, data, fileMode); err != nil {
		return err
	}
	return os.Rename(draft, e.recordPath())
}

// bootDir makes this boot's directory under dir, and removes those of other boots.
func bootDir(dir string) (string, error) {
	boot, err := os.ReadFile(bootIDFile)
	if err != nil {
		return "", err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return "", err
	}
	current := bootPrefix + strings.TrimSpace(string(boot))
	found, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	for _, other := range found {
		if strings.HasPrefix(other.Name(), bootPrefix) && other.Name() != current {
			if err := os.RemoveAll(filepath.Join(dir, other.Name())); err != nil {
				return "", err
			}
		}
	}
	dir = filepath.Join(dir, current)
	return dir, os.MkdirAll(dir, dirMode)
}

// load finds the whole snapshots, and removes all else.
func (c *Cache) load() error {
	found, err := os.ReadDir(c.dir)
	if err != nil {
		return err
	}
	for _, child := range found {
		id, _, _ := strings.Cut(child.Name(), "-")
		e := &entry{id: id, dir: filepath.Join(c.dir, child.Name()), whole: true}
		if child.IsDir() && checkID(id) == nil && c.entries[id] == nil {
			if err := c.read(e); err == nil {
				c.entries[id] = e
				c.bytes += e.bytes
				continue
			} else if !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		if err := os.RemoveAll(e.dir); err != nil {
			return err
		}
	}
	return nil
}

func (c *Cache) read(e *entry) error {
	info, err := os.Stat(e.recordPath())
	if err != nil {
		return err
	}
	e.used = info.ModTime()
	data, err := os.ReadFile(e.recordPath())
	if err != nil {
		return err
	}
	if json.Unmarshal(data, &e.record) != nil || e.record.Version != recordVersion {
		// The files may be the only copy, and another upload does no harm.
		c.logger.Warn("a snapshot's record is unreadable, so it counts as not uploaded", "snapshot", e.id)
		e.record = record{}
	}
	_, e.bytes, err = listFiles(e.files())
	return err
}

// listFiles returns a snapshot's files by name, and the room that they take.
func listFiles(dir string) (files []file, room int64, err error) {
	found, err := os.ReadDir(dir)
	if err != nil {
		return nil, 0, err
	}
	if len(found) > maxFiles {
		return nil, 0, fmt.Errorf("it has %d files, and the limit is %d", len(found), maxFiles)
	}
	for _, child := range found {
		info, err := child.Info()
		if err != nil {
			return nil, 0, err
		}
		if !info.Mode().IsRegular() {
			return nil, 0, fmt.Errorf("%q is not a regular file", filepath.Join(dir, child.Name()))
		}
		if err := checkName(child.Name()); err != nil {
			return nil, 0, err
		}
		files = append(files, file{Name: child.Name(), Size: info.Size()})
		room += info.Sys().(*syscall.Stat_t).Blocks * 512
	}
	return files, room, nil
}

// noSpace wraps a full disk in store.ErrNoSpace. It also matches the error's text, since a runtime has
// only the text of another program's failure.
func noSpace(err error) error {
	for _, errno := range []syscall.Errno{syscall.ENOSPC, syscall.EDQUOT} {
		if errors.Is(err, errno) || strings.Contains(strings.ToLower(err.Error()), errno.Error()) {
			return fmt.Errorf("the snapshot cache is %w: %w", store.ErrNoSpace, err)
		}
	}
	return err
}
