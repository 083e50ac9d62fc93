package image

import (
	"crypto/rand"
	"maps"
	"os"
	"path/filepath"
	"slices"
)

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
