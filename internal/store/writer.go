package store

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"os"
	"sync"

	"filippo.io/age"
	"github.com/klauspost/compress/zstd"
)

// windowBytes bounds the memory that writing or reading a blob takes.
const windowBytes = 4 << 20

var encoders sync.Pool

var errFinished = errors.New("the blob was already committed or discarded")

// Writer takes the content of one new blob. Nothing shows in the store until Commit.
// It is not safe for concurrent use.
type Writer struct {
	ctx     context.Context
	store   *Store
	file    *os.File // nil once finished
	header  header
	hash    hash.Hash
	encoder *zstd.Encoder
	cipher  io.WriteCloser // nil for a plain blob
}

// Put stores what r holds. If the blob exists it is written anew, which makes it young, mends it
// and puts it under the current key. A caller that knows the digest can try [Store.Keep] first.
// A full disk gives ErrNoSpace.
func (s *Store) Put(ctx context.Context, r io.Reader) (Blob, error) {
	w, err := s.Create(ctx)
	if err != nil {
		return Blob{}, err
	}
	defer w.Discard()
	if _, err := io.Copy(w, r); err != nil {
		return Blob{}, err
	}
	return w.Commit(0)
}

// Create starts a blob, for a caller that decides only at the end whether to keep it.
// The caller must call Commit or Discard. A bucket's blobs are prepared in os.TempDir.
func (s *Store) Create(ctx context.Context) (*Writer, error) {
	if err := s.check(ctx); err != nil {
		return nil, err
	}
	f, err := s.backend.spool()
	if err != nil {
		return nil, writeError(err)
	}
	w := &Writer{ctx: ctx, store: s, file: f, hash: sha256.New()}
	if err := w.start(); err != nil {
		s.backend.discard(f)
		return nil, writeError(err)
	}
	return w, nil
}

func (w *Writer) start() (err error) {
	var k key
	if w.store.keys != nil {
		if k, err = w.store.keys.current(w.ctx); err != nil {
			return err
		}
	}
	w.header.keyID = k.id
	// This holds the header's place until the size is known.
	if _, err := w.file.Write(w.header.encode()); err != nil {
		return err
	}
	var out io.Writer = w.file
	if k.id != "" {
		if w.cipher, err = age.Encrypt(out, k); err != nil {
			return err
		}
		out = w.cipher
	}
	if e, ok := encoders.Get().(*zstd.Encoder); ok {
		e.Reset(out)
		w.encoder = e
		return nil
	}
	w.encoder, err = zstd.NewWriter(out, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(windowBytes),
		zstd.WithEncoderConcurrency(2), zstd.WithEncoderCRC(false), zstd.WithZeroFrames(true))
	return err
}

// Write adds to the content.
func (w *Writer) Write(p []byte) (int, error) {
	if w.file == nil {
		return 0, errFinished
	}
	if err := w.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := w.encoder.Write(p)
	w.hash.Write(p[:n])
	w.header.size += int64(n)
	if err != nil {
		return n, writeError(err)
	}
	return n, nil
}

// Commit makes the blob durable, as [Store.Put] does. The tag is stored with it for [Store.Keep] to
// return: it lets a package recognise content that it has examined before. Put's tag is 0.
func (w *Writer) Commit(tag byte) (Blob, error) {
	if w.file == nil {
		return Blob{}, errFinished
	}
	defer w.Discard()
	w.header.tag = tag
	blob := Blob{Digest: digestOf(w.hash), Size: w.header.size, Tag: tag}
	if err := w.finish(); err != nil {
		return Blob{}, writeError(err)
	}
	if err := w.store.backend.commit(w.ctx, w.file, objectName(blob.Digest)); err != nil {
		return Blob{}, writeError(err)
	}
	w.store.noteWritten(blob, w.file)
	return blob, nil
}

func (w *Writer) finish() error {
	if err := w.encoder.Close(); err != nil {
		return err
	}
	if w.cipher != nil {
		if err := w.cipher.Close(); err != nil {
			return err
		}
	}
	if _, err := w.file.WriteAt(w.header.encode(), 0); err != nil {
		return err
	}
	return w.ctx.Err()
}

// Discard drops the content. It does nothing after Commit.
func (w *Writer) Discard() {
	if w.file == nil {
		return
	}
	w.encoder.Reset(nil) // waits for the encoder's writes to the file
	encoders.Put(w.encoder)
	w.store.backend.discard(w.file)
	w.file, w.encoder = nil, nil
}

func digestOf(h hash.Hash) string {
	return fmt.Sprintf("sha256:%x", h.Sum(nil))
}

func writeError(err error) error {
	return fmt.Errorf("write a blob: %w", noSpace(err))
}
