// Package snapshot keeps the directories that runtimes write their snapshots to: on a node's disk, and in
// the store, where a snapshot costs about what it does not share with others.
//
// A snapshot is a flat directory of regular files, of which names and contents are kept. In the store it is
// an index, whose digest names it, and a blob for each chunk. Chunks stand alone: no snapshot needs its
// parent, and any node can tell by itself what the store already has.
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

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/internal/store"
)

var (
	errClosed       = errors.New("the snapshot cache is closed")
	errAbsent error = absentError{}
)

// absentError wraps store.ErrNotFound with a message of its own, since the store was not asked.
type absentError struct{}

func (absentError) Error() string { return "it is not on this node" }
func (absentError) Unwrap() error { return store.ErrNotFound }

// Cache holds a node's snapshots. It is safe for concurrent use, but its directory serves one Cache at a time.
type Cache struct {
	dir      string
	store    *store.Store
	limit    int64
	logger   hclog.Logger
	up, down lanes
	ctx      context.Context // ends with Close
	cancel   context.CancelFunc
	running  sync.WaitGroup

	mu      sync.Mutex
	entries map[string]*entry // without dropped ones
	jobs    map[*job]bool
	bytes   int64 // with dropped entries that are still in use
	trash   []string
}

// Local is a snapshot on this node's disk, pinned there until Release.
type Local struct {
	// Dir must not be changed.
	Dir string

	release func()
}

// Release gives up the pin. Further calls do nothing.
func (l *Local) Release() { l.release() }

// OpenCache opens the cache in dir, and removes what was half made. Snapshots outlive the process, but not a
// reboot of the host: only Upload makes one durable. Past limitBytes, those that are uploaded and not pinned
// are evicted, the least recently used first. A limit of 0 is none.
func OpenCache(dir string, s *store.Store, limitBytes int64, logger hclog.Logger) (*Cache, error) {
	if limitBytes < 0 {
		return nil, fmt.Errorf("open the snapshot cache: the limit of %d bytes is negative", limitBytes)
	}
	if logger == nil {
		logger = hclog.NewNullLogger()
	}
	c := &Cache{
		store: s, limit: limitBytes, logger: logger, up: make(lanes, laneCount), down: make(lanes, laneCount),
		entries: map[string]*entry{}, jobs: map[*job]bool{},
	}
	var err error
	if c.dir, err = bootDir(dir); err == nil {
		err = c.load()
	}
	if err != nil {
		return nil, fmt.Errorf("open the snapshot cache: %w", noSpace(err))
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c, nil
}

// Take makes a snapshot of the files that write puts into an empty directory, and returns it pinned. Nobody sees
// it before that, and a failure leaves nothing. It returns fs.ErrExist for an id that the cache has, and
// store.ErrNoSpace for a full disk.
func (c *Cache) Take(id string, write func(dir string) error) (*Local, error) {
	local, err := c.take(id, write)
	if err != nil {
		return nil, fmt.Errorf("take snapshot %.80q: %w", id, noSpace(err))
	}
	return local, nil
}

func (c *Cache) take(id string, write func(dir string) error) (*Local, error) {
	e, err := c.reserve(id)
	if err != nil {
		return nil, err
	}
	err = c.fill(e, write)
	c.mu.Lock()
	defer c.unlock()
	if err == nil && c.ctx.Err() != nil {
		err = errClosed
	}
	if err == nil {
		err = e.save()
	}
	if err != nil {
		c.forget(e)
		c.unpin(e)
		return nil, err
	}
	e.whole = true
	return c.lend(e), nil
}

func (c *Cache) reserve(id string) (*entry, error) {
	c.mu.Lock()
	defer c.unlock()
	if c.ctx.Err() != nil {
		return nil, errClosed
	}
	e, err := c.add(id)
	if err == nil {
		e.pins++
	}
	return e, err
}

func (c *Cache) fill(e *entry, write func(dir string) error) error {
	if err := os.MkdirAll(e.files(), dirMode); err != nil {
		return err
	}
	if err := write(e.files()); err != nil {
		return err
	}
	_, size, err := listFiles(e.files())
	c.resize(e, size)
	return err
}

// Drop forgets a snapshot's local copy, if there is one. Those who hold it or wait for it are still
// served, and its files go with the last of them. The store is left to collection.
func (c *Cache) Drop(id string) {
	c.mu.Lock()
	defer c.unlock()
	if e := c.entries[id]; e != nil && c.ctx.Err() == nil {
		c.forget(e)
		c.settle(e)
	}
}

// IDs lists the whole local snapshots, in order.
func (c *Cache) IDs() []string {
	c.mu.Lock()
	defer c.unlock()
	var ids []string
	for id, e := range c.entries {
		if e.whole {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return ids
}

// InUse lists the blobs of the uploads and fetches under way, which collection must spare.
func (c *Cache) InUse() []string {
	c.mu.Lock()
	defer c.unlock()
	var digests []string
	for j := range c.jobs {
		digests = append(digests, j.blobs.list()...)
	}
	slices.Sort(digests)
	return slices.Compact(digests)
}

// Close ends uploads and fetches, and waits for them. It leaves the snapshots on disk and the store open.
func (c *Cache) Close() {
	c.mu.Lock()
	c.cancel() // Under the mutex, so that no job starts during the wait.
	c.unlock()
	c.running.Wait()
}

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
