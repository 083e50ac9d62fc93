package store

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"sync"
	"sync/atomic"

	"github.com/klauspost/compress/zstd"
)

var decoders sync.Pool

// Get opens a blob's plain content. Get or Read may return ErrNotFound, ErrCorrupt or ErrKey.
// The content is verified as it streams, so none of it can be trusted before its last byte, which
// is withheld unless all is well. Close must not be called during a Read: cancel ctx instead.
func (s *Store) Get(ctx context.Context, digest string) (io.ReadCloser, error) {
	name, err := s.locate(ctx, digest)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	object, err := s.backend.open(ctx, name, -1)
	if err != nil {
		cancel()
		return nil, blobError(digest, err)
	}
	r := &reader{store: s, digest: digest, cancel: cancel, object: object, source: source{ctx: ctx, r: object}, hash: sha256.New()}
	if err := r.start(ctx, s.keys); err != nil {
		s.noteFailure(ctx, digest, err)
		return nil, errors.Join(blobError(digest, err), r.Close())
	}
	return r, nil
}

type reader struct {
	store   *Store
	digest  string
	cancel  context.CancelFunc
	object  io.Closer
	source  source
	decoder *zstd.Decoder
	hash    hash.Hash
	left    int64
	err     error
}

func (r *reader) start(ctx context.Context, keys *keyring) error {
	var in io.Reader = bufio.NewReaderSize(&r.source, 64<<10)
	h, err := readHeader(in)
	if err != nil {
		return r.source.blame(err)
	}
	r.left = h.size
	if h.keyID != "" {
		if in, err = keys.decrypt(ctx, in, h.keyID); errors.Is(err, ErrKey) {
			return err
		} else if err != nil {
			return r.source.blame(err)
		}
	}
	if d, ok := decoders.Get().(*zstd.Decoder); ok {
		r.decoder = d
		return d.Reset(in)
	}
	r.decoder, err = zstd.NewReader(in, zstd.WithDecoderMaxWindow(windowBytes), zstd.WithDecoderConcurrency(3), zstd.WithDecoderLowmem(false))
	return err
}

func (r *reader) Read(p []byte) (int, error) {
	if r.err != nil {
		return 0, r.err
	}
	n, err := r.decoder.Read(p[:min(int64(len(p)), r.left)])
	r.hash.Write(p[:n])
	r.left -= int64(n)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
	case r.left == 0:
		if err = r.verify(); err == nil {
			r.err = io.EOF
			return n, io.EOF
		}
	case err == nil:
		return n, nil
	default:
		err = errors.New("it is cut short")
	}
	r.err = blobError(r.digest, r.source.blame(err))
	r.store.noteFailure(r.source.ctx, r.digest, r.err)
	return 0, r.err
}

func (r *reader) verify() error {
	if _, err := io.ReadFull(r.decoder, make([]byte, 1)); !errors.Is(err, io.EOF) {
		return errors.New("it does not end where its header says")
	}
	if got := digestOf(r.hash); got != r.digest {
		return fmt.Errorf("its content has the digest %s", got)
	}
	return nil
}

func (r *reader) Close() error {
	if r.object == nil {
		return nil
	}
	r.cancel()
	// Reset waits for the decoder's goroutine, whose read the cancellation has ended.
	if r.decoder != nil && r.decoder.Reset(nil) == nil {
		decoders.Put(r.decoder)
	}
	err := r.object.Close()
	r.object, r.decoder, r.err = nil, nil, fs.ErrClosed
	return err
}

// source remembers a failure of the disk or the network, which must not pass for corruption.
type source struct {
	ctx    context.Context
	r      io.Reader
	failed atomic.Pointer[error]
}

func (s *source) Read(p []byte) (n int, err error) {
	if err = s.ctx.Err(); err == nil {
		n, err = s.r.Read(p)
	}
	if err != nil && !errors.Is(err, io.EOF) {
		s.failed.CompareAndSwap(nil, new(err))
	}
	return n, err
}

// blame returns the reason why the object could not be decoded.
func (s *source) blame(decoding error) error {
	if failed := s.failed.Load(); failed != nil {
		return *failed
	}
	// Only the text is kept, so that no caller takes a wrapped io.EOF for the end.
	return fmt.Errorf("%w: %s", ErrCorrupt, decoding.Error())
}
