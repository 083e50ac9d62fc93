package store

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"

	"filippo.io/age"
	"github.com/klauspost/compress/zstd"
)

// An object is a header and then a zstd stream, inside an age stream if the header names a key:
//
//	"PDKB" | version (1 byte) | tag (1) | plain size (8, big-endian) | length of key id (1) | key id
const (
	magic            = "PDKB"
	fixedHeaderBytes = len(magic) + 11
	maxKeyIDBytes    = 64
	maxHeaderBytes   = int64(fixedHeaderBytes + maxKeyIDBytes)
)

type header struct {
	tag   byte
	size  int64
	keyID string
}

func (h header) encode() []byte {
	b := append([]byte(magic), formatVersion, h.tag)
	b = binary.BigEndian.AppendUint64(b, uint64(h.size))
	b = append(b, byte(len(h.keyID)))
	return append(b, h.keyID...)
}

func readHeader(r io.Reader) (header, error) {
	var b [maxHeaderBytes]byte
	if _, err := io.ReadFull(r, b[:fixedHeaderBytes]); err != nil {
		return header{}, errors.New("its header is cut short")
	}
	h := header{tag: b[5], size: int64(binary.BigEndian.Uint64(b[6:]))}
	idBytes := int(b[fixedHeaderBytes-1])
	if string(b[:len(magic)]) != magic || h.size < 0 || idBytes > maxKeyIDBytes {
		return header{}, errors.New("its header is damaged")
	}
	if b[4] != formatVersion {
		return header{}, fmt.Errorf("it has format %d, in a store of format %d", b[4], formatVersion)
	}
	id := b[fixedHeaderBytes:][:idBytes]
	if _, err := io.ReadFull(r, id); err != nil {
		return header{}, errors.New("its header is cut short")
	}
	h.keyID = string(id)
	return h, nil
}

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
