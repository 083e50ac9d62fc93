package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/internal/store"
)

// Acquire pins the local copy of a snapshot, which it first fetches by digest if there is none. Callers
// share one fetch, which goes on if they give up. With an empty digest nothing is fetched.
// Errors wrap store.ErrNotFound, store.ErrCorrupt or store.ErrNoSpace where so.
func (c *Cache) Acquire(ctx context.Context, id, digest string) (*Local, error) {
	local, err := c.acquire(ctx, id, digest)
	if err != nil {
		return nil, fmt.Errorf("get snapshot %.80q: %w", id, noSpace(err))
	}
	return local, nil
}

func (c *Cache) acquire(ctx context.Context, id, digest string) (*Local, error) {
	c.mu.Lock()
	defer c.unlock()
	e := c.entries[id]
	switch {
	case c.ctx.Err() != nil:
		return nil, errClosed
	case digest == "" && (e == nil || !e.whole):
		return nil, errAbsent
	case e == nil:
		var err error
		if e, err = c.add(id); err != nil {
			return nil, err
		}
		e.record.Digest = digest
		c.start(e, func(ctx context.Context, j *job) (record, error) { return c.fetch(ctx, j, e, digest) })
	case digest != "" && e.record.Digest != "" && digest != e.record.Digest:
		return nil, fmt.Errorf("its digest is %.80q, not %.80q", e.record.Digest, digest)
	case !e.whole && e.job == nil:
		return nil, errors.New("it is still being taken")
	}
	e.pins++
	if !e.whole {
		if err := c.await(ctx, e.job); err != nil {
			c.unpin(e)
			return nil, err
		}
	}
	return c.lend(e), nil
}

// claim reads an index, and notes all its blobs as in use by j.
func (c *Cache) claim(ctx context.Context, j *job, digest string) (*index, error) {
	j.blobs.add(digest)
	x, err := readIndex(ctx, c.store, digest)
	if err != nil {
		return nil, err
	}
	for _, blob := range x.blobs(digest) {
		j.blobs.add(blob)
	}
	return x, nil
}

func (c *Cache) fetch(ctx context.Context, j *job, e *entry, digest string) (record, error) {
	x, err := c.claim(ctx, j, digest)
	if err != nil {
		return record{}, err
	}
	c.resize(e, x.dataBytes()) // Room is made before it is needed.
	if err := os.MkdirAll(e.files(), dirMode); err != nil {
		return record{}, err
	}
	for _, f := range x.Files {
		if err := c.fetchFile(ctx, e.files(), f); err != nil {
			return record{}, fmt.Errorf("file %q: %w", f.Name, err)
		}
	}
	_, size, err := listFiles(e.files())
	c.resize(e, size)
	return record{Digest: digest, Bytes: x.dataBytes()}, err
}

func (c *Cache) fetchFile(ctx context.Context, dir string, f file) (err error) {
	out, err := os.OpenFile(filepath.Join(dir, f.Name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, fileMode)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, out.Close()) }()
	if err := out.Truncate(f.Size); err != nil {
		return err
	}
	return fanOut(ctx, func(ctx context.Context, g *errgroup.Group) error {
		for _, part := range f.Chunks {
			err := c.down.run(ctx, g, func(buf *buffer) error {
				if err := c.readChunk(ctx, part.Digest, buf[:part.Size]); err != nil {
					return err
				}
				return writeSparse(out, buf[:part.Size], part.Offset)
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// readChunk fills data with the whole of a blob. Only reading to its end verifies it.
func (c *Cache) readChunk(ctx context.Context, digest string, data []byte) error {
	r, err := c.store.Get(ctx, digest)
	if err != nil {
		return err
	}
	defer r.Close()
	// io.ReadFull would make a short blob look like a broken connection.
	n := 0
	for n < len(data) && err == nil {
		var more int
		more, err = r.Read(data[n:])
		n += more
	}
	if err == nil {
		var more int64
		more, err = io.CopyN(io.Discard, r, 1)
		n += int(more)
	}
	if err != nil && err != io.EOF { //nolint:errorlint // A wrapped EOF is a failure of the network.
		return err
	}
	if n != len(data) {
		return fmt.Errorf("blob %s: %w: it does not have the %d bytes that the index says", digest, store.ErrCorrupt, len(data))
	}
	return nil
}

// writeSparse leaves out zero pages, so that the copy takes no more room than the original did.
func writeSparse(out *os.File, data []byte, offset int64) error {
	for start := 0; start < len(data); {
		end := start
		for end < len(data) && !isZero(data[end:min(end+pageBytes, len(data))]) {
			end = min(end+pageBytes, len(data))
		}
		if _, err := out.WriteAt(data[start:end], offset+int64(start)); err != nil {
			return err
		}
		start = end + pageBytes
	}
	return nil
}
