package image

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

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
