package snapshot

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

const maxIDBytes = 128

// entry is one copy of a snapshot. It starts as being taken (no job) or fetched (a job), becomes
// whole, may be uploaded (a job again), and is dropped. Its files go once it is dropped and has neither
// pins nor a job. Unless a function here says otherwise, the cache's mutex must be held to call it.
type entry struct {
	id  string
	dir string // unique, so that an id can come back while its dropped copy is still pinned

	// The cache's mutex guards the rest.
	record  record
	whole   bool
	dropped bool
	pins    int
	job     *job
	bytes   int64
	used    time.Time
}

// job is a fetch or an upload.
type job struct {
	cancel context.CancelFunc
	blobs  digestSet
	done   chan struct{}
	err    error // set before done is closed
}

func checkID(id string) error {
	if id == "" || len(id) > maxIDBytes || strings.Trim(id, "abcdefghijklmnopqrstuvwxyz0123456789") != "" {
		return fmt.Errorf("an id must be 1 to %d lower-case letters and digits", maxIDBytes)
	}
	return nil
}

func (c *Cache) add(id string) (*entry, error) {
	if err := checkID(id); err != nil {
		return nil, err
	}
	if c.entries[id] != nil {
		return nil, fmt.Errorf("the id is in use: %w", fs.ErrExist)
	}
	e := &entry{id: id, dir: filepath.Join(c.dir, id+"-"+rand.Text()), used: time.Now()}
	c.entries[id] = e
	return e, nil
}

// start runs work, without the mutex, as e's job.
func (c *Cache) start(e *entry, work func(context.Context, *job) (record, error)) {
	ctx, cancel := context.WithCancel(c.ctx)
	j := &job{cancel: cancel, done: make(chan struct{})}
	e.job, c.jobs[j] = j, true
	c.running.Go(func() {
		defer close(j.done)
		defer cancel()
		r, err := work(ctx, j)
		c.mu.Lock()
		defer c.unlock()
		e.job, j.err = nil, err
		delete(c.jobs, j)
		if err == nil {
			e.record, e.whole = r, true
			// The store has the snapshot, so a restart without the record only repeats this work.
			if err := e.save(); err != nil {
				c.logger.Warn("cannot record that a snapshot is in the store", "snapshot", e.id, "error", err)
			}
		} else if !e.whole {
			c.forget(e)
		}
		c.settle(e)
	})
}

// await lets go of the mutex until j has ended.
func (c *Cache) await(ctx context.Context, j *job) error {
	c.unlock()
	defer c.mu.Lock()
	select {
	case <-j.done:
		return j.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// lend hands one of e's pins to a caller.
func (c *Cache) lend(e *entry) *Local {
	return &Local{Dir: e.files(), release: sync.OnceFunc(func() {
		c.mu.Lock()
		defer c.unlock()
		if c.ctx.Err() != nil {
			return // The directory may belong to another cache by now.
		}
		e.used = time.Now()
		_ = os.Chtimes(e.recordPath(), e.used, e.used) // It only orders evictions after a restart.
		c.unpin(e)
	})}
}

func (c *Cache) unpin(e *entry) {
	e.pins--
	c.settle(e)
}

// forget drops e, for a later process too. It must be followed by settle or discard.
func (c *Cache) forget(e *entry) {
	if e.dropped {
		return
	}
	e.dropped = true
	delete(c.entries, e.id)
	if err := os.Remove(e.recordPath()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		c.logger.Warn("cannot remove a snapshot's record", "snapshot", e.id, "error", err)
	}
}

// settle follows every change to e's pins or job. If e is dropped and has no pins, it cancels e's job or,
// once there is none, discards e's files.
func (c *Cache) settle(e *entry) {
	switch {
	case !e.dropped || e.pins > 0:
	case e.job != nil:
		e.job.cancel()
	default:
		c.discard(e)
	}
	c.evict()
}

func (c *Cache) discard(e *entry) {
	c.bytes -= e.bytes
	e.bytes = 0
	c.trash = append(c.trash, e.dir)
}

func (c *Cache) evict() {
	if c.limit == 0 || c.bytes <= c.limit || c.ctx.Err() != nil {
		return
	}
	var idle []*entry
	for _, e := range c.entries {
		if e.whole && e.record.Digest != "" && e.pins == 0 && e.job == nil {
			idle = append(idle, e)
		}
	}
	slices.SortFunc(idle, func(a, b *entry) int { return a.used.Compare(b.used) })
	for _, e := range idle {
		if c.bytes <= c.limit {
			return
		}
		c.logger.Debug("evicting a snapshot", "snapshot", e.id, "bytes", e.bytes)
		c.forget(e)
		c.discard(e)
	}
}

// resize notes the room that e takes, and evicts others to fit. It takes the mutex itself.
func (c *Cache) resize(e *entry, bytes int64) {
	c.mu.Lock()
	defer c.unlock()
	c.bytes += bytes - e.bytes
	e.bytes = bytes
	c.evict()
}

// unlock releases the mutex, and only then removes what was discarded under it, which is slow.
func (c *Cache) unlock() {
	trash := c.trash
	c.trash = nil
	c.mu.Unlock()
	for _, dir := range trash {
		if err := os.RemoveAll(dir); err != nil {
			c.logger.Warn("cannot remove a snapshot's files", "error", err)
		}
	}
}
