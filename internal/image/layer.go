package image

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/bzip2"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/paddock-rl/paddock/internal/store"
)

// A layer's blob is tagged with what examining it showed, so that it need not be read again.
const (
	// tagSound: it is valid by itself.
	tagSound byte = 'L'
	// tagUnsure: it is valid only on some layers, such as those with the files that its hard links name.
	tagUnsure byte = 'U'
)

// PutLayer examines a layer as it streams by, and stores it if it is valid; else the error wraps
// ErrInvalid. The tar may be plain or compressed, as for [Decompress]. A full disk gives store.ErrNoSpace.
// What depends on the layers below is left for [Manifest.Save] to judge.
func PutLayer(ctx context.Context, s *store.Store, r io.Reader) (Layer, error) {
	plain, err := Decompress(r)
	if err != nil {
		return Layer{}, err
	}
	defer plain.Close()
	w, err := s.Create(ctx)
	if err != nil {
		return Layer{}, err
	}
	defer w.Discard()
	t := newTree(nil, nil, true)
	if err := t.read(ctx, io.TeeReader(plain, w)); err != nil {
		return Layer{}, err
	}
	tag := tagSound
	if t.unsure {
		tag = tagUnsure
	}
	blob, err := w.Commit(tag)
	return Layer{Digest: blob.Digest, Size: blob.Size}, err
}

// FindLayer looks a layer up by the digest of its uncompressed tar, and makes it young.
// store.ErrNotFound means that it has to be put.
func FindLayer(ctx context.Context, s *store.Store, digest string) (Layer, error) {
	blob, err := s.Keep(ctx, digest)
	if errors.Is(err, store.ErrCorrupt) || err == nil && blob.Tag != tagSound && blob.Tag != tagUnsure {
		return Layer{}, fmt.Errorf("layer %s: %w", digest, store.ErrNotFound)
	}
	return Layer{Digest: blob.Digest, Size: blob.Size}, err
}

// checkStack makes sure that the layers are stored and young, and that each is valid on those below it.
func checkStack(ctx context.Context, s *store.Store, layers []Layer) error {
	unsure := 0
	for i, layer := range layers {
		blob, err := s.Keep(ctx, layer.Digest)
		if err != nil {
			return fmt.Errorf("layer %d: %w", i+1, err)
		}
		if blob.Size != layer.Size {
			return invalid("layer %d has %d bytes, not %d", i+1, blob.Size, layer.Size)
		}
		if blob.Tag != tagSound {
			unsure = i + 1
		}
	}
	var below stack
	var entries, treeBytes int
	for i, layer := range layers[:unsure] {
		// These trees are all in memory at once, so they share the limits of one.
		t := newTree(nil, below, false)
		t.entries, t.treeBytes = entries, treeBytes
		if err := t.readStored(ctx, s, layer); err != nil {
			return fmt.Errorf("layer %d: %w", i+1, err)
		}
		if t.root.opaque {
			below = nil
		}
		below, entries, treeBytes = slices.Concat(stack{t}, below), t.entries, t.treeBytes
	}
	return nil
}

// readStored applies a layer from the store.
func (t *tree) readStored(ctx context.Context, s *store.Store, layer Layer) error {
	r, err := s.Get(ctx, layer.Digest)
	if err != nil {
		return err
	}
	defer r.Close()
	err = t.read(ctx, &input{r: r, left: layer.Size, tooLong: invalid("it is longer than the %d bytes that the manifest says", layer.Size)})
	if errors.Is(err, ErrInvalid) {
		// Damage makes a good layer look like a bad one, and only the end of the blob tells.
		if _, damage := io.Copy(io.Discard, io.LimitReader(r, MaxLayerBytes)); damage != nil {
			return damage
		}
	}
	return err
}

