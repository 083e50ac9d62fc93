package snapshot

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/internal/store"
)

// youngFor is how long after an upload its blobs count as safe from collection, which spares them for hours.
const youngFor = 10 * time.Minute

// Stored names a snapshot in the store.
type Stored struct {
	Digest string
	// Bytes is the size of its data before compression and deduplication, less long runs of zeros.
	Bytes int64
}

// Upload makes a local snapshot durable in the store. Callers share one upload, which goes on if they
// give up, and later callers get its result. If that is old, its blobs are first made young again, and
// sent anew if they were collected or damaged. It returns store.ErrNotFound if the cache has no such snapshot.
func (c *Cache) Upload(ctx context.Context, id string) (Stored, error) {
	stored, err := c.upload(ctx, id)
	if err != nil {
		return Stored{}, fmt.Errorf("upload snapshot %.80q: %w", id, err)
	}
	return stored, nil
}

func (c *Cache) upload(ctx context.Context, id string) (Stored, error) {
	c.mu.Lock()
	defer c.unlock()
	e := c.entries[id]
	switch {
	case c.ctx.Err() != nil:
		return Stored{}, errClosed
	case e == nil || !e.whole:
		return Stored{}, errAbsent
	case time.Since(e.record.Kept) < youngFor:
		return e.record.stored(), nil
	case e.job == nil:
		known, began := e.record.stored(), time.Now()
		c.start(e, func(ctx context.Context, j *job) (record, error) {
			stored, err := c.sendOrKeep(ctx, j, e.files(), known)
			return record{Digest: stored.Digest, Bytes: stored.Bytes, Kept: began}, err
		})
	}
	e.pins++
	defer c.unpin(e)
	err := c.await(ctx, e.job)
	return e.record.stored(), err
}

func (c *Cache) sendOrKeep(ctx context.Context, j *job, dir string, known Stored) (Stored, error) {
	if known.Digest != "" {
		if err := c.keep(ctx, j, known.Digest); !lost(err) {
			return known, err
		}
	}
	return c.send(ctx, j, dir)
}

// lost says whether a blob has to be put again. Damage to its header can look like an unknown key.
func lost(err error) bool {
	return errors.Is(err, store.ErrNotFound) || errors.Is(err, store.ErrCorrupt) || errors.Is(err, store.ErrKey)
}

// keep makes all of a stored snapshot young again, and makes sure that it is sound.
func (c *Cache) keep(ctx context.Context, j *job, digest string) error {
	x, err := c.claim(ctx, j, digest)
	if err != nil {
		return err
	}
	return fanOut(ctx, func(ctx context.Context, g *errgroup.Group) error {
		for _, blob := range x.blobs(digest) {
			if err := c.up.run(ctx, g, func(*buffer) error { return c.store.Verify(ctx, blob) }); err != nil {
				return err
			}
		}
		return nil
	})
}

// send stores the index last, so that one which exists had all its chunks.
func (c *Cache) send(ctx context.Context, j *job, dir string) (Stored, error) {
	files, _, err := listFiles(dir)
	if err != nil {
		return Stored{}, err
	}
	var seen digestSet
	err = fanOut(ctx, func(ctx context.Context, g *errgroup.Group) error {
		for i := range files {
			if err := c.sendFile(ctx, g, j, &seen, dir, &files[i]); err != nil {
				return fmt.Errorf("read file %q: %w", files[i].Name, err)
			}
		}
		return nil
	})
	if err != nil {
		return Stored{}, err
	}
	x := index{Kind: indexKind, Version: indexVersion, Files: files}
	data, err := x.encode()
	if err != nil {
		return Stored{}, err
	}
	j.blobs.add(digestOf(data))
	blob, err := c.store.Put(ctx, bytes.NewReader(data))
	return Stored{Digest: blob.Digest, Bytes: x.dataBytes()}, err
}

// sendFile lists f's chunks. Their digests are there once g is done.
func (c *Cache) sendFile(ctx context.Context, g *errgroup.Group, j *job, seen *digestSet, dir string, f *file) error {
	in, err := os.Open(filepath.Join(dir, f.Name))
	if err != nil {
		return err
	}
	defer in.Close()
	for cutter := newChunker(in, f.Size); ; {
		buf, err := c.up.enter(ctx)
		if err != nil {
			return err
		}
		offset, data, err := cutter.next(ctx, buf)
		if err != nil || len(data) == 0 {
			c.up.leave(buf)
			return err
		}
		part := &chunk{Offset: offset, Size: int64(len(data))}
		f.Chunks = append(f.Chunks, part)
		g.Go(func() error {
			defer c.up.leave(buf)
			part.Digest = digestOf(data)
			if !seen.add(part.Digest) {
				return nil
			}
			j.blobs.add(part.Digest)
			return c.sendChunk(ctx, part.Digest, data)
		})
	}
}

// sendChunk shares the store's copy only if that is sound. This is the last moment at which it can be mended.
func (c *Cache) sendChunk(ctx context.Context, digest string, data []byte) error {
	if err := c.store.Verify(ctx, digest); !lost(err) {
		return err
	}
	_, err := c.store.Put(ctx, bytes.NewReader(data))
	return err
}

func digestOf(data []byte) string {
	return fmt.Sprintf("sha256:%x", sha256.Sum256(data))
}
