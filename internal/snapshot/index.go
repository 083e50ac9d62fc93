package snapshot

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/paddock-rl/paddock/internal/store"
)

const (
	indexKind    = "paddock-snapshot"
	indexVersion = 1
	// maxIndexBytes is enough for some 250 GiB of data.
	maxIndexBytes = 64 << 20
	maxFiles      = 1024
	maxNameBytes  = 255
)

// index says how to put a directory together. Its digest is the snapshot's.
type index struct {
	Kind    string `json:"kind"`
	Version int    `json:"version"`
	// Files are sorted by name.
	Files []file `json:"files"`
}

type file struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
	// Chunks are in order and do not overlap. What none covers is zero.
	Chunks []*chunk `json:"chunks,omitempty"`
}

type chunk struct {
	Offset int64  `json:"offset"`
	Size   int64  `json:"size"`
	Digest string `json:"digest"`
}

// Blobs lists the digest of every blob that a snapshot needs, its own included, once each.
// It returns store.ErrNotFound or store.ErrCorrupt if the snapshot's index is so.
func Blobs(ctx context.Context, s *store.Store, digest string) ([]string, error) {
	x, err := readIndex(ctx, s, digest)
	if err != nil {
		return nil, fmt.Errorf("list the blobs of a snapshot: %w", err)
	}
	return x.blobs(digest), nil
}

func (x *index) blobs(own string) []string {
	digests := []string{own}
	for _, f := range x.Files {
		for _, c := range f.Chunks {
			digests = append(digests, c.Digest)
		}
	}
	slices.Sort(digests)
	return slices.Compact(digests)
}

func (x *index) dataBytes() (n int64) {
	for _, f := range x.Files {
		for _, c := range f.Chunks {
			n += c.Size
		}
	}
	return n
}

func (x *index) encode() ([]byte, error) {
	data, err := json.Marshal(x)
	if err == nil && len(data) > maxIndexBytes {
		return nil, fmt.Errorf("it is too large: its index would take %d bytes, and the limit is %d", len(data), maxIndexBytes)
	}
	return data, err
}

func readIndex(ctx context.Context, s *store.Store, digest string) (*index, error) {
	r, err := s.Get(ctx, digest)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	data, err := io.ReadAll(io.LimitReader(r, maxIndexBytes+1))
	if err != nil {
		return nil, err
	}
	// Another version may give the other fields other types.
	var head struct {
		Kind    string
		Version int
	}
	if len(data) > maxIndexBytes || json.Unmarshal(data, &head) != nil || head.Kind != indexKind {
		return nil, fmt.Errorf("blob %s: %w: it is not a snapshot's index", digest, store.ErrCorrupt)
	}
	if head.Version != indexVersion {
		return nil, fmt.Errorf("index %s has format %d and this build reads only %d: use the Paddock that wrote it, or a newer one", digest, head.Version, indexVersion)
	}
	x := new(index)
	if err = json.Unmarshal(data, x); err == nil {
		err = x.check()
	}
	if err != nil {
		return nil, fmt.Errorf("index %s: %w: %w", digest, store.ErrCorrupt, err)
	}
	return x, nil
}

func (x *index) check() error {
	if len(x.Files) > maxFiles {
		return fmt.Errorf("it has %d files, and the limit is %d", len(x.Files), maxFiles)
	}
	for i, f := range x.Files {
		if err := checkName(f.Name); err != nil {
			return err
		}
		if i > 0 && f.Name <= x.Files[i-1].Name {
			return fmt.Errorf("file %q is repeated or out of order", f.Name)
		}
		if f.Size < 0 {
			return fmt.Errorf("file %q has a negative size", f.Name)
		}
		var end int64
		for n, c := range f.Chunks {
			if c == nil || c.Size <= 0 || c.Size > maxChunkBytes || c.Offset < end || c.Offset > f.Size-c.Size {
				return fmt.Errorf("chunk %d of file %q does not fit", n, f.Name)
			}
			if err := store.CheckDigest(c.Digest); err != nil {
				return err
			}
			end = c.Offset + c.Size
		}
	}
	return nil
}

func checkName(name string) error {
	if name == "" || name == "." || name == ".." || len(name) > maxNameBytes || strings.ContainsAny(name, "/\x00") || !utf8.ValidString(name) {
		return fmt.Errorf("%.80q is not a plain file name", name)
	}
	return nil
}