// read applies an uncompressed tar, and reads r to its end.
func (t *tree) read(ctx context.Context, r io.Reader) error {
	in := &input{r: r, left: MaxLayerBytes, tooLong: invalid("the layer expands past the limit of %d bytes", int64(MaxLayerBytes))}
	buffered := bufio.NewReaderSize(in, 64<<10)
	archive := tar.NewReader(buffered)
	for {
		if err := ctx.Err(); err != nil {
			return err
		}
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return in.blame("it is not a whole tar", err)
		}
		content := explainingReader{archive, in, "it is not a whole tar"}
		err = t.add(h, content)
		if _, ok := errors.AsType[conflict](err); ok && t.blind && t.looked {
			// A directory that was implied may be a lower layer's symlink, which would change the picture.
			t.unsure = true
		} else if err != nil {
			return fmt.Errorf("entry %.200q: %w", h.Name, err)
		}
	}
	padding := &input{r: buffered, left: maxPaddingBytes, tooLong: invalid("more than %d bytes follow the end of the tar", maxPaddingBytes)}
	if _, err := io.Copy(io.Discard, padding); err != nil {
		return err
	}
	return t.finish()
}

// Decompress returns the plain bytes of a stream in gzip, zstd or bzip2, and any other as it is.
// Damage to the stream is ErrInvalid, while an error from r comes back unchanged. Close leaves r open.
func Decompress(r io.Reader) (io.ReadCloser, error) {
	in := &input{r: r, left: MaxLayerBytes, tooLong: invalid("the layer is past the limit of %d bytes", int64(MaxLayerBytes))}
	buffered := bufio.NewReaderSize(in, 64<<10)
	head, _ := buffered.Peek(10) // a short stream is the tar reader's to judge
	if in.failed != nil {
		return nil, in.failed
	}
	switch {
	case bytes.HasPrefix(head, []byte("\x1f\x8b\x08")):
		const problem = "its gzip stream is damaged"
		z, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, in.blame(problem, err)
		}
		return io.NopCloser(explainingReader{z, in, problem}), nil
	case isZstd(head):
		// With no goroutine of its own, the decoder cannot be left waiting for r.
		z, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindowBytes))
		if err != nil {
			return nil, err
		}
		return struct {
			io.Reader
			io.Closer
		}{explainingReader{z, in, "its zstd stream is damaged"}, z.IOReadCloser()}, nil
	case len(head) == 10 && string(head[:3]) == "BZh" && string(head[4:]) == "1AY&SY":
		return io.NopCloser(explainingReader{bzip2.NewReader(buffered), in, "its bzip2 stream is damaged"}), nil
	case bytes.HasPrefix(head, []byte("\xfd7zXZ\x00")):
		return nil, invalid("xz is not supported: use gzip, zstd or a plain tar")
	}
	return io.NopCloser(buffered), nil
}

// isZstd recognises both a data frame and a skippable frame.
func isZstd(head []byte) bool {
	return len(head) >= 4 && (string(head[:4]) == "\x28\xb5\x2f\xfd" || head[0]&0xf0 == 0x50 && string(head[1:4]) == "\x2a\x4d\x18")
}

// input bounds a stream and remembers its failure, which a decoder may disguise or swallow.
type input struct {
	r       io.Reader
	left    int64
	tooLong error
	failed  error
}

func (in *input) Read(p []byte) (int, error) {
	if in.failed != nil {
		return 0, in.failed
	}
	n, err := in.r.Read(p)
	in.left -= int64(n)
	if in.left < 0 {
		err = in.tooLong
	}
	if err != nil && err != io.EOF { // A wrapped io.EOF is a failure, not the end.
		in.failed = err
	}
	return n, err
}

// blame explains a decoder's error: the stream's own failure if it had one, and else bad content.
func (in *input) blame(problem string, decoding error) error {
	if in.failed != nil {
		return in.failed
	}
	return invalid("%s: %v", problem, decoding)
}

// explainingReader is a decoder of in, whose errors are explained.
type explainingReader struct {
	decoder io.Reader
	in      *input
	problem string
}

func (b explainingReader) Read(p []byte) (int, error) {
	n, err := b.decoder.Read(p)
	if err != nil && (b.in.failed != nil || !errors.Is(err, io.EOF)) {
		err = b.in.blame(b.problem, err)
	}
	return n, err
}
