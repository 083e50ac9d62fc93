package image

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/errgroup"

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

const (
	layersAtOnce = 8
	// layersOfOneAtOnce leaves turns for other templates while a large one is fetched.
	layersOfOneAtOnce = 4
)

// fetch brings t into the cache, or takes it out with an error.
func (c *Cache) fetch(t *template) {
	began := time.Now()
	err := c.fill(t)
	// The disk may be smaller than the limit, or shared.
	for diskFull(err) && c.evict(c.Bytes()/2) {
		err = c.fill(t)
	}
	if diskFull(err) {
		err = fmt.Errorf("the node's image cache in %s is %w: %w", c.dir, store.ErrNoSpace, err)
	}
	if err == nil {
		c.makeRoom() // files take more room than their tar did
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	defer close(t.done)
	t.err = err
	if err != nil {
		c.forget(t)
		return
	}
	t.paths, t.used, t.ready = c.paths(t.layers), time.Now(), true
	c.logger.Debug("fetched a template", "digest", t.digest, "took", time.Since(began), "cache_bytes", c.bytes)
}

func diskFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

// fill gets what t still lacks.
func (c *Cache) fill(t *template) error {
	encoded, err := readManifest(c.ctx, c.store, t.digest)
	if err != nil {
		return err
	}
	m, err := decodeManifest(encoded, t.digest)
	if err != nil {
		return err
	}
	c.mu.Lock()
	if t.layers == nil {
		t.manifest, t.layers = m, make([]*unpacked, len(m.Layers))
	}
	// What is already here must be held before room is made for the rest.
	for i := range m.Layers {
		c.hold(t, i)
	}
	c.mu.Unlock()

	// Nearly every layer can be unpacked by itself. The others find that out, and go in order.
	group, ctx := errgroup.WithContext(c.ctx)
	group.SetLimit(layersOfOneAtOnce)
	for i := range m.Layers {
		group.Go(func() error {
			if err := c.fillLayer(ctx, t, i, i > 0); !errors.Is(err, errNeedsBelow) {
				return err
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	for i := range m.Layers {
		if err := c.fillLayer(c.ctx, t, i, false); err != nil {
			return err
		}
	}
	return c.writeFile(c.manifestPath(t.digest), encoded)
}

// hold makes t a user of its layer i, if the cache has it. c.mu is held.
func (c *Cache) hold(t *template, i int) bool {
	if t.layers[i] != nil {
		return true
	}
	layer := c.layers[ownKey(t.manifest.Layers[i])]
	if layer == nil {
		layer = c.layers[stackKey(t.manifest.Layers[:i+1])]
	}
	if layer == nil {
		return false
	}
	layer.users++
	t.layers[i] = layer
	return true
}

// fillLayer gets t its layer i. Unless blind, t must have all the layers below it.
func (c *Cache) fillLayer(ctx context.Context, t *template, i int, blind bool) error {
	layer := t.manifest.Layers[i]
	c.mu.Lock()
	defer c.mu.Unlock()
	for !c.hold(t, i) {
		done, taken := c.unpacking[layer.Digest]
		if taken {
			c.mu.Unlock()
			select {
			case <-done:
			case <-ctx.Done():
			}
			c.mu.Lock()
			if err := ctx.Err(); err != nil {
				return err
			}
			continue
		}
		var below []string
		if !blind {
			below = c.paths(t.layers[:i])
		}
		done = make(chan struct{})
		c.unpacking[layer.Digest] = done
		c.expected += layer.Size
		c.mu.Unlock()
		made, err := c.unpack(ctx, t.manifest.Layers[:i+1], below, blind)
		c.mu.Lock()
		c.expected -= layer.Size
		delete(c.unpacking, layer.Digest)
		close(done)
		if err != nil {
			return fmt.Errorf("layer %d: %w", i+1, err)
		}
		c.layers[made.key] = made
		c.bytes += made.bytes
		c.flushLater()
	}
	return nil
}

// unpack puts the last of layers on the disk. It gets its final name only when whole and verified.
func (c *Cache) unpack(ctx context.Context, layers []Layer, below []string, blind bool) (*unpacked, error) {
	select {
	case c.turns <- struct{}{}:
		defer func() { <-c.turns }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	c.makeRoom()
	work, err := os.MkdirTemp(filepath.Join(c.dir, tempDir), "")
	if err != nil {
		return nil, err
	}
	defer c.remove(work)
	root := filepath.Join(work, rootName)
	if err := os.Mkdir(root, 0o700); err != nil {
		return nil, err
	}
	var disks stack
	for _, dir := range slices.Backward(append(below, root)) {
		d, err := openDisk(dir)
		if err != nil {
			return nil, err
		}
		defer d.close()
		disks = append(disks, d)
	}
	layer, t := layers[len(layers)-1], newTree(disks[0].(*disk), disks[1:], blind)
	if err := t.readStored(ctx, c.store, layer); err != nil {
		return nil, err
	}
	made := &unpacked{key: ownKey(layer), bytes: t.disk.bytes}
	if t.looked {
		made.key = stackKey(layers)
	}
	if err := c.writeRecord(work, made); err != nil {
		return nil, err
	}
	return made, os.Rename(work, c.layerDir(made.key))
}

// paths returns the directories to mount. overlayfs refuses one twice, and the lower of two equal
// layers changes nothing that the higher does not.
func (c *Cache) paths(layers []*unpacked) []string {
	var paths []string
	for i, layer := range layers {
		if !slices.Contains(layers[i+1:], layer) {
			paths = append(paths, filepath.Join(c.layerDir(layer.key), rootName))
		}
	}
	return paths
}

// makeRoom brings the cache, with the layers that are on their way, under its limit if it can.
func (c *Cache) makeRoom() {
	c.mu.Lock()
	target := c.limit - c.expected
	c.mu.Unlock()
	if c.limit > 0 {
		c.evict(target)
	}
}

// evict removes what is not in use until the layers take no more than target.
// It says whether it removed any.
func (c *Cache) evict(target int64) bool {
	c.mu.Lock()
	trash := c.choose(target)
	c.mu.Unlock()
	for _, dir := range trash {
		c.remove(dir)
	}
	return len(trash) > 0
}

// choose takes layers out of the cache, and returns the directories to remove. c.mu is held.
func (c *Cache) choose(target int64) (trash []string) {
	if c.bytes <= target {
		return nil
	}
	drop := func(layers []*unpacked) {
		for _, layer := range layers {
			if c.bytes <= target || layer.users > 0 || c.layers[layer.key] == nil {
				continue
			}
			// Half of a layer must not be left under its name.
			dir := filepath.Join(c.dir, tempDir, rand.Text())
			if err := os.Rename(c.layerDir(layer.key), dir); err != nil && !os.IsNotExist(err) {
				c.logger.Warn("could not evict a layer", "error", err)
				continue
			}
			delete(c.layers, layer.key)
			c.bytes -= layer.bytes
			trash = append(trash, dir)
		}
	}
	// Failed fetches and earlier evictions leave layers that no template lists.
	drop(slices.Collect(maps.Values(c.layers)))

	var idle []*template
	pinned := make(map[*unpacked]bool)
	for _, t := range c.templates {
		if !t.busy() {
			idle = append(idle, t)
			continue
		}
		for _, layer := range t.layers {
			pinned[layer] = true
		}
	}
	slices.SortFunc(idle, func(a, b *template) int { return a.used.Compare(b.used) })
	for _, t := range idle {
		if c.bytes <= target {
			break
		}
		if !slices.ContainsFunc(t.layers, func(layer *unpacked) bool { return !pinned[layer] }) {
			continue // evicting it would free nothing
		}
		c.logger.Debug("evicting a template", "digest", t.digest, "last_used", t.used)
		c.forget(t)
		c.remove(c.manifestPath(t.digest))
		// The lowest layers are the likeliest to be wanted again, so they go last.
		layers := slices.Clone(t.layers)
		slices.Reverse(layers)
		drop(layers)
	}
	return trash
}

// forget takes a template out of the cache, and leaves its layers. c.mu is held.
func (c *Cache) forget(t *template) {
	delete(c.templates, t.digest)
	for _, layer := range t.layers {
		if layer != nil {
			layer.users--
		}
	}
}

// remove deletes what the cache no longer counts. The next OpenCache tries again if that fails.
func (c *Cache) remove(path string) {
	if err := os.RemoveAll(path); err != nil {
		c.logger.Warn("could not clean the image cache", "error", err)
	}
}
