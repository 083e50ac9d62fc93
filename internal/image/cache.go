package image

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/internal/store"
)

// Cache keeps a node's templates unpacked. It is safe for concurrent use. It needs root, and
// its directory must be open in one Cache at a time.
type Cache struct {
	dir    string
	boot   string
	store  *store.Store
	limit  int64
	logger hclog.Logger

	// Fetches run on ctx and not on a caller's, and Close ends them.
	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup
	turns   chan struct{} // bounds the layers that are unpacked at once

	hits, misses atomic.Int64

	mu        sync.Mutex
	templates map[string]*template     // by digest, also those being fetched
	layers    map[string]*unpacked     // by key
	unpacking map[string]chan struct{} // by digest; closed at the end
	bytes     int64                    // of layers
	expected  int64                    // of the layers being unpacked
	flushing  bool
}

// template is a cached template, or one on its way. The fields are guarded by Cache.mu.
type template struct {
	digest   string
	manifest Manifest
	// layers matches manifest.Layers. It has gaps until the template is ready.
	layers []*unpacked
	paths  []string
	pins   int
	used   time.Time
	ready  bool
	// done is closed once the template is ready, or err is set and it has left the cache.
	done chan struct{}
	err  error
}

// unpacked is a layer on the disk. The fields are guarded by Cache.mu.
type unpacked struct {
	key     string
	bytes   int64
	users   int // templates that list it
	flushed bool
}

// Root is a template that is ready to mount. It stays in the cache until Release.
type Root struct {
	Digest   string
	Manifest Manifest
	// Layers are directories in overlayfs's form, lowest first and none twice. A template has the
	// same ones each time that it is acquired. Nothing may write to them.
	Layers []string

	release func()
}

// Release lets the cache evict the template, so no mount may use its layers any more.
// It is safe to repeat.
func (r *Root) Release() { r.release() }

// OpenCache opens the cache in dir, and makes it if need be. The cache evicts the least recently
// used templates to stay under limitBytes, and goes over rather than evict a pinned one. A limit
// of 0 is none. Nothing is evicted until an Acquire has to fetch, so the caller should first
// acquire again what its surviving sandboxes use.
func OpenCache(dir string, s *store.Store, limitBytes int64, logger hclog.Logger) (*Cache, error) {
	if limitBytes < 0 {
		return nil, fmt.Errorf("open the image cache: the limit of %d bytes is negative", limitBytes)
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, fmt.Errorf("open the image cache: %w", err)
	}
	if logger == nil {
		logger = hclog.NewNullLogger()
	}
	c := &Cache{
		dir: dir, store: s, limit: limitBytes, logger: logger,
		turns:     make(chan struct{}, layersAtOnce),
		templates: make(map[string]*template),
		layers:    make(map[string]*unpacked),
		unpacking: make(map[string]chan struct{}),
	}
	if err := c.load(); err != nil {
		return nil, fmt.Errorf("open the image cache in %s: %w", dir, err)
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.mu.Lock()
	defer c.mu.Unlock()
	c.flushLater()
	return c, nil
}

// Close ends the fetches in progress and waits for them. The layers stay where they are.
func (c *Cache) Close() error {
	c.mu.Lock()
	c.cancel()
	c.mu.Unlock()
	c.workers.Wait()
	return nil
}

// Acquire pins a template, and first fetches it unless it is cached. Callers share one fetch, which
// goes on when they give up, so that a retry finds the work done. Errors wrap store.ErrNotFound,
// store.ErrCorrupt, store.ErrKey, store.ErrNoSpace or ErrInvalid where so.
func (c *Cache) Acquire(ctx context.Context, digest string) (*Root, error) {
	if err := store.CheckDigest(digest); err != nil {
		return nil, invalid("%v", err)
	}
	t, ready, err := c.pin(digest)
	if err != nil {
		return nil, err
	}
	if !ready {
		select {
		case <-t.done:
			err = t.err
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if err != nil {
		c.unpin(t)
		return nil, fmt.Errorf("fetch template %s: %w", digest, err)
	}
	release := sync.OnceFunc(func() { c.unpin(t) })
	return &Root{Digest: digest, Manifest: t.manifest.clone(), Layers: slices.Clone(t.paths), release: release}, nil
}

func (c *Cache) pin(digest string) (t *template, ready bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return nil, false, errors.New("the image cache is closed")
	}
	t = c.templates[digest]
	if t == nil {
		t = &template{digest: digest, done: make(chan struct{})}
		c.templates[digest] = t
		c.workers.Go(func() { c.fetch(t) })
	}
	t.pins++
	if t.ready {
		c.hits.Add(1)
	} else {
		c.misses.Add(1)
	}
	return t, t.ready, nil
}

func (c *Cache) unpin(t *template) {
	now := time.Now()
	c.mu.Lock()
	t.pins--
	t.used = now
	idle := t.pins == 0 && t.ready
	c.mu.Unlock()
	if idle {
		// This only keeps the order of eviction across a restart.
		_ = os.Chtimes(c.manifestPath(t.digest), now, now)
	}
}

// Templates returns the sorted digests of the templates that Acquire would not have to fetch.
func (c *Cache) Templates() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	var digests []string
	for digest, t := range c.templates {
		if t.ready {
			digests = append(digests, digest)
		}
	}
	slices.Sort(digests)
	return digests
}

// InUse returns the sorted digests of the blobs that the store should keep for this node: the
// manifests and layers of the templates that are pinned or being fetched.
func (c *Cache) InUse() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	blobs := make(map[string]bool)
	for digest, t := range c.templates {
		if t.busy() {
			blobs[digest] = true
			for _, layer := range t.manifest.Layers {
				blobs[layer.Digest] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(blobs))
}

// Bytes estimates the room that the cached layers take.
func (c *Cache) Bytes() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.bytes
}

// Hits counts the calls of Acquire that found their template ready.
func (c *Cache) Hits() int64 { return c.hits.Load() }

// Misses counts those that had to wait for a fetch.
func (c *Cache) Misses() int64 { return c.misses.Load() }

func (t *template) busy() bool { return t.pins > 0 || !t.ready }
