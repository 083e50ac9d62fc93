package grader

import (
	"context"
	"crypto/sha256"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/grading"
)

const (
	// baselineBytes bounds the baselines that a node keeps, which is enough for some thousands of tasks.
	baselineBytes = 128 << 20
	// entryBytes is about what an entry takes apart from its baseline.
	entryBytes = 1 << 10
	// doubtfulFor is how long a doubtful baseline is kept.
	doubtfulFor = 10 * time.Minute
)

// baselineKey has all that a baseline depends on. It has the tenant too, since a baseline holds what a verifier said.
type baselineKey struct {
	task   [sha256.Size]byte
	tenant string
	origin instance.Origin
	allow  string
}

// baselineCache keeps the baselines that were used last, and lets one caller make each while the others wait.
type baselineCache struct {
	limit    int
	sizeOf   func(*grading.Baseline) int
	doubtful func(*grading.Baseline) bool

	mu      sync.Mutex
	entries map[baselineKey]*baselineEntry
	bytes   int
	// uses counts the calls of get, and so orders the entries by their last use.
	uses uint64
}

// baselineEntry is guarded by the cache's mutex.
type baselineEntry struct {
	// made is closed once the entry has its baseline, or has left the cache without one.
	made     chan struct{}
	baseline *grading.Baseline
	bytes    int
	lastUse  uint64
	// expires is zero for an entry that stays until it is the oldest.
	expires time.Time
}

// get returns the baseline of key, and calls create if there is none. An error is not kept, so one caller's
// cancellation or bad luck costs the others nothing.
func (c *baselineCache) get(ctx context.Context, key baselineKey, create func() (*grading.Baseline, error)) (*grading.Baseline, error) {
	for {
		entry, isNew := c.claim(key)
		if isNew {
			baseline, err := create()
			if err != nil {
				c.abandon(key, entry)
				return nil, err
			}
			c.fill(entry, baseline, entryBytes+c.sizeOf(baseline))
			return baseline, nil
		}
		select {
		case <-entry.made:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		if entry.baseline != nil {
			return entry.baseline, nil
		}
	}
}

func (c *baselineCache) claim(key baselineKey) (entry *baselineEntry, isNew bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries == nil {
		c.entries = map[baselineKey]*baselineEntry{}
	}
	entry, found := c.entries[key]
	if found && !entry.expires.IsZero() && time.Now().After(entry.expires) {
		c.bytes -= entry.bytes
		found = false
	}
	if !found {
		entry = &baselineEntry{made: make(chan struct{})}
		c.entries[key] = entry
	}
	c.uses++
	entry.lastUse = c.uses
	return entry, !found
}

func (c *baselineCache) abandon(key baselineKey, entry *baselineEntry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.entries, key)
	close(entry.made)
}

// fill gives an entry its baseline, and drops the others that were used longest ago until the cache is within its limit.
func (c *baselineCache) fill(entry *baselineEntry, baseline *grading.Baseline, bytes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.bytes > 0 && c.bytes+bytes > c.limit {
		c.dropOldestLocked()
	}
	entry.baseline, entry.bytes = baseline, bytes
	if c.doubtful(baseline) {
		entry.expires = time.Now().Add(doubtfulFor)
	}
	c.bytes += bytes
	close(entry.made)
}

func (c *baselineCache) dropOldestLocked() {
	var oldest *baselineEntry
	var oldestKey baselineKey
	for key, entry := range c.entries {
		if entry.baseline != nil && (oldest == nil || entry.lastUse < oldest.lastUse) {
			oldest, oldestKey = entry, key
		}
	}
	delete(c.entries, oldestKey)
	c.bytes -= oldest.bytes
}
