package image

import (
	"bytes"
	"context"
	"slices"
)

// Flush does at once what the cache does a while after a fetch.
func (c *Cache) Flush() error { return c.flush() }

// Examine judges each tar on those before it, with no store.
func Examine(ctx context.Context, tars ...[]byte) error {
	var below stack
	for _, tar := range tars {
		t := newTree(nil, below, false)
		if err := t.read(ctx, bytes.NewReader(tar)); err != nil {
			return err
		}
		if t.root.opaque {
			below = nil
		}
		below = slices.Concat(stack{t}, below)
	}
	return nil
}

// Unpack writes a tar into the last of dirs, on the layers in the others, with no store and no cache.
func Unpack(ctx context.Context, tar []byte, dirs ...string) error {
	var disks stack
	for _, dir := range slices.Backward(dirs) {
		d, err := openDisk(dir)
		if err != nil {
			return err
		}
		defer d.close()
		disks = append(disks, d)
	}
	return newTree(disks[0].(*disk), disks[1:], false).read(ctx, bytes.NewReader(tar))
}
