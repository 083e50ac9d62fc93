package spares

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/driver/internal/instance"
)

// maxOrigins bounds the origins that are remembered.
const maxOrigins = 4096

// templateSnapshots caches the snapshot of each origin, taken when a sandbox of it first became ready.
// It lasts as long as the driver's process, so no snapshot meets another runtime build or agent.
type templateSnapshots struct {
	dir    string
	limit  int64
	logger hclog.Logger

	mu      sync.Mutex
	entries map[instance.Origin]*entry
	bytes   int64
}

// entry is guarded by templateSnapshots.mu, except that dir and bytes do not change while it has other users.
type entry struct {
	users  int
	usedAt time.Time
	// taking is set while one user boots the sandbox that the snapshot will be of.
	taking *attempt
	dir    string
	bytes  int64
}

type attempt struct {
	done chan struct{}
	err  error // set if the template is at fault, so that those who wait need not try in turn
}

// ticket is one user's hold on an entry. It restores, or else takes the snapshot.
type ticket struct {
	cache   *templateSnapshots
	origin  instance.Origin
	entry   *entry
	from    string
	attempt *attempt
}

func openSnapshots(dir string, limit int64, logger hclog.Logger) (*templateSnapshots, error) {
	if err := errors.Join(os.RemoveAll(dir), os.MkdirAll(dir, 0o700)); err != nil {
		return nil, fmt.Errorf("emptying the cache of snapshots: %w", err)
	}
	return &templateSnapshots{dir: dir, limit: limit, logger: logger, entries: map[instance.Origin]*entry{}}, nil
}

// get returns a ticket for origin, after waiting for a snapshot that is being taken.
func (c *templateSnapshots) get(ctx context.Context, origin instance.Origin, stall func() func()) (*ticket, error) {
	for {
		t, pending := c.try(origin)
		if t != nil {
			return t, nil
		}
		resume := stall()
		select {
		case <-pending.done:
		case <-ctx.Done():
		}
		resume()
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		if pending.err != nil {
			return nil, pending.err
		}
	}
}

func (c *templateSnapshots) try(origin instance.Origin) (*ticket, *attempt) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[origin]
	if e == nil {
		e = &entry{}
		c.entries[origin] = e
	}
	if e.taking != nil {
		return nil, e.taking
	}
	e.users++
	e.usedAt = time.Now()
	t := &ticket{cache: c, origin: origin, entry: e, from: e.dir}
	if e.dir == "" {
		t.attempt = &attempt{done: make(chan struct{})}
		e.taking = t.attempt
	}
	return t, nil
}

func (t *ticket) taken() bool { return t.from != "" }
func (t *ticket) dir() string { return t.from }

// take snapshots inst, if that falls to this ticket.
func (t *ticket) take(ctx context.Context, inst *instance.Instance) error {
	if t.attempt == nil {
		return nil
	}
	dir, err := os.MkdirTemp(t.cache.dir, "")
	if err != nil {
		return err
	}
	if err := inst.Snapshot(ctx, dir); err != nil {
		return errors.Join(err, os.RemoveAll(dir))
	}
	bytes := sizeOf(dir)
	t.cache.mu.Lock()
	defer t.cache.mu.Unlock()
	t.entry.dir, t.entry.bytes = dir, bytes
	t.cache.bytes += bytes
	return nil
}

// fail passes err on to those who wait for this ticket's snapshot, if they would meet it too.
func (t *ticket) fail(err error) {
	if t.attempt != nil && errors.Is(err, ErrTemplate) {
		t.attempt.err = err
	}
}

// discard makes the cache forget the snapshot. Its files go with its last user.
func (t *ticket) discard() {
	t.cache.mu.Lock()
	defer t.cache.mu.Unlock()
	if t.cache.entries[t.origin] == t.entry {
		delete(t.cache.entries, t.origin)
	}
}

func (t *ticket) release() {
	c := t.cache
	c.mu.Lock()
	if t.attempt != nil {
		t.entry.taking = nil
		close(t.attempt.done)
	}
	var gone []*entry
	t.entry.users--
	if t.entry.users == 0 && c.entries[t.origin] != t.entry {
		c.bytes -= t.entry.bytes
		gone = append(gone, t.entry)
	}
	gone = append(gone, c.evictLocked(t.entry)...)
	c.mu.Unlock()
	for _, e := range gone {
		if err := os.RemoveAll(e.dir); err != nil {
			c.logger.Warn("a template's snapshot could not be removed", "error", err)
		}
	}
}

// evictLocked drops the entries used longest ago until the cache is within its limits. It never drops keep.
func (c *templateSnapshots) evictLocked(keep *entry) (gone []*entry) {
	for c.bytes > c.limit || len(c.entries) > maxOrigins {
		var oldest *entry
		var key instance.Origin
		for origin, e := range c.entries {
			if e.users == 0 && e != keep && (oldest == nil || e.usedAt.Before(oldest.usedAt)) {
				oldest, key = e, origin
			}
		}
		if oldest == nil {
			break
		}
		delete(c.entries, key)
		c.bytes -= oldest.bytes
		gone = append(gone, oldest)
	}
	return gone
}

// sizeOf counts blocks, since a microVM's disk and memory are mostly holes.
func sizeOf(dir string) (bytes int64) {
	_ = filepath.WalkDir(dir, func(_ string, d fs.DirEntry, err error) error { // an estimate will do
		if err != nil {
			return err
		}
		info, err := d.Info()
		if err == nil {
			bytes += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
		return err
	})
	return bytes
}
