package snapshot

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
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
	blobs := x.blobs(digest)
	return c.up.each(ctx, len(blobs), func(ctx context.Context, i int, _ *buffer) error { return c.store.Verify(ctx, blobs[i]) })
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
	return c.down.each(ctx, len(f.Chunks), func(ctx context.Context, i int, buf *buffer) error {
		part := f.Chunks[i]
		if err := c.readChunk(ctx, part.Digest, buf[:part.Size]); err != nil {
			return err
		}
		return writeSparse(out, buf[:part.Size], part.Offset)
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

// laneCount is how many chunks a cache moves at once in each direction.
const laneCount = 8

type buffer [maxChunkBytes]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// lanes bounds the memory and the requests of all the transfers that share it.
type lanes chan struct{}

func (l lanes) enter(ctx context.Context) (*buffer, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	select {
	case l <- struct{}{}:
		return buffers.Get().(*buffer), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l lanes) leave(buf *buffer) {
	buffers.Put(buf)
	<-l
}

// each runs work for every i below n, each as soon as a lane is free, and returns the first error.
func (l lanes) each(ctx context.Context, n int, work func(ctx context.Context, i int, buf *buffer) error) error {
	return fanOut(ctx, func(ctx context.Context, g *errgroup.Group) error {
		for i := range n {
			buf, err := l.enter(ctx)
			if err != nil {
				return err
			}
			g.Go(func() error {
				defer l.leave(buf)
				return work(ctx, i, buf)
			})
		}
		return nil
	})
}

// fanOut runs feed, waits for all that it started in the group, and returns the first error.
func fanOut(ctx context.Context, feed func(context.Context, *errgroup.Group) error) error {
	g, ctx := errgroup.WithContext(ctx)
	g.Go(func() error { return feed(ctx, g) })
	return g.Wait()
}

// digestSet is safe for concurrent use. Its zero value is empty.
type digestSet struct{ digests sync.Map }

// add reports whether digest is new.
func (s *digestSet) add(digest string) bool {
	_, had := s.digests.LoadOrStore(digest, nil)
	return !had
}

func (s *digestSet) list() (digests []string) {
	for digest := range s.digests.Range {
		digests = append(digests, digest.(string))
	}
	return digests
}
