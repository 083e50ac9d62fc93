package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/internal/store"
)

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
